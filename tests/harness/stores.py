"""Opens stores in the test's own process, and commits commands to them."""

import contextlib
import sqlite3
from string.templatelib import Template

import psycopg

from supervisord_lite.runtime import wire
from supervisord_lite.supervisor.config import Limits, Worker
from supervisord_lite.supervisor.core.records import Batch
from supervisord_lite.supervisor.ids import new_id
from supervisord_lite.supervisor.sessions.rules.cache import Cache
from supervisord_lite.supervisor.sessions.rules.messages import Message, Sends
from supervisord_lite.supervisor.sessions.rules.policy import Policy
from supervisord_lite.supervisor.sessions.rules.transaction import Transaction
from supervisord_lite.supervisor.store.postgres import PostgresStore
from supervisord_lite.supervisor.store.sql import Statement
from supervisord_lite.supervisor.store.sqlite import SqliteStore


def open_store(settings, folder=None, **options):
    """`settings` is what the `either_store` fixture gives."""
    if not settings:
        return SqliteStore(folder / "store.db", fsync=False)
    return PostgresStore(settings["store"], settings["schema"], fsync=False, **options)


def stored(node, table):
    """All the rows of a table in a node's store, read from outside."""
    if url := node.settings.get("store"):
        connection, name = psycopg.connect(url), f"{node.settings['schema']}.{table.name}"
    else:
        path = node.folder / node.settings.get("state_dir", ".supervisord-lite") / "store.db"
        connection, name = sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True), table.name
    with contextlib.closing(connection):
        return connection.execute(f"SELECT * FROM {name}").fetchall()


def batch(key, first_id, count=1, data=None, run="r"):
    data = data or b"\n".join(b"%d" % number for number in range(first_id, first_id + count))
    return Batch(key, first_id, first_id + count - 1, run, "token", None, 1.5, data)


def sql(text):
    return Statement(Template(text) if isinstance(text, str) else text)


def message(key, body=b"null", **fields):
    return Message(key, new_id(), body, **{"accepted": 100.0} | fields)


def checkpoint(state, progress):
    return wire.Checkpoint(1, state, progress, [], None, "token", None)


def sends(*keys, body=b"null"):
    return Sends((*key.split("/"), body, None, None, None) for key in keys)


def policy_of(limits=None, **keys):
    """Of a node whose one worker is "w", and has those keys."""
    policy = Policy(limits or Limits())
    policy.workers = {"w": Worker(handler="", **keys)}
    return policy


def commit(store, *commands, node="a", claim=0, cache=None, policy=None):
    """One commit of a node that has room for `claim` sessions."""
    with store.transaction():
        transaction = Transaction(store, node, policy or policy_of(), cache or Cache(0), commands)
        transaction.claim(({"w": claim} if claim else {}).get, ["w"])
        transaction.close()
    transaction.unit.committed()
    return transaction


def logged(store, key):
    """The session's events, as names and JSON. Their ids must count from 0."""
    events = []
    for found in store.log.read({key: 0}, 2**30):
        assert found.first_id == len(events)
        events += [(found.name, line) for line in found.data.split(b"\n")]
    return events


def refusal_to_start(node):
    """What the node says as it exits."""
    result = node.cli("run")
    assert result.returncode == 1 and "Traceback" not in result.stderr, result.stderr
    return result.stderr


def history(node, session):
    return [event.data for event in node.events(session)]
