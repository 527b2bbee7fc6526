"""Opens stores in the test's own process, and drives the ledger on them."""

from supervisord_lite.supervisor.config import Limits
from supervisord_lite.supervisor.core.records import Batch
from supervisord_lite.supervisor.sessions import commands as do
from supervisord_lite.supervisor.sessions.cache import Cache
from supervisord_lite.supervisor.sessions.ledger import Ledger, Want
from supervisord_lite.supervisor.sessions.mailboxes import Capacity
from supervisord_lite.supervisor.store.postgres import PostgresStore
from supervisord_lite.supervisor.store.sqlite import SqliteStore


def open_store(settings, folder=None, **options):
    """`settings` is what the `either_store` fixture gives."""
    if not settings:
        return SqliteStore(folder / "store.db", fsync=False)
    return PostgresStore(settings["store"], settings["schema"], fsync=False, **options)


def batch(key, first_id, count=1, data=None, run="r"):
    data = data or b"\n".join(b"%d" % number for number in range(first_id, first_id + count))
    return Batch(key, first_id, first_id + count - 1, run, "token", None, 1.5, data)


def letter(key, message=b"null", **fields):
    return do.Letter(key, do.new_id(), message, **{"accepted": 100.0} | fields)


def commit(store, *commands, node="a", claim=0, depth=1, cache=None):
    """One commit of a node whose worker is "w", and which has room for `claim` sessions."""
    cache = cache or Cache(0)
    with store.transaction():
        ledger = Ledger(store, node, Capacity(Limits(), {"w": 64}, {}), commands, cache)
        ledger.claim({"w": Want(claim, depth)} if claim else {}, ["w"])
        ledger.close()
    ledger.books.committed()
    return ledger


def logged(store, key):
    """The session's events, as names and JSON. Their ids must count from 0."""
    events = []
    for found in store.log.read({key: 0}, 2**30):
        assert found.first_id == len(events)
        events += [(found.name, line) for line in found.data.split(b"\n")]
    return events
