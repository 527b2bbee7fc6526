"""Slow streams' events go through SQLite's journal, and read back as if they had not."""

import asyncio
import contextlib
import random
import sqlite3
from types import SimpleNamespace

import pytest

from harness import stores
from harness.stores import commit, message, open_store, sql
from supervisord_lite.supervisor.sessions.queries import Queries
from supervisord_lite.supervisor.sessions.rules import commands as do
from supervisord_lite.supervisor.sessions.rules.cache import Cache
from supervisord_lite.supervisor.store import schema, sqlite_journal
from supervisord_lite.supervisor.store.sqlite_file import StoreFile
from supervisord_lite.supervisor.store.sqlite_transfer import detach_draft, make_ready_to_move
from supervisord_lite.supervisor.store.transfer import Progress


class Stream:
    """Remembers the batches that its commits have published."""

    def __init__(self, store, key):
        [grant] = commit(store, do.Accept([message(key)]), claim=1).grants
        self.key, self.run, self.claim = key, grant.work.run.id, do.Claim(key, grant.session.claim)
        self.position, self.batches, self.session = 0, [], grant.session

    def event(self, data=b"1", name="token", at=1.8e9):
        count = data.count(b"\n") + 1
        return do.Progress(self.claim, self.run, self.position, name, count, data, at)

    def note(self, transaction):
        self.batches += transaction.unit.batches.get(self.key, ())
        self.session = transaction.unit.changed.get(self.key, self.session)
        self.position = self.session.position


def rows(store, table):
    return store.select(sql(t"SELECT count(*) FROM {table}"))[0][0]


@pytest.mark.parametrize("seed", range(4))
def test_every_read_gives_what_was_committed_through_rollbacks_and_restarts(
    tmp_path, monkeypatch, seed
):
    for name, value in ("_KEPT", 6), ("_TRIM_EVERY", 4), ("_LONGEST_STRETCH", 9):
        monkeypatch.setattr(sqlite_journal, name, value)
    chance, store = random.Random(seed), open_store({}, tmp_path)
    streams = [Stream(store, f"w/{number}") for number in range(5)]
    for number in range(400):
        events = [
            stream.event(
                chance.choices([b"%d" % number, b"1\n2", b'"%b"' % bytes(600)], [20, 3, 1])[0],
                chance.choices(["token", "other"], [20, 1])[0],
                1.8e9 + chance.random(),
            )
            for place, stream in enumerate(streams)
            if chance.random() < 0.5**place
        ]
        match chance.choices(["commit", "roll back", "restart", "scrub", "move"], [30, 3, 2, 1, 1]):
            case ["commit"]:
                transaction = commit(store, *events)
                for stream in streams:
                    stream.note(transaction)
            case ["roll back"]:
                with contextlib.suppress(KeyError), store.transaction():
                    stores.Transaction(store, "a", stores.policy_of(), Cache(0), events).close()
                    raise KeyError
            case ["scrub"]:
                store.scrub()
            case [how]:
                store.close()
                if how == "move":
                    make_ready_to_move(StoreFile(tmp_path / "store.db"), Progress())
                store = open_store({}, tmp_path)
                assert how != "move" or rows(store, schema.JOURNAL) == 0
        stream = chance.choice(streams)
        assert store.sessions.get([stream.key]) == [stream.session]
        assert stream.session in store.lists.sessions("w/", "w0", 9)
        cursor, found = chance.randrange(stream.session.next_id + 1), []
        while page := store.log.read({stream.key: found[-1].last_id + 1 if found else cursor}, 900):
            found += page
        assert found == [batch for batch in stream.batches if batch.last_id >= cursor]
        assert rows(store, schema.JOURNAL) < 30
    store.close()


def test_slow_streams_cost_a_row_for_each_commit_and_leave_none_when_they_end(tmp_path):
    with contextlib.closing(open_store({}, tmp_path)) as store:
        streams = [Stream(store, f"w/{number}") for number in range(50)]
        for _ in range(20):
            transaction = commit(store, *(stream.event() for stream in streams))
            for stream in streams:
                stream.note(transaction)
        assert (rows(store, schema.JOURNAL), rows(store, schema.BATCHES)) == (20, 0)
        commit(store, *(do.Stop(stream.key, None, do.CANCELLED) for stream in streams))
        assert (rows(store, schema.JOURNAL), rows(store, schema.BATCHES)) == (0, 100)
        assert store.log.read({"w/7": 0}, 2**20)[:-1] == streams[7].batches


def test_the_live_run_is_found_if_it_ends_between_two_reads(tmp_path):
    async def read_and_then_end_the_run(function, *arguments):
        found = function(*arguments)
        if function == store.sessions.get:
            stream.note(commit(store, stream.event()))
            commit(store, do.Stop(stream.key, None, do.CANCELLED))
        return found

    with contextlib.closing(open_store({}, tmp_path)) as store:
        stream = Stream(store, "w/s")
        stream.note(commit(store, stream.event()))
        queries = Queries(SimpleNamespace(store=store, read=read_and_then_end_the_run))
        assert asyncio.run(queries.live_run("w/s")).id == stream.run


def test_a_deleted_sessions_tokens_leave_the_journal_while_others_stream_on(launch):
    node = launch('[worker.chat]\nhandler = "flows:steps"\nprocesses = 2')
    held = {"chat/gone": "a secret token", "chat/kept": "a plain token"}
    for session, token in held.items():
        gate = session.removeprefix("chat/")
        stream = node.stream(
            session, [["yield", 0], ["wait", f"{gate}1"], ["yield", token], ["wait", gate]]
        )
        next(stream)
        node.touch(f"{gate}1")
        assert next(stream).data == token
    node.touch("gone")
    assert node.http.delete("/sessions/chat/gone").status_code == 204
    files = list((node.folder / ".supervisord-lite").glob("store.db*"))
    assert not any(b"a secret token" in file.read_bytes() for file in files)
    node.kill()
    node.touch("kept")
    assert [event.data for event in node.start().events("chat/kept")] == [0, "a plain token", {}]


def test_a_backup_holds_no_event_of_a_session_that_was_just_deleted(tmp_path):
    with contextlib.closing(open_store({}, tmp_path)) as store:
        gone, kept = Stream(store, "w/gone"), Stream(store, "w/kept")
        for _ in range(200):
            transaction = commit(store, gone.event(b'"private"'), kept.event())
            gone.note(transaction), kept.note(transaction)
        commit(store, do.Settle(gone.claim, gone.run, do.CANCELLED, 1.8e9, None))
        commit(store, do.Delete(gone.key))
        commit(store, do.Sweep(gone.key, 0))
        assert not store.log.read({gone.key: 0}, 2**20)
        with contextlib.closing(sqlite3.connect(tmp_path / "store.db")) as reader:
            reader.execute("VACUUM INTO ?", [str(draft := tmp_path / "draft.db")])
    assert b"private" in draft.read_bytes()
    detach_draft(draft)
    assert b"private" not in draft.read_bytes()
