"""Asks a worker process where its threads and tasks are. runtime/stacks.py is the other end.

The process answers by itself if it can get the GIL. If it can't, it is signalled, and faulthandler
writes its threads' stacks. That is only the fallback, because faulthandler takes no lock and can
crash a process whose threads are running Python code. While C code holds the GIL, none of them is.
"""

import asyncio
import contextlib
import os
import re
import time
from collections.abc import Callable, Mapping

import psutil
from msgspec import DecodeError, json

from supervisord_lite.runtime import kernel
from supervisord_lite.runtime.serving import lane_of
from supervisord_lite.runtime.wire import Answerer, Stack

# These are seconds.
_ROUND = 0.5  # the period over which the threads' CPU use is compared
_TICK = 0.01  # the unit in which the kernel counts CPU time
_PATIENCE = 5.0  # the longest wait, for a process whose many threads contend for the GIL
_DUMP_ENDS = 0.1  # this much silence ends a dump, as faulthandler does not mark the end
_THREAD = re.compile(
    r"(?:Current t|T)hread 0x([0-9a-f]+) (?:\[(.*)\] )?\(most recent call first\):"
)
_FRAME = re.compile(r'  File "(.*)", line (\d+|\?+) in (.*)')
_ESCAPE = re.compile(r"\\(x[0-9a-f]{2}|u[0-9a-f]{4}|U000[0-9a-f]{5})")

# The session and the run in each lane (runtime/serving.py).
type Lanes = Mapping[int, tuple[str, str]]


class StackReader:
    def __init__(self, fd: int, pid: int, ask: Callable[[], None], lanes: Callable[[], Lanes]):
        """`ask` sends the process a `Look`."""
        self._fd = fd
        self._pid = pid
        self._ask = ask
        self._lanes = lanes
        self._answerer: Answerer | None = None
        self._unfinished = bytearray()
        self._dump: list[str] = []
        self._heard_at = 0.0
        self._answer: list[Stack] | None = None
        self._over = asyncio.Event()  # set once the process has answered or ended
        self._looking: asyncio.Task[list[Stack]] | None = None
        self._is_closed = False
        self._loop = asyncio.get_running_loop()
        os.set_blocking(fd, False)
        self._loop.add_reader(fd, self._read)

    def sample(self, *, is_doomed: bool = False) -> asyncio.Future[list[Stack]]:
        """Requests the stacks at once, and returns a future of them: empty if there is no answer.

        Set `is_doomed` if the process is about to be killed, which shortens the wait.
        """
        if self._looking is None or self._looking.done():
            self._answer, self._dump = None, []
            if not self._is_closed:
                self._over.clear()
                self._ask()
            self._looking = asyncio.create_task(self._wait(_ROUND / 2 if is_doomed else _PATIENCE))
        return asyncio.shield(self._looking)

    def close(self) -> None:
        if not self._is_closed:
            self._read()
            self._loop.remove_reader(self._fd)
            self._is_closed = True
            self._over.set()

    async def _wait(self, patience: float) -> list[Stack]:
        give_up_at, used = time.monotonic() + patience, _cpu_of_threads(self._pid)
        while not self._over.is_set() and (left := give_up_at - time.monotonic()) > 0:
            await self._pause(min(left, _ROUND))
            if self._over.is_set() or _gil_is_held(used, used := _cpu_of_threads(self._pid)):
                break
        if self._answer or not self._answerer:
            return self._answer or []
        if not self._over.is_set():
            await self._signal(self._answerer.native_id)
        return self._answer or _parsed(self._dump, self._lanes(), self._answerer.ident)

    async def _signal(self, thread: int) -> None:
        give_up_at = time.monotonic() + _PATIENCE
        is_sent = kernel.signal_thread(self._pid, thread)
        while is_sent and not self._over.is_set() and time.monotonic() < give_up_at:
            await self._pause(_DUMP_ENDS)
            if self._dump and time.monotonic() - self._heard_at >= _DUMP_ENDS / 2:
                return

    async def _pause(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._over.wait(), seconds)
        if not self._is_closed:
            self._read()  # if the event loop was delayed, the answer may be waiting unread

    def _read(self) -> None:
        try:
            data = os.read(self._fd, 2**16)
        except BlockingIOError:
            return
        if not data:
            self._loop.remove_reader(self._fd)
            return
        self._heard_at = time.monotonic()
        self._unfinished += data
        if b"\n" in data:
            *lines, self._unfinished = self._unfinished.split(b"\n")
            for line in filter(None, lines):
                self._take(line)

    def _take(self, line: bytearray) -> None:
        try:
            said = json.decode(line, type=Answerer | list[Stack])
        except DecodeError:
            self._dump.append(line.decode(errors="replace"))
        else:
            if isinstance(said, Answerer):
                self._answerer = self._answerer or said
            else:
                self._answer = said
                self._over.set()


def _cpu_of_threads(pid: int) -> dict[int, float]:
    with contextlib.suppress(psutil.Error):
        return {one.id: one.user_time + one.system_time for one in psutil.Process(pid).threads()}
    return {}


def _gil_is_held(before: dict[int, float], after: dict[int, float]) -> bool:
    """Whether the GIL seems to stay with one thread: no thread has been at work, or only one.

    Otherwise many are taking turns with it, and the one that answers has yet to get its turn.
    """
    ticks = [round((seconds - before.get(one, 0)) / _TICK) for one, seconds in after.items()]
    *_, second, busiest = sorted([0, 0, *ticks])
    return sum(ticks) <= 1 or busiest >= 5 * max(second, 1)


def _parsed(dump: list[str], lanes: Lanes, answerer: int) -> list[Stack]:
    """Parses a faulthandler dump, leaving out the thread that answers requests for stacks.

    faulthandler lists the newest thread and the innermost call first. Both orders are reversed.
    """
    stacks: dict[int, Stack] = {}
    stack = Stack("", [])
    for line in dump:
        if thread := _THREAD.fullmatch(line):
            stack = Stack(f"thread {thread[2] or ''}".strip(), [], holds_up=True)
            stacks[int(thread[1], 16)] = stack
        elif frame := _FRAME.fullmatch(line):
            file, number, function = map(_unescaped, frame.groups())
            stack.frames.insert(0, (file, int(number) if number.isdigit() else 0, function))
            if (lane := lane_of(function)) is not None and lane in lanes:
                stack.session, stack.run = lanes[lane]
    return [stack for ident, stack in reversed(stacks.items()) if ident != answerer]


def _unescaped(text: str) -> str:
    """Decodes faulthandler's ASCII escapes, except lone surrogates, which UTF-8 can't encode."""

    def character(escape: re.Match[str]) -> str:
        return escape[0] if 0xD800 <= (code := int(escape[1][1:], 16)) < 0xE000 else chr(code)

    return _ESCAPE.sub(character, text)
