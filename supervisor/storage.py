"""Opens the store that a node's settings name, unless that would leave sessions behind.

The state folder shows which store it was last used with: by the sessions in its SQLite file, or by
a note that identifies a PostgreSQL store. A node that is pointed at any other store refuses to
start until that file has been moved away. If `store copy` wrote the note, and the settings name no
store, the node goes where the note says.
"""

import logging
from typing import NamedTuple

from .config import Settings
from .core.errors import StartError
from .folder import StateFolder
from .store.note import Move, Note
from .store.port import Store
lazy from .store.postgres import PostgresStore
lazy from .store.sqlite import SqliteStore
lazy from .store.sqlite_file import StoreFile, count_sessions

log = logging.getLogger("supervisord_lite")


class Address(NamedTuple):
    """The location of a PostgreSQL store."""

    url: str
    schema: str
    is_from_note: bool = False

    @property
    def move(self) -> Move | None:
        """The location to record in the note, or None if the settings already have the URL."""
        return Move(self.url, self.schema) if self.is_from_note else None


def open_store(settings: Settings, folder: StateFolder) -> Store:
    """Opens the node's store, or raises StartError.

    This call blocks. The caller must hold the state folder's lock.
    """
    finish_restore(folder)
    note = Note(folder.path)
    if not (address := locate(settings, folder, note)):
        return SqliteStore(
            folder.database, fsync=settings.sync == "disk", repair_folder=folder.repair
        )
    if address.is_from_note:
        log.info("the store is %s, where `store copy` moved it", note.place)
    store = PostgresStore(
        address.url,
        address.schema,
        timeout=settings.lease / 2,
        fsync=settings.sync == "disk",
        check_identity=note.check,
    )
    try:
        note.write(store.identity, store.description, address.move)
    except OSError as error:
        store.close()
        raise folder.unusable(error) from None
    return store


def locate(settings: Settings, folder: StateFolder, note: Note) -> Address | None:
    """Returns the address of this node's PostgreSQL store, or None if the node uses SQLite."""
    if note.move and note.move.unconfirmed and folder.database.exists():
        raise StartError(
            f"`store copy` to {note.place} was interrupted as it finished. Run it again. To stay "
            f"on SQLite instead, delete {note.path}, and don't point any node at that schema."
        )
    if settings.store:
        address = Address(settings.store, settings.schema)
    elif note.move and note.move.url:
        address = Address(note.move.url, note.move.schema, is_from_note=True)
    else:
        note.check(None)
        return None
    if folder.database.exists() and (count := count_sessions(folder.database)):
        remedy = (
            "Move that file and its -wal and -shm files away to continue on PostgreSQL."
            if note.identity
            else "Transfer them with `supervisord-lite store copy`, or remove supervisor.store "
            "to stay on SQLite. To start without them, move that file and its -wal and -shm "
            "files away."
        )
        raise StartError(
            f"this node's store is PostgreSQL, but {folder.database} holds {count:,} "
            f"session{'s' * (count != 1)}, which would be left behind. Nothing was changed. "
            + remedy
        )
    check_driver()
    return address


def finish_restore(folder: StateFolder) -> None:
    """Completes a restore that was killed while it moved its file into place, if there was one.

    The caller must hold the state folder's lock.
    """
    try:
        StoreFile(folder.database).finish_restore()
    except OSError as error:
        raise folder.unusable(error) from None


def check_driver() -> None:
    try:
        _ = PostgresStore  # the import happens here
    except ImportError as error:
        fix = "install supervisord-lite with its `postgres` extra"
        raise StartError(f"a PostgreSQL store needs psycopg ({error}); {fix}") from None
