"""Every table and column is carried, exactly, between any two stores."""

import pytest

from harness.moving import ECHO, connected, contents, fill, succeeds
from supervisord_lite.supervisor.store import sqlite_clock
from supervisord_lite.supervisor.store.schema import RUNS
from supervisord_lite.supervisor.store.transfer import CARRIED, store_times

# They are about a store's own place and nodes. Add to this only what a copy can do without.
NOT_CARRIED = {"journal", "nodes", "probes", "clock", "commits", "versions", "marks", "sessions_v1"}


def test_no_table_or_column_of_the_migrations_is_left_out(make_node, either_store):
    fill(node := make_node(ECHO, settings=either_store))
    columns = (
        """SELECT table_name, column_name FROM information_schema.columns
        JOIN information_schema.tables USING (table_schema, table_name)
        WHERE table_schema = current_schema AND table_type = 'BASE TABLE'"""
        if either_store
        else """SELECT t.name, c.name FROM sqlite_schema AS t, pragma_table_info(t.name) AS c
        WHERE t.type = 'table'"""
    )
    with connected(node) as connection:
        made = {found for found in connection.execute(columns) if found[0] not in NOT_CARRIED}
    assert made == {(table.name, column) for table in CARRIED for column in table.columns}


def test_the_times_by_the_stores_clock_are_told_from_the_others():
    assert all(column in store_times(table) for table, column, _ in sqlite_clock._TIMERS)
    assert "settled" in store_times(RUNS) and "finished" not in store_times(RUNS)


@pytest.mark.parametrize("target", ["sqlite", "postgres"])
def test_a_backup_of_either_store_restores_into_either(make_node, either_store, postgres, target):
    rows = fill(old := make_node(ECHO, settings=either_store))
    succeeds(old, "backup", backup := old.folder / "a backup?#%20é.db")
    new = make_node(ECHO, settings=postgres.settings() if target == "postgres" else {})
    succeeds(new, "restore", backup)
    assert contents(new) == contents(backup) == contents(old) == rows
    assert all(rows.values())


def test_a_copy_has_every_row_and_numbers_new_ones_after_them(make_node, postgres):
    settings = postgres.settings()
    rows = fill(node := make_node(ECHO, settings={"schema": settings["schema"]}))
    succeeds(node, "copy", settings["store"])
    assert contents(settings) == rows
    with connected(settings) as connection:
        following = connection.execute(
            """SELECT nextval(quote_ident(sequencename)) FROM pg_sequences
            WHERE schemaname = current_schema"""
        ).fetchall()
    assert len(following) >= 3 and all(number > 2**62 for (number,) in following)
