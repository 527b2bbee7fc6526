"""A large command goes apart from the rest, and keeps its place among its own session's."""

import asyncio
import random
from collections import defaultdict

import psycopg
import pytest

from harness import wait_for
from supervisord_lite.supervisor.sessions.commit.queue import CommitQueue, Entry
from supervisord_lite.supervisor.sessions.rules import commands as do
from supervisord_lite.supervisor.sessions.rules.messages import Message

CONFIG = '[worker.echo]\nhandler = "basics:echo"\n[worker.each]\nhandler = "basics:each"'
LARGE = "x" * 3_000_000


@pytest.mark.parametrize("seed", range(20))
def test_each_sessions_commands_commit_once_and_in_order_whatever_becomes_of_commits(seed):
    dice, queue = random.Random(seed), None
    sent, committed, under_way = defaultdict(list), defaultdict(list), {}

    def put(number):
        keys = dice.sample("abcd", dice.choice([1, 1, 2]))
        command = do.Accept([Message(key, str(number), b"", None) for key in keys])
        queue.put(Entry(command, dice.choice([1, 1, 2**24]), None, False))
        for key in keys:
            sent[key].append(str(number))

    def finish(taken):
        if dice.random() < 0.1:
            return queue.failed(taken)
        busy, deferred = set(dice.sample("abcd", dice.choice([0, 0, 1]))), []
        for entry in taken:
            if busy.isdisjoint(entry.command.keys()):
                for message in entry.command.messages:
                    committed[message.key].append(message.run)
            else:
                busy.update(entry.command.keys())
                deferred.append(entry)
        return queue.committed(taken, deferred)

    async def main():
        nonlocal queue
        queue = CommitQueue()
        for step in range(10_000):
            if step < 100:
                put(step)
            elif committed == sent:
                break
            if "batch" not in under_way:
                under_way["batch"], large = queue.take(apart=dice.random() < 0.9)
                if large:
                    assert "large" not in under_way
                    under_way["large"] = large
            if dice.random() < 0.3:
                queue._retry()  # as its timer would
            for lane in [lane for lane in under_way if dice.random() < 0.5]:
                finish(under_way.pop(lane))

    asyncio.run(main())
    assert committed == sent


def test_large_and_small_messages_and_events_keep_their_order(launch, either_store):
    node = launch(CONFIG, settings=either_store)
    messages = [[1, LARGE, 2, 3, LARGE + "y", LARGE, 4], [5], [LARGE], [6]]
    for message in messages:
        node.send("each/s", message)
    tokens = [event.data for event in node.events("each/s") if event.event == "token"]
    assert tokens == [item for message in messages for item in message]


def test_on_postgresql_others_go_on_while_a_large_commit_lasts_and_a_stop_waits_for_it(
    launch, postgres
):
    settings = postgres.settings()
    node = launch(CONFIG, settings=settings)
    postgres.execute(f"""
        SET search_path = {settings["schema"]};
        CREATE FUNCTION hold() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN PERFORM pg_advisory_xact_lock(2187); RETURN NEW; END';
        CREATE TRIGGER hold BEFORE INSERT ON batches FOR EACH ROW
            WHEN (length(NEW.data) > 1000000) EXECUTE FUNCTION hold()""")
    with psycopg.connect(postgres.url) as holder:
        holder.execute("SELECT pg_advisory_xact_lock(2187)")
        node.send("echo/large", LARGE)
        wait_for(lambda: postgres.execute("SELECT 1 FROM pg_locks WHERE objid = 2187 OFFSET 1"))
        assert [event.data for event in node.stream("each/small", [1])] == [1, None]
        assert "failing" not in node.log
        node.process.terminate()
        wait_for(lambda: "stopping" in node.log)
    assert node.process.wait() == 0
    ended = f"SELECT status, attempts FROM {settings['schema']}.runs WHERE key = 'echo/large'"
    assert postgres.execute(ended) == [("done", 1)]
