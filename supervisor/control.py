"""Serves the control socket, through which the command line operates a running node.

Each connection carries one request and one reply. The request is a line of JSON, `[command,
arguments]`. The reply has either a `result`, or an error's `reason` and `message`. There is no
token, because only the owner of the state folder can reach the socket.
"""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any

from msgspec import DecodeError, json

from . import status
from .core.errors import BadRequest, Error, NotFound
from .forks import withheld
from .node import Node
lazy from . import moving
lazy from .workers.service import WorkerService

log = logging.getLogger("supervisord_lite")

_DEAD_LETTERS_SHOWN = 1000

type _Command = Callable[..., Awaitable[Any]]
type _Names = str | list[str]  # names of workers, programs and groups, or `all`


@contextlib.asynccontextmanager
async def serve(node: Node) -> AsyncIterator[None]:
    calls: set[asyncio.Task[None]] = set()

    def connected(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        calls.add(call := asyncio.create_task(_answer(node, reader, writer)))
        call.add_done_callback(calls.discard)

    with node.folder.listening(node.folder.socket) as listener:
        server = await asyncio.start_unix_server(connected, sock=(copy := listener.dup()))
        try:
            with withheld(copy.fileno()):
                yield
        finally:
            server.close()
            for call in calls:
                call.cancel()
            await asyncio.gather(*calls, return_exceptions=True)


async def _answer(node: Node, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.closing(writer), contextlib.suppress(ConnectionError):
        try:
            command, arguments = await _read_request(reader)
            reply = {"result": await command(node, **arguments)}
        except Error as error:
            reply = {"reason": error.reason, "message": error.message}
        except ConnectionError:
            raise
        except Exception as error:
            log.exception("a command failed")
            reply = {"reason": "internal", "message": f"internal error: {error!r}; see the log"}
        if not writer.is_closing():
            writer.write(json.encode(reply))
            # If a fork has a copy of the socket, closing ours would not send the caller an EOF.
            writer.write_eof()
            await writer.drain()


async def _read_request(reader: asyncio.StreamReader) -> tuple[_Command, dict[str, Any]]:
    try:
        name, arguments = json.decode(await reader.readline(), type=tuple[str, dict[str, Any]])
        return _COMMANDS[name], arguments
    except (DecodeError, ValueError, KeyError) as error:
        raise BadRequest("bad_request", f"the supervisor can't read the request: {error}") from None


def _as_list(name: _Names) -> list[str]:
    return [name] if isinstance(name, str) else name


async def _status(node: Node, name: _Names | None = None, history: bool = False) -> Any:
    names = _as_list(name) if name is not None else []
    if not names or any(map(node.tree.config.means_all, names)):
        return await status.rows(node, history=history)
    branches = [await status.rows(node, one, history=history) for one in dict.fromkeys(names)]
    below = {row["path"] for branch in branches for row in branch[1:]}
    return [row for branch in branches if branch[0]["path"] not in below for row in branch]


async def _start(node: Node, name: _Names) -> None:
    node.check_running()
    await node.tree.start_and_wait(*_as_list(name))


async def _stop(node: Node, name: _Names, now: bool) -> None:
    await node.tree.stop_for_good(node.tree.config.named(*_as_list(name)), now=now)


async def _restart(node: Node, name: _Names, now: bool) -> None:
    await node.restart(*_as_list(name), now=now)


async def _signal(node: Node, name: _Names, number: int) -> dict[str, int]:
    """Sends the signal, and returns how many processes of each service it was sent to."""
    services = node.tree.config.named(*_as_list(name))
    return {service: node.tree.services[service].send_signal(number) for service in services}


async def _stack(node: Node, name: _Names) -> list[dict[str, Any]]:
    services = [node.tree.services[one] for one in node.tree.config.named(*_as_list(name))]
    if not (workers := [one for one in services if isinstance(one, WorkerService)]):
        given = ", ".join(_as_list(name))
        problem = f"only workers have stacks to show, and {given} does not name a worker"
        raise BadRequest("not_a_worker", problem)
    found = await asyncio.gather(*(worker.stacks() for worker in workers))
    return [process for processes in found for process in processes]


async def _log_files(node: Node, name: _Names) -> list[str]:
    return [str(node.folder.log(service)) for service in node.tree.config.named(*_as_list(name))]


async def _dashboard(node: Node) -> str:
    if (link := node.sign_in_link()) is None:
        raise NotFound("no_http", "this node does not listen for HTTP; set supervisor.listen")
    return link


async def _copy_store_file(node: Node, draft: str) -> None:
    await asyncio.to_thread(moving.copy_store_file, node.folder, Path(draft), moving.Progress())


async def _dead_letters(
    node: Node, action: str, worker: str | None, run: str | None, fresh: bool = False
) -> Any:
    if not node.config.workers:
        return []
    sessions = node.sessions
    if worker is not None:
        sessions.check_worker(worker)
    workers = list(node.config.workers) if worker is None else [worker]
    if action == "retry":
        retries = [
            new
            for one in workers
            for new in await sessions.retry_dead_letters(one, run, fresh=fresh)
        ]
        if run and not retries:
            raise NotFound("unknown_run", f"run {run} is not a dead letter")
        return [{"session": found.key, "run": found.id} for found in retries]
    listed = [await sessions.dead_letters.of_worker(one, _DEAD_LETTERS_SHOWN) for one in workers]
    for one in workers if action == "purge" else ():
        await sessions.purge_dead_letters(one)
    return listed


async def _show_session(node: Node, worker: str, session: str) -> Any:
    return await node.sessions.queries.inspect_session(node.sessions.key(worker, session))


async def _show_run(node: Node, run: str, steps_from: int) -> Any:
    return await node.sessions.queries.inspect_run(run, steps_from)


_COMMANDS: dict[str, _Command] = {
    "status": _status,
    "start": _start,
    "stop": _stop,
    "restart": _restart,
    "signal": _signal,
    "stack": _stack,
    "reload": Node.reload,
    "log_files": _log_files,
    "dashboard": _dashboard,
    "copy_store_file": _copy_store_file,
    "dead_letters": _dead_letters,
    "show_session": _show_session,
    "show_run": _show_run,
}
