"""Messages that are accepted together, and together with an application's own rows."""

import asyncio
import contextlib
import os
import shutil
import subprocess
import sys

import psycopg
import pytest
from psycopg.rows import dict_row

from harness import ROOT, Node
from supervisord_lite.supervisor import (
    BadRequest,
    MailboxFull,
    NotFound,
    RunFailed,
    Supervisor,
)

CONFIG = """
[worker.count]
handler = "basics:count"
[worker.chat]
handler = "basics:chat_async"
stop.timeout = 0
[worker.forgetful]
handler = "basics:count"
processes = 0
keep_events = 0
[worker.parked]
handler = "basics:count"
processes = 0
mailbox = 2
"""


@pytest.fixture
def embed(make_node):
    """Runs `scenario(node)` with a node inside this process."""

    def embed(settings, scenario):
        folder = make_node(CONFIG, settings=settings | {"listen": "off"}).folder
        shutil.copy(f"{Node.handlers}/basics.py", folder)

        async def main():
            async with Supervisor.from_file(folder / "supervisord-lite.toml") as node:
                await asyncio.wait_for(scenario(node), 60)

        asyncio.run(main())

    return embed


async def exists(address):
    with contextlib.suppress(NotFound):
        return await address.state() is not None
    return False


async def call(method, *args):
    """Of a connection of either kind."""
    result = method(*args)
    return await result if asyncio.iscoroutine(result) else result


def test_messages_in_a_transaction_are_accepted_together_or_not_at_all(embed, either_store):
    async def scenario(node):
        counter, parked = node.session("count", "s"), node.session("parked", "s")
        with pytest.raises(MailboxFull):
            async with node.transaction():
                for address in counter, parked, parked, parked:
                    await address.send(None)
        assert not await exists(counter) and not await exists(parked)
        async with node.transaction():
            await counter.send({"by": 10})
            await parked.send(None)
            assert not await exists(counter)
        assert await counter.ask(None) == 11 and await exists(parked)

    embed(either_store, scenario)


@pytest.mark.parametrize("kind", [psycopg.Connection, psycopg.AsyncConnection])
def test_a_row_and_a_message_commit_as_one(embed, cluster, kind):
    async def scenario(node):
        conn = await call(lambda: kind.connect(cluster["store"], row_factory=dict_row))
        counter = node.session("count", "s")
        await call(conn.execute, "CREATE TEMP TABLE sessions (n int)")  # named like one of ours
        await call(conn.commit)
        for amount, end in (100, conn.rollback), (10, conn.commit):
            async with node.transaction(conn):
                await call(conn.execute, "INSERT INTO sessions VALUES (%s)", [amount])
                await counter.send({"by": amount})
            assert not await exists(counter)
            await call(end)
        assert await counter.ask(None) == 11

        with pytest.raises(MailboxFull):
            async with node.transaction(conn):
                for _ in range(3):
                    await node.session("parked", "s").send(None)
        cursor = await call(conn.execute, "SELECT n FROM sessions")
        assert await call(cursor.fetchall) == [{"n": 10}]
        await call(conn.close)

    embed(cluster, scenario)


def test_a_rollback_leaves_no_row_for_good(embed, cluster):
    async def scenario(node):
        async with await psycopg.AsyncConnection.connect(cluster["store"]) as conn:
            async with node.transaction(conn):
                await node.session("forgetful", "order-1").send(None)
            await conn.rollback()
            query = f"SELECT key FROM {cluster['schema']}.sessions_v2"
            while await (await conn.execute(query)).fetchall():
                await asyncio.sleep(0.05)
        assert not await exists(node.session("forgetful", "order-1"))

    embed(cluster, scenario)


def test_an_open_transaction_holds_up_its_own_sessions_and_no_others(embed, cluster):
    async def scenario(node):
        held = node.session("parked", "held")
        streaming = node.session("chat", "held")
        await held.send(None, timeout=0.3)
        await streaming.send({"n": 10**9, "delay": 0.01})
        async with await psycopg.AsyncConnection.connect(cluster["store"]) as conn:
            async with node.transaction(conn):
                for address in (
                    held,
                    streaming,
                    *(node.session("parked", f"{n}") for n in range(999)),
                ):
                    await address.send(None)
            waiting = [asyncio.create_task(streaming.tell("x" * 2**22)) for _ in range(3)]

            new = (node.session("count", f"{n}").ask(None) for n in range(50))
            assert await asyncio.gather(*new) == [1] * 50
            for _ in range(2):
                with pytest.raises(RunFailed, match="deadline"):
                    await node.session("parked", "other").ask(None, timeout=0.3)
            assert await node.session("chat", "other").ask({"n": 2}) == "generated 2 tokens"
            assert not any(task.done() for task in waiting)
            await conn.rollback()
        assert await asyncio.gather(*waiting) == [True] * 3
        assert [event.data["reason"] async for event in held.events()] == ["deadline"]

    embed(cluster, scenario)


def test_a_connection_that_cannot_be_joined_is_refused_with_the_reason(embed, cluster):
    async def scenario(node):
        async def refusal(conn):
            with pytest.raises(BadRequest) as caught:
                async with node.transaction(conn):
                    await node.session("count", "s").send(None)
            return caught.value.message

        assert "psycopg 3" in await refusal("a URL")
        with psycopg.connect(cluster["store"], autocommit=True) as conn:
            assert "inside a transaction" in await refusal(conn)
            conn.execute("BEGIN ISOLATION LEVEL SERIALIZABLE")
            assert "READ COMMITTED" in await refusal(conn)
        assert "closed" in await refusal(conn)
        assert not await exists(node.session("count", "s"))

    embed(cluster, scenario)


def test_the_example_saves_two_orders_and_sends_two_messages(postgres, tmp_path):
    folder = shutil.copytree(
        ROOT / "examples/transaction", tmp_path / "shop", ignore=shutil.ignore_patterns(".*")
    )
    url = postgres.new_database()
    output = subprocess.check_output(
        [sys.executable, folder / "shop.py"], env=os.environ | {"DATABASE_URL": url}, text=True
    )
    assert output.splitlines() == [
        "receipt for order 1: ada has spent 30",
        "declined 500: no order and no message",
        "receipt for order 3: ada has spent 42",
    ]
    with psycopg.connect(url) as conn:
        assert conn.execute("SELECT price FROM orders ORDER BY id").fetchall() == [(30,), (12,)]
