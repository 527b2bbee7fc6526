"""Each store call of a scenario fails in turn, before or after it takes effect."""

import asyncio
import contextlib
import shutil
from collections import Counter

import pytest

from harness import Node
from supervisord_lite.supervisor import Supervisor, Unavailable
from supervisord_lite.supervisor.sessions.commit import committer
from supervisord_lite.supervisor.sessions.streams import reader
from supervisord_lite.supervisor.store.database import Database
from supervisord_lite.supervisor.store.port import StoreError

REPOSITORIES = "sessions", "runs", "log", "artifacts", "deliveries", "dead_letters", "nodes"
CONFIG = '[worker.w]\nhandler = "steps:steps"\n[worker.count]\nhandler = "basics:count"'
HANDLER = """
import asyncio

from supervisord_lite.runtime import Event

def steps(ctx, message):
    for step in range(ctx.progress or 0, 2):
        ctx.state["n"] = ctx.state.get("n", 0) + 1
        ctx.send("count", ctx.session, None)
        yield Event(step, checkpoint=step + 1)
    return ctx.state["n"]

async def until_cancelled(ctx, message):
    try:
        yield "begun"
        await asyncio.Event().wait()
    finally:
        ctx.state["saved"] = True
        ctx.checkpoint()
"""


class Saboteur:
    """Counts the moments before and after each call of a store, and fails at one of them."""

    def __init__(self, store):
        self.passed = Counter()
        self._target = None
        for table in REPOSITORIES:
            repository = getattr(store, table)
            for name in dir(repository):
                if not name.startswith("_") and callable(method := getattr(repository, name)):
                    setattr(repository, name, self._wrap(f"{table}.{name}", method))
        store.now = self._wrap("now", store.now)
        store.transaction = self._wrap_transaction(store.transaction)

    def aim_at(self, moment, number):
        self.passed, self._target = Counter(), (moment, number)

    def _moment(self, moment):
        self.passed[moment] += 1
        if (moment, self.passed[moment]) == self._target:
            raise StoreError(f"a fault {moment}")

    def _wrap(self, name, method):
        def call(*args, **options):
            if any(argument in ([], {}, set()) for argument in args):
                return method(*args, **options)  # it has nothing to ask of the database
            self._moment(f"before {name}")
            result = method(*args, **options)
            self._moment(f"after {name}")
            return result

        return call

    def _wrap_transaction(self, transaction):
        @contextlib.contextmanager
        def wrapped(*args):
            with transaction(*args):
                yield
                self._moment("before COMMIT")
            self._moment("after COMMIT")

        return wrapped


async def insist(request):
    while True:
        with contextlib.suppress(Unavailable):
            return await request()


async def scenario(node, name):
    """With no Idempotency-Key, so a refusal must really mean that nothing was accepted."""
    session, counter = node.session("w", name), node.session("count", name)

    async def events(address):
        return [(event.id, event.data) async for event in address.events()]

    await insist(lambda: session.send(None))
    return [
        await insist(lambda: events(session)),
        await insist(lambda: events(counter)),
        await insist(session.state),
    ]


@pytest.fixture
def stores(monkeypatch):
    """Those that have been opened."""
    stores, init = [], Database.__init__
    monkeypatch.setattr(Database, "__init__", lambda store: stores.append(store) or init(store))
    monkeypatch.setattr(committer, "_AFTER_FAILURE", 0.001)
    monkeypatch.setattr(reader, "_STORE_RETRY", 0.001)
    return stores


def test_no_fault_loses_or_repeats_anything(make_node, either_store, stores):
    settings = either_store | {"listen": "off", "sync": "os"}
    folder = make_node(CONFIG, settings=settings, files={"steps.py": HANDLER}).folder
    shutil.copy(f"{Node.handlers}/basics.py", folder)
    expected = [[(0, 0), (1, 1), (2, 2)], [(0, 1), (1, 2)], {"n": 2}]

    async def main():
        async with Supervisor.from_file(folder / "supervisord-lite.toml") as node:
            assert await scenario(node, "warm-up") == expected
            saboteur = Saboteur(*stores)
            assert await scenario(node, "undisturbed") == expected
            moments = dict(saboteur.passed)
            assert {"before sessions.lock", "after log.append", "after COMMIT"} <= moments.keys()
            for moment, count in moments.items():
                for number in range(1, count + 1):
                    saboteur.aim_at(moment, number)
                    name = f"{moment} {number}"
                    assert await asyncio.wait_for(scenario(node, name), 30) == expected, name

    asyncio.run(main())


def test_a_failed_commit_does_not_lose_what_a_cancelled_run_saves(make_node, either_store, stores):
    config, settings = '[worker.w]\nhandler = "steps:until_cancelled"', {"listen": "off"}
    folder = make_node(config, settings=either_store | settings, files={"steps.py": HANDLER}).folder

    async def main():
        async with Supervisor.from_file(folder / "supervisord-lite.toml") as node:
            saboteur, session = Saboteur(*stores), node.session("w", "s")
            events = aiter(session.stream(None))
            assert (await anext(events)).data == "begun"
            saboteur.aim_at("before log.append", 1)
            await session.cancel()
            assert [event.name async for event in events] == ["cancelled"]
            assert saboteur.passed["before log.append"] > 1
            assert await session.state() == {"saved": True}

    asyncio.run(main())
