"""The note in a state folder that says which PostgreSQL store the node's sessions are in.

The note keeps a node from starting on a different or an empty store by mistake. Its first line is
the store's identity, and its second says where the store was. `store copy` adds a third line with
the settings that a node needs to start on the copy. Those can include a password, so only the
file's owner may read it.
"""

from pathlib import Path
lazy import hashlib

import msgspec

from ..core.errors import StartError
lazy from .disks import put_in_place


def identity_of(secret: bytes) -> str:
    """Returns a store's identity. A copy of the store has the same one, and no other store does."""
    return derived(b"identity", secret)


def derived(purpose: bytes, secret: bytes) -> str:
    return hashlib.sha256(purpose + secret).hexdigest()[:32]  # a channel's name is under 64 bytes


class Move(msgspec.Struct, frozen=True):
    url: str | None  # None if the URL is in the configuration
    schema: str
    unconfirmed: str | None = None  # the copy's receipt, until the copy is known to be committed


class Note:
    def __init__(self, folder: Path) -> None:
        """Reads the note, if there is one. Raises StartError if it can't be read."""
        self.path = folder / "postgres-store"
        try:
            text = self.path.read_text("utf-8-sig", "replace")
        except FileNotFoundError, NotADirectoryError:
            text = ""
        except OSError as error:
            raise StartError(f"can't read {self.path}: {error.strerror}") from None
        self.identity, self.place, move, *_ = *text.strip().splitlines(), "", "", ""
        try:
            self.move = msgspec.json.decode(move, type=Move) if move else None
        except msgspec.DecodeError:
            raise StartError(
                f"the third line of {self.path} is damaged. Delete that line, and set "
                f"supervisor.store and supervisor.schema to {self.place}."
            ) from None

    def check(self, identity: str | None) -> None:
        """Raises StartError if the note names another store. `identity` is None for SQLite."""
        if self.identity in ("", identity):
            return
        change = (
            "supervisor.store and supervisor.schema now lead to a different or an empty store"
            if identity
            else "supervisor.store is no longer set"
        )
        raise StartError(
            f"this node's sessions were in PostgreSQL, in {self.place}, but {change}. Nothing was "
            f"changed. Put the settings or that store back, or delete {self.path} to start "
            "without those sessions."
        )

    def write(self, identity: str, place: str, move: Move | None) -> None:
        if (identity, place, move) == (self.identity, self.place, self.move):
            return
        lines = identity, place, *([msgspec.json.encode(move).decode()] if move else [])
        draft = Path(f"{self.path}-new")
        draft.unlink(missing_ok=True)
        draft.touch(mode=0o600)
        draft.write_text("\n".join(lines) + "\n")
        put_in_place(draft, self.path)
        self.identity, self.place, self.move = identity, place, move
