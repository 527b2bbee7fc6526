"""A node inside an application."""

import asyncio
import json
import os
import subprocess
import sys
import textwrap

import httpx
import pytest
from fastapi import FastAPI, HTTPException

from harness import alive
from harness.node import ENV
from supervisord_lite.supervisor import (
    BadRequest,
    MailboxFull,
    NotFound,
    StartError,
    Supervisor,
    Unavailable,
)
from supervisord_lite.supervisor.sessions.dispatch.scheduler import Scheduler

pytestmark = pytest.mark.anyio

CONFIG = """
[worker.count]
handler = "counting:count"
mailbox = 2
"""
COUNTING = """
    def count(ctx, message):
        ctx.state["n"] = ctx.state.get("n", 0) + 1
        return ctx.state["n"]
"""
HOST = """
    import asyncio, json, logging, multiprocessing, os, signal, socket, sys
    import uvloop
    from supervisord_lite.supervisor import Supervisor

    print("the script ran", file=sys.stderr)
    socket.setdefaulttimeout(5)

    def settings():
        loggers = [logging.root, *logging.root.manager.loggerDict.values()]
        wakeup = signal.set_wakeup_fd(-1)
        signal.set_wakeup_fd(wakeup)
        return repr([
            [id(signal.getsignal(number)) for number in sorted(signal.valid_signals())],
            signal.pthread_sigmask(signal.SIG_BLOCK, []),
            wakeup,
            [(one, one.handlers) for one in loggers if isinstance(one, logging.Logger)
             and (one.level or any(type(h) is not logging.NullHandler for h in one.handlers))],
            asyncio.get_event_loop_policy(),
            asyncio.get_running_loop().get_exception_handler(),
            multiprocessing.get_start_method(allow_none=True),
            os.getcwd(),
        ])

    async def main():
        before = settings()
        async with Supervisor.from_file() as node:
            count = await node.session("count", "s").ask()
            during = settings()
        tasks = len(asyncio.all_tasks())
        print(json.dumps([count, tasks, before, during, settings()]))

    (uvloop if sys.argv[1] == "uvloop" else asyncio).run(main())
"""


@pytest.fixture
def folder(make_node):
    return make_node(CONFIG, files={"counting.py": COUNTING}).folder


@pytest.fixture
def supervisor(folder):
    return Supervisor.from_file(folder / "supervisord-lite.toml")


@pytest.mark.parametrize("loop", ["asyncio", "uvloop"])
def test_a_script_with_no_main_guard_runs_once_and_keeps_its_settings(folder, loop):
    (folder / "host.py").write_text(textwrap.dedent(HOST))
    warnings = ["-Werror::ResourceWarning", "-Wignore::DeprecationWarning:__main__"]
    command = [sys.executable, *warnings, "host.py", loop]
    done = subprocess.run(command, cwd=folder, env=os.environ | ENV, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "the script ran\n")
    count, tasks, before, during, after = json.loads(done.stdout)
    assert (count, tasks) == (1, 1)
    assert before == during == after


async def test_it_starts_again_with_its_state_and_refuses_calls_in_between(supervisor):
    session = supervisor.session("count", "s")
    for count in (1, 2):
        with pytest.raises(Unavailable):
            await session.ask()
        async with supervisor:
            assert await session.ask() == count
            [pid] = [row["pid"] for row in await supervisor.status() if row["kind"] == "process"]
        assert not alive(pid)


async def test_a_second_start_is_refused_and_leaves_the_first_running(supervisor, folder):
    async with supervisor, httpx.AsyncClient() as http:
        with pytest.raises(StartError, match="running already"):
            await supervisor.__aenter__()
        with pytest.raises(StartError, match="reach it with a Client"):
            await Supervisor.from_file(folder / "supervisord-lite.toml").__aenter__()
        assert await supervisor.session("count", "s").ask() == 1
        assert (await http.get(supervisor.dashboard_link())).status_code == 200


async def test_a_transaction_accepts_all_of_its_messages_or_none(supervisor):
    async with supervisor as node:
        a, b = node.session("count", "a"), node.session("count", "b")
        with pytest.raises(ZeroDivisionError):
            async with node.transaction():
                await a.tell()
                raise ZeroDivisionError
        with pytest.raises(MailboxFull):
            async with node.transaction():
                await a.tell()
                for _ in range(5):
                    await b.send()
        with pytest.raises(NotFound):
            await a.state()

        async with node.transaction():
            run, _ = await asyncio.gather(a.send(), b.tell())
            with pytest.raises(ZeroDivisionError):
                async with node.transaction():
                    await a.send()
                    raise ZeroDivisionError
            for waits in (a.ask, a.delete, lambda: anext(a.stream()), lambda: anext(a.events())):
                with pytest.raises(BadRequest, match="until the transaction ends"):
                    await waits()
        assert [event.data async for event in a.events(run=run)] == [1]
        assert (await a.ask(), await b.ask()) == (2, 2)


async def test_a_repeated_key_in_a_transaction_gives_the_first_runs_id(supervisor):
    async with supervisor as node:
        session = node.session("count", "s")
        old = await session.send(idempotency_key="old")
        async with node.transaction():
            ids = [await session.send(idempotency_key=key) for key in ("old", "new", "new")]
        runs = [event.run async for event in session.events() if event.terminal]
        assert ids == [old, runs[1], runs[1]]
        assert len(runs) == 2


async def test_a_task_that_outlives_its_transaction_sends_on_its_own(supervisor):
    async with supervisor as node:
        async with node.transaction():
            later = asyncio.create_task(node.session("count", "s").ask())
        assert await later == 1


async def test_the_routes_mount_under_a_prefix_behind_the_applications_check(supervisor):
    async def authorize(request, worker, session):
        if "user" not in request.headers:
            raise HTTPException(401, "sign in")
        return (worker, session) == ("count", request.headers["user"])

    app = FastAPI()
    app.mount("/api/v2", supervisor.asgi(authorize=authorize))
    ann, url = {"user": "ann"}, "/api/v2/sessions/count/ann"
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://app") as http:
        assert (await http.post(url, headers=ann)).status_code == 503
        early = await http.get(f"{url}/events", headers={"Accept": "text/event-stream"})
        assert (early.status_code, early.text) == (200, ": not_running\n")
        async with supervisor:
            assert (await http.post(url)).status_code == 401
            assert (await http.post(url, headers={"user": "bob"})).status_code == 403
            link = (await http.post(url, headers=ann)).json()["events"]
            assert link.startswith(f"{url}/events?")
            assert (await http.get(link)).text == "id: 0\nevent: done\ndata: 1\n\n"
            for path in ("/", "/metrics", "/debug/actors"):
                assert (await http.get(f"/api/v2{path}", headers=ann)).status_code == 404


async def test_a_session_stays_in_the_status_while_its_run_ends(supervisor, monkeypatch):
    """The status lists sessions as the run is given up, and reads them after its last commit."""
    forget, listings = Scheduler.forget, []

    async def read_late(query):
        await asking
        return await read(query)

    def forget_and_list(scheduler, run):
        forget(scheduler, run)
        listings.append(asyncio.create_task(queries.active("count"), eager_start=True))

    async with supervisor:
        await supervisor.session("count", "first").ask()
        queries = supervisor._node.sessions.queries
        read, queries._read = queries._read, read_late
        monkeypatch.setattr(Scheduler, "forget", forget_and_list)
        await (asking := asyncio.create_task(supervisor.session("count", "s").ask()))
        assert [session.name for session in await listings[0]] == ["first", "s"]
