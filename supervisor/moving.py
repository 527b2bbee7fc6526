"""Backs a node's store up, restores it, and copies it from SQLite to PostgreSQL.

A backup is a SQLite store in one file, whichever store it came from. Each of the three
operations takes effect in one atomic step, a rename or a commit. A kill before it changes nothing.

A copy has to change two places: the database, and the state folder. It goes in this order:

1. It loads the rows, in one transaction.
2. It writes the folder's note (store/note.py), with a receipt that identifies that transaction.
   A node refuses to start while the note has a receipt.
3. It commits.
4. It renames the SQLite file, and takes the receipt out of the note. A node now uses the copy.

After a kill, the next try looks for the receipt in the target. If it is there, only step 4 is left.
"""

import os
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from .config import Config, find_state_dir
from .core.errors import Error
from .folder import FolderTaken, StateFolder
from .storage import Address, check_driver, finish_restore, locate
from .store import sqlite_transfer as sqlite
from .store.disks import draft_for, put_in_place
from .store.note import Move, Note
from .store.port import StoreError
from .store.sqlite_file import StoreFile, count_sessions
from .store.transfer import Progress as Progress
from .store.transfer import TransferError
lazy from .store import pg_transfer as postgres

# Asks the running node to call `copy_store_file` with the path of a draft.
type AskNode = Callable[[Path], None]


class Outcome(NamedTuple):
    sessions: int | None  # how many were transferred; None if an earlier try had finished the job
    place: str  # where the sessions are now
    old_store: Path | None = None  # a SQLite file that was set aside
    shift: float = 0  # seconds by which the stored times were shifted


def back_up(
    config: Config, path: Path, progress: Progress, ask_node: AskNode, *, replace: bool
) -> Outcome:
    folder = StateFolder(find_state_dir(config.path))
    note, file = Note(folder.path), StoreFile(folder.database)
    with _failing_as(f"can't back up to {path}"):
        _check_destination(path, folder, note, replace=replace)
        address = locate(config.settings, folder, note)
        with draft_for(destination := path.resolve()) as draft:
            if address:
                with postgres.open_source(address.url, address.schema) as source:
                    note.check(source.identity)
                    sqlite.write_draft(source, draft, progress)
            else:
                if not (file.is_exclusive and _copy_through_node(ask_node, draft, progress)):
                    copy_store_file(folder, draft, progress)
                sqlite.detach_draft(draft)
                with sqlite.open_backup(draft) as backup:
                    # So that any damage is reported against the store, which is where it came from.
                    backup.path = file.path
                    backup.check(progress)
            sqlite.add_checksum(draft, progress)
            progress.begin("Saving")
            sessions = count_sessions(draft)
            put_in_place(draft, destination)
    return Outcome(sessions, str(path))


def copy_store_file(folder: StateFolder, draft: Path, progress: Progress) -> None:
    with (
        _failing_as("can't write the backup"),
        sqlite.open_store_file(StoreFile(folder.database)) as store,
    ):
        store.copy_to(draft, progress)


def restore(config: Config, path: Path, progress: Progress, *, replace: bool) -> Outcome:
    with (
        _failing_as(f"can't restore {path}"),
        sqlite.open_backup(path) as backup,
        _locked_folder(config) as folder,
    ):
        note = Note(folder.path)
        if address := locate(config.settings, folder, note):
            target = _Target(config, address, progress)
            return _restore_postgres(backup, target, folder, note, replace=replace)
        return _restore_sqlite(backup, StoreFile(folder.database), progress, replace=replace)


def copy(config: Config, url: str, progress: Progress) -> Outcome:
    check_driver()
    address = Address(url, config.settings.schema, is_from_note=url != config.settings.store)
    target = _Target(config, address, progress)
    with (
        _failing_as("can't copy the store", ". Fix that, and run it again."),
        _locked_folder(config) as folder,
    ):
        note, file = Note(folder.path), StoreFile(folder.database)
        with target.open(commit=False) as found:
            place, identity, receipt = found.place, found.identity, found.receipt
            unconfirmed = note.move and note.move.unconfirmed
            if note.identity == identity and not file.path.exists():
                file.set_aside("moved", time.time())  # a kill may have left an empty WAL file
                note.write(identity, place, address.move)  # the password may be new
                return Outcome(None, place)
            if note.identity not in ("", identity) and not (unconfirmed and file.path.exists()):
                raise TransferError(
                    f"this node's sessions are in PostgreSQL already, in {note.place}. To move "
                    "them to another database, back them up and restore them there."
                )
            if not file.read_format():
                raise TransferError(f"there is no store at {file.path}, so nothing to copy")
            if receipt != unconfirmed:
                _check_target(found, remedy="Give supervisor.schema another name, or drop it.")
        sqlite.make_ready_to_move(file, progress)
        sessions, shift = count_sessions(file.path), 0.0
        if receipt != unconfirmed:
            shift = _copy_rows(file, target, note)
        old_store = file.set_aside("moved", time.time())
        note.write(note.identity, place, address.move)
    return Outcome(sessions, place, old_store, shift)


class _Target(NamedTuple):
    config: Config
    address: Address
    progress: Progress

    @contextmanager
    def open(self, *, commit: bool) -> Iterator[postgres.PostgresTarget]:
        self.progress.begin("Connecting")
        url, schema, fsync = self.address.url, self.address.schema, self.config.settings.sync
        with postgres.open_target(url, schema, fsync=fsync == "disk", commit=commit) as target:
            yield target


def _copy_through_node(ask_node: AskNode, draft: Path, progress: Progress) -> bool:
    """Asks the running node to copy its store file. Returns False if no node is running.

    This is needed when the store is not on a local disk, where a node locks other processes out.
    """
    progress.begin("Copying")
    try:
        ask_node(draft)
    except Error as error:
        if error.reason != "no_supervisor":
            raise
        os.truncate(draft, 0)  # the node may have stopped halfway through the copy
        return False
    return True


def _copy_rows(file: StoreFile, target: _Target, note: Note) -> float:
    """Does steps 1 to 3 of a copy. Returns the seconds by which the stored times were shifted."""
    with sqlite.open_store_file(file) as source:
        source.check(target.progress)
        row_count = source.count_rows()
        with target.open(commit=True) as loading:
            _check_target(loading, remedy="A node has used it since this command began.")
            shift = loading.load(source, row_count, target.progress)
            url = target.address.url if target.address.is_from_note else None
            move = Move(url, target.address.schema, unconfirmed=loading.receipt)
            note.write(source.identity, loading.place, move)
    return shift


def _restore_sqlite(
    backup: sqlite.SqliteSource, file: StoreFile, progress: Progress, *, replace: bool
) -> Outcome:
    if backup.path.resolve() == file.path:
        raise TransferError(f"{backup.path} is the store itself; name a backup of it")
    if not replace and sqlite.has_data(file):
        raise TransferError(
            f"{file.path} already has data. Nothing was changed. Add --replace to set it aside "
            "and restore the backup in its place."
        )
    backup.check(progress)
    backup.compare_checksum(progress)
    with _upgraded_copy(backup, file, progress) as draft:
        sqlite.detach_draft(draft)
        progress.begin("Saving")
        sessions = count_sessions(draft)
        put_in_place(draft, file.restored)
    return Outcome(sessions, str(file.path), file.finish_restore())


def _restore_postgres(
    backup: sqlite.SqliteSource, target: _Target, folder: StateFolder, note: Note, *, replace: bool
) -> Outcome:
    remedy = None if replace else "Add --replace to delete that data and restore the backup."
    with target.open(commit=False) as found:
        _check_target(found, remedy)
        if not replace and note.identity != found.identity:
            note.check(backup.identity)
    backup.check(target.progress)
    backup.compare_checksum(target.progress)
    with ExitStack() as stack:
        if backup.needs_upgrade:
            upgrading = _upgraded_copy(backup, StoreFile(folder.database), target.progress)
            backup = stack.enter_context(sqlite.open_backup(stack.enter_context(upgrading)))
        sessions, row_count = count_sessions(backup.path), backup.count_rows()
        with target.open(commit=True) as loading:
            _check_target(loading, remedy)
            shift = loading.load(backup, row_count, target.progress)
        note.write(backup.identity, loading.place, target.address.move)
    return Outcome(sessions, loading.place, shift=shift)


@contextmanager
def _upgraded_copy(
    backup: sqlite.SqliteSource, beside: StoreFile, progress: Progress
) -> Iterator[Path]:
    with draft_for(beside.path) as draft:
        backup.copy_to(draft, progress)
        sqlite.upgrade_draft(draft, progress)
        yield draft


def _check_target(target: postgres.PostgresTarget, remedy: str | None) -> None:
    """Raises TransferError if a node is using the target, or if the target already has data.

    `remedy` is the advice in the error about existing data. If it is None, existing data is
    allowed.
    """
    if remedy and target.has_data():
        raise TransferError(f"{target.place} already has data. Nothing was changed. {remedy}")
    if nodes := target.running_nodes():
        raise TransferError(
            f"{target.place} is in use by a node on {', '.join(nodes)}. Nothing was changed. Stop "
            "every node first. A killed node counts as running until its lease has run out."
        )


def _check_destination(path: Path, folder: StateFolder, note: Note, *, replace: bool) -> None:
    real, store = path.resolve(), StoreFile(folder.database).path
    own = {store, *(one.resolve() for one in (folder.token, folder.schedules, note.path))}
    if real in own or str(real).startswith(f"{store}-"):
        raise TransferError(f"{path} is one of the node's own files; choose another name")
    if not real.parent.is_dir():
        raise TransferError(f"there is no folder {path.parent}")
    if real.exists() and not real.is_file():
        raise TransferError(f"{path} is not a regular file; name the file that is to be written")
    if (wal := StoreFile(real).wal).exists():
        raise TransferError(f"SQLite would treat {wal} as part of the backup; choose another name")
    if real.exists() and not replace:
        raise TransferError(f"{path} already exists; choose another name, or add --replace")


@contextmanager
def _locked_folder(config: Config) -> Iterator[StateFolder]:
    """Holds the state folder's lock, which also keeps a node from starting."""
    folder = StateFolder(find_state_dir(config.path))
    if folder.path.exists() and folder.path.stat().st_uid != os.geteuid():
        raise TransferError(
            f"{folder.path} belongs to another user. Run this command as that user, so that their "
            "node can open the files that the command writes."
        )
    with ExitStack() as stack:
        try:
            stack.enter_context(folder.locked())
        except FolderTaken:
            raise TransferError(
                f"a node, or another `store` command, is running on {folder.path}; stop it first"
            ) from None
        finish_restore(folder)
        yield folder


@contextmanager
def _failing_as(what: str, remedy: str = "") -> Iterator[None]:
    try:
        yield
    except (StoreError, sqlite3.Error, OSError) as error:
        cause = getattr(error, "strerror", None) or error
        raise TransferError(f"{what}: {cause}{remedy}") from None
