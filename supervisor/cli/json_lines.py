"""Reads the messages in a file of JSON lines, or on standard input."""

import asyncio
import sys
import threading
from collections.abc import AsyncGenerator, Iterator
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from ..core.errors import BadRequest
from .values import value_in

_READ_AHEAD = 2**18  # characters

type Line = tuple[int, Any]  # its number, counted from 1, and its message


class JsonLines:
    """A source of messages.

    `name` is a path, or "-" for standard input. Blank lines are skipped.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        #: None if the input is not a regular file, and so can be read only once.
        self.path = Path(name).resolve() if name != "-" and Path(name).is_file() else None

    def count(self) -> int | None:
        """Counts and validates a file's lines, so that a mistake is found before any job is sent.

        Returns None if the input can be read only once.
        """
        return sum(1 for _ in map(self._parsed, self._texts())) if self.path else None

    async def read(self) -> AsyncGenerator[Line]:
        """Yields each line.

        A thread reads them, so that results still print while a pipe blocks.
        """
        loop, ready = asyncio.get_running_loop(), asyncio.Event()
        queue = SimpleQueue[tuple[int, str] | Exception | None]()
        room, queued = threading.Condition(), 0

        def hand_over(item: tuple[int, str] | Exception | None) -> None:
            queue.put(item)
            if not ready.is_set():
                with suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(ready.set)

        def read_all() -> None:
            nonlocal queued
            try:
                for text in self._texts():
                    with room:
                        while queued > _READ_AHEAD:
                            room.wait()
                        queued += len(text[1])
                    hand_over(text)
            except Exception as error:
                hand_over(error)
            hand_over(None)

        threading.Thread(target=read_all, daemon=True).start()
        while True:
            while queue.empty():
                ready.clear()
                if queue.empty():
                    await ready.wait()
            if (text := queue.get()) is None:
                return
            if isinstance(text, Exception):
                raise text
            with room:
                queued -= len(text[1])
                room.notify()
            yield self._parsed(text)

    def _texts(self) -> Iterator[tuple[int, str]]:
        is_stdin = self._name == "-"
        source = sys.stdin.fileno() if is_stdin else self._name
        try:
            with open(
                source, encoding="utf-8-sig", errors="surrogateescape", closefd=not is_stdin
            ) as file:
                yield from ((number, text) for number, text in enumerate(file, 1) if text.strip())
        except OSError as error:
            raise BadRequest("bad_file", f"can't read {self._name}: {error.strerror}") from None

    def _parsed(self, numbered: tuple[int, str]) -> Line:
        number, text = numbered
        try:
            return number, value_in(text.encode(errors="surrogateescape"))
        except BadRequest as error:
            where = "standard input" if self._name == "-" else self._name
            problem = f"line {number} of {where}: {error.message}"
            if text.rstrip().endswith(("[", "{", ",")):
                problem += "; put each message on one line, as `jq -c '.[]'` does for an array"
            raise BadRequest(error.reason, problem) from None
