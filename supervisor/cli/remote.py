"""Reaches the running supervisor through its state folder."""

import json
import socket
import time
from pathlib import Path
from typing import Any

from supervisord_lite.runtime.kernel import socket_address

from ..config import find_state_dir
from ..core.errors import Error
from ..folder import StateFolder

ANSWER_TIMEOUT = 10.0  # seconds, for queries; commands that do work have no timeout
_TIME_TO_START = 1.0  # seconds


def connect(
    config: Path, timeout: float | None = None, *, wait_for_start: bool = False
) -> tuple[socket.socket, StateFolder]:
    """With `wait_for_start`, a supervisor that was started just now is given a moment to listen."""
    folder = StateFolder(find_state_dir(config))
    give_up_at = time.monotonic() + _TIME_TO_START * wait_for_start
    while True:
        try:
            return _connect(folder, timeout), folder
        except Error as error:
            if error.reason != "no_supervisor" or time.monotonic() >= give_up_at:
                raise
        time.sleep(_TIME_TO_START / 50)


def _connect(folder: StateFolder, timeout: float | None) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(timeout)
    try:
        with socket_address(folder.socket) as address:
            connection.connect(address)
    except OSError as error:
        connection.close()
        if isinstance(error, PermissionError):
            raise Error("forbidden", f"{folder.path} is another user's; run this as them") from None
        if isinstance(error, BlockingIOError):  # the socket's backlog is full
            raise no_answer(folder) from None
        problem = (
            f"no supervisor is running on {folder.path}; start one with `supervisord-lite run`"
        )
        raise Error("no_supervisor", problem) from None
    return connection


def call(config: Path, command: str, *, timeout: float | None = None, **arguments: Any) -> Any:
    connection, folder = connect(config, timeout)
    try:
        with connection, connection.makefile("rb") as replies:
            connection.sendall(json.dumps([command, arguments]).encode() + b"\n")
            reply = json.load(replies)
    except TimeoutError:
        raise no_answer(folder) from None
    except ConnectionError, ValueError:
        raise Error("no_supervisor", "the supervisor stopped before it answered") from None
    if "result" not in reply:
        raise Error(reply["reason"], reply["message"])
    return reply["result"]


def no_answer(folder: StateFolder) -> Error:
    problem = f"the supervisor on {folder.path} does not answer"
    return Error("no_answer", f"{problem}; its process may be frozen, overloaded or gone")
