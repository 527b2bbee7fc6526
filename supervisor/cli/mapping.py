"""The `map` command.

A map can resume after an interruption because the node remembers its jobs. The command only has to
use the same idempotency key again, which map_keys.py keeps until the last result is printed. Each
message is then matched with its earlier job, if its position and its value are the same as before.
"""

import asyncio
import os
import sys
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from pathlib import Path
from typing import Any

from msgspec import json
from rich import progress
from rich.console import Console

from ..api.client import AsyncClient
from ..config import find_state_dir
from ..core.errors import Error
from ..folder import StateFolder
from .client_calls import SILENCE, explain_silence, with_client
from .json_lines import JsonLines, Line
from .map_keys import saved_key
from .text import printable, say

_FAILURES_NAMED = 10
_HOW_TO_GO_ON = "the jobs that were sent go on; run the same command again for all the results"


def run(config: Path, worker: str, file: str, *, fresh: bool, **options: Any) -> int:
    """Runs the map and prints its results. Returns the exit status."""
    source, folder = JsonLines(file), StateFolder(find_state_dir(config)).maps
    printer = _Printer(source.count())

    async def map_all(client: AsyncClient) -> None:
        lines = source.read()
        if (first := await anext(lines, None)) is None:
            return
        # A pipe has no path, so its first message identifies the input.
        identity = os.fsencode(source.path) if source.path else json.encode(first[1])
        later = asyncio.get_running_loop().call_later
        silence = later(SILENCE, explain_silence, config, worker, "the jobs are queued")
        with saved_key(folder, worker, identity, fresh=fresh) as key, printer.bar:
            messages = printer.messages(first, lines)
            pages = client.worker(worker).map_pages(
                messages, return_exceptions=True, idempotency_key=key, **options
            )
            async with aclosing(pages):
                async for page in pages:
                    silence.cancel()
                    printer.show(page)

    try:
        with_client(config, map_all, worker)
    except KeyboardInterrupt:
        say(f"\n{_HOW_TO_GO_ON}")
        raise
    if printer.failures:
        say(f"{printer.failures:,} of {printer.shown:,} jobs failed")
    return 1 if printer.failures else 0


class _Printer:
    def __init__(self, total: int | None) -> None:
        self.shown = self.failures = 0
        self.bar = progress.Progress(
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            progress.TimeRemainingColumn(),
            console=Console(stderr=True, soft_wrap=True),
            disable=not sys.stderr.isatty() or (total is None and sys.stdin.isatty()),
            redirect_stdout=False,
        )
        self._task = self.bar.add_task("", total=total)
        self._numbers: deque[int] = deque()  # the line numbers whose results are still to come

    async def messages(self, first: Line, rest: AsyncGenerator[Line]) -> AsyncGenerator[Any]:
        line: Line | None = first
        while line:
            self._numbers.append(line[0])
            yield line[1]
            line = await anext(rest, None)

    def show(self, page: list[Any]) -> None:
        values = [self._value(result, self._numbers.popleft()) for result in page]
        try:
            self._write(json.Encoder().encode_lines(values))
        except BrokenPipeError:
            raise  # as after `| head`; click then exits quietly
        except OSError as error:
            with suppress(OSError):
                sys.stdout.close()  # or Python would try to flush it again as it exits
            problem = f"can't write the results: {error.strerror}; {_HOW_TO_GO_ON}"
            raise Error("bad_output", problem) from None
        self.shown += len(page)
        self.bar.update(self._task, completed=self.shown)

    def _write(self, lines: bytes) -> None:
        if not sys.stdout.isatty():
            sys.stdout.buffer.write(lines)
        elif self.bar.disable:
            sys.stdout.write(printable(lines.decode()))
        else:  # above the bar
            self.bar.console.out(printable(lines.decode()), end="", highlight=False)
        sys.stdout.flush()

    def _value(self, result: Any, number: int) -> Any:
        if not isinstance(result, Error):
            return result
        self.failures += 1
        if self.failures <= _FAILURES_NAMED:
            say(f"line {number}: {result.message}")
        why = {"run": getattr(result, "run", None), "reason": result.reason}
        return {"error": why | {"message": result.message}}
