"""Handlers that do to their process what a script may do to its own."""

import _thread
import asyncio
import atexit
import contextvars
import decimal
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import time
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

from basics import note, wait_at, wait_at_async

user = contextvars.ContextVar("user", default="nobody")
user.set("loader")
decimal.getcontext().prec = 10


def _surroundings():
    os.umask(mask := os.umask(0))
    alarm = signal.getitimer(signal.ITIMER_REAL)[0]
    return [user.get(), decimal.getcontext().prec, str(Path.cwd()), mask, alarm, os.getpid()]


def litter(ctx, message):
    """Returns what it found, and changes all of it."""
    found = _surroundings()
    user.set(ctx.session)
    decimal.getcontext().prec = 3
    os.chdir("/")
    os.umask(0o777)
    signal.alarm(600)
    return found


async def litter_async(ctx, message):
    return litter(ctx, message)


def litter_in_a_thread(ctx, message):
    found = user.get()
    user.set(ctx.session)
    return found


def interrupt_itself(ctx, message):
    """As timeout decorators do from a timer's thread."""
    try:
        _thread.interrupt_main()
        time.sleep(0)
    except KeyboardInterrupt:
        return "interrupted"
    return "unmoved"


def describe(ctx, message):
    numbers = set(signal.Signals) - {signal.SIGPIPE, signal.SIGXFSZ}
    listing = subprocess.check_output(["ls", "/proc/self/fd"], close_fds=False, text=True)
    return {
        "process": multiprocessing.current_process().name,
        "parent": multiprocessing.parent_process(),
        "start_method": multiprocessing.get_start_method(allow_none=True),
        "blocked": list(signal.pthread_sigmask(signal.SIG_BLOCK, ())),
        "ignored": [n.name for n in numbers if signal.getsignal(n) == signal.SIG_IGN],
        "stdin": sys.stdin.read(),
        "arguments": sys.argv[1:],
        "passed_on": listing.split(),
        "pwd": os.environ["PWD"] == str(Path.cwd()),
    }


def start_up_settings(ctx, message):
    return [hash("text"), time.strftime("%Z"), sys.flags.optimize]


class Connected:
    def __init__(self, port, tidy_first=False):
        if tidy_first:
            asyncio.run(asyncio.sleep(0))
            asyncio.set_event_loop(asyncio.new_event_loop())
        loop = asyncio.get_event_loop()
        self.reader, self.writer = loop.run_until_complete(
            asyncio.open_connection("127.0.0.1", port)
        )
        self.questions = asyncio.Queue()
        self.task = loop.create_task(self.answer())

    async def answer(self):
        while reply := await self.questions.get():
            self.writer.write(b"HEAD /healthz HTTP/1.1\r\nHost: x\r\n\r\n")
            reply.set_result((await self.reader.readuntil(b"\r\n\r\n")).split()[1].decode())

    async def __call__(self, ctx, message):
        self.questions.put_nowait(reply := asyncio.get_running_loop().create_future())
        return await reply


class Hasty:
    def __init__(self):
        self.loop = asyncio.get_running_loop()

    async def __call__(self, ctx, message):
        pass


def _time_is_up(*_):
    raise TimeoutError


def alarmed_while_writing(ctx, how):
    """Its first attempt writes on until the test stops the supervisor and sends the alarm."""
    signal.signal(signal.SIGALRM, _time_is_up)
    ctx.rewind()
    if ctx.attempt == 1:
        note("pids", os.getpid())
        wait_at("go")
    if how == "event":
        yield "x" * 1_000_000
    else:
        ctx.state["text"] = "x" * 1_000_000
        try:
            ctx.checkpoint()
        except TimeoutError:
            return "it went on, as if the state were saved"
    return len(ctx.state.get("text", ""))


def _entries():
    own = re.compile(rf"(loky-|folder_){os.getpid()}[-_]")
    return [path.name for path in Path("/dev/shm").iterdir() if own.search(path.name)]


def share_memory(ctx, how):
    if ctx.attempt == 1:
        import joblib

        joblib.Parallel(n_jobs=2)(joblib.delayed(abs)(n) for n in range(4))
        note("shared", " ".join([SharedMemory(create=True, size=10).name, *_entries()]))
        atexit.register(note, "hooks", "ran")
        if how == "raise":
            raise ValueError
        wait_at("never")


def _sleeper():
    return subprocess.Popen(["sh", "-c", "sleep 600 & echo $$ $! >> sleepers; wait"])


class Spawner:
    def __init__(self):
        self.helper = subprocess.Popen(["sleep", "600"])

    def __call__(self, ctx, how):
        if how is None:
            return [os.getpid(), self.helper.pid]
        sleeper = subprocess.Popen(["sleep", "600"]) if how == "tidy" else _sleeper()
        try:
            while True:
                yield time.sleep(0.01)
        finally:
            if how == "tidy":
                sleeper.kill(), sleeper.wait()


async def spawn_async(ctx, message):
    if message == "spawn":
        _sleeper()
    if message:
        note(f"at-{message}", os.getpid())
        await wait_at_async(message)
    return os.getpid()


def wait_for_a_subprocess(ctx, message):
    note("attempts", ctx.attempt)
    if ctx.attempt == 1:
        subprocess.run(["sh", "-c", "echo $$ > subprocess; exec sleep 600"], check=True)


def terminate_forks(ctx, message):
    codes = []
    for _ in range(20):
        (child := multiprocessing.get_context("fork").Process(target=signal.pause)).start()
        child.terminate()
        child.join()
        codes.append(child.exitcode)
    return codes
