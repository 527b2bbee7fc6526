"""A query takes several reads, and the store can change between them."""

import asyncio
import contextlib
import math
from types import SimpleNamespace

from harness.stores import commit, message
from supervisord_lite.supervisor.sessions.queries import Queries
from supervisord_lite.supervisor.sessions.rules import commands as do
from supervisord_lite.supervisor.store.read_pool import ReadPool


def test_a_page_of_runs_that_expires_while_it_is_read_still_leads_to_the_next(store, monkeypatch):
    commit(store, do.Accept([message("w/a") for _ in range(3)]))
    commit(store, do.Stop("w/a", None, do.CANCELLED, count=2))
    page = store.runs.page

    def page_then_sweep(*args):
        runs = page(*args)
        commit(store, do.Sweep("w/a", math.inf))
        return runs

    monkeypatch.setattr(store.runs, "page", page_then_sweep)
    with contextlib.closing(ReadPool(store)) as reading:
        queries = Queries(SimpleNamespace(store=store, read=reading))
        assert asyncio.run(queries.runs("w/a", 0, 2)) == ([], 2)
