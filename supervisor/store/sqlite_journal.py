"""Stores the newest events of many slow streams in one row for each commit.

In the log's own table, each stream's next token would change separate pages: one in the index, and
one for the session's row. With hundreds of streams, every commit would write hundreds of pages. So
small batches go to the *journal*, where all the batches of a commit share one record.

A session's batches in the journal are its *stretch*: consecutive, and of one run, name and step.
All stretches are in memory too, and reads add them to what the tables hold. A stretch is *folded*
into the tables, as one packed row, when it is full or anything else happens to its session. So the
tables lag only for sessions that are claimed, and only in their last events and their log counters.

A record says which stretches were begun, added to and folded, so reading the records in order gives
the stretches back. Old records are deleted, once the stretches that began in them have been copied
to a new record.
"""

from collections.abc import Callable, Collection, Mapping, Sequence

from msgspec import DecodeError, Struct, msgpack
from msgspec.structs import replace

from supervisord_lite.runtime.events import REWIND

from ..core.clocks import NodeTime, StoreTime
from ..core.records import Batch, Session
from .database import Database
from .failures import damaged
from .packing import pack
from .repositories.log import Log
from .schema import JOURNAL
from .sql import Statement

_SMALL = 2**9  # bytes up to which a batch goes to the journal
_LONGEST_STRETCH = 512  # batches
_LARGEST_STRETCH = 2**14  # bytes; a cancel must be able to fold one on a full disk
_ALL_STRETCHES = 2**17  # batches; with more streams, each has a shorter stretch
_KEPT, _TRIM_EVERY = 1024, 256  # records

_NUMBER = JOURNAL["number"]
_ADD = JOURNAL.insert()
_ALL = Statement(t"SELECT number, record FROM {JOURNAL} ORDER BY number")
_TRIM = Statement(t"DELETE FROM {JOURNAL} WHERE number < {_NUMBER}", _NUMBER)


class Stretch(Struct, array_like=True, gc=False):
    """A session's batches in the journal. Other threads read it, so it is never modified.

    Adding a batch makes a new Stretch. The old and the new one share the list `shared`, and each
    uses only its first `count` items. That avoids copying the list for each token.
    """

    id: int
    began_in: int  # the number of the oldest record that is needed to rebuild it
    version: int  # the session's version and position, as of the last batch
    position: int
    size: int  # bytes of events
    count: int
    shared: list[Batch]

    @property
    def batches(self) -> list[Batch]:
        return self.shared[: self.count]

    @property
    def last(self) -> Batch:
        return self.shared[self.count - 1]

    def followed_by(self, batch: Batch, version: int, position: int) -> Stretch:
        shared, size = self.shared, self.size + len(batch.data)
        shared[self.count :] = (batch,)  # overwrites any that a rolled-back transaction left
        return Stretch(self.id, self.began_in, version, position, size, self.count + 1, shared)


class _Record(Struct, array_like=True):
    folded: list[int] = []
    begun: list[Stretch] = []
    recorded_at: StoreTime | None = None  # shared by all the batches in `added`
    # A stretch's id, its new version and position, and a batch's last id, time and data.
    added: list[tuple[int, int, int, int, NodeTime, bytes]] = []


class Journal:
    """The stretches in memory, and their records in the `journal` table.

    Only the store's writer changes the journal. At the end of each transaction it calls `write`,
    and then `commit` or `roll_back`.
    """

    def __init__(self, database: Database) -> None:
        self._db = database
        self._committed: dict[str, Stretch] = {}  # by session; a commit replaces the dict
        self._changed: dict[str, Stretch] | None = None  # the same, in the open transaction
        self._record = _Record()
        self._number = 0  # the number of the last record
        self._last_id = 0
        self._has_records = False

    @property
    def stretches(self) -> Mapping[str, Stretch]:
        """The stretches by session key, including the changes of the caller's own transaction.

        Read this before reading the tables. If a stretch is folded between the two reads, its
        batches are then seen twice and never missed.
        """
        is_own = self._changed is not None and self._db.in_transaction
        return self._changed or {} if is_own else self._committed

    def load(self) -> None:
        found: dict[int, Stretch] = {}
        for self._number, data in self._db.select(_ALL):  # noqa: B020
            try:
                record = msgpack.decode(data, type=_Record)
            except DecodeError, UnicodeError:
                raise damaged("the journal of the newest events can't be decoded") from None
            for id_ in record.folded:
                found.pop(id_, None)
            found |= {stretch.id: stretch for stretch in record.begun}
            for id_, version, position, last_id, occurred_at, events in record.added:
                if old := found.get(id_):  # if not, a later record folds or rewrites the stretch
                    last = old.last
                    batch = replace(last, first_id=last.last_id + 1, last_id=last_id, data=events)
                    batch = replace(batch, occurred_at=occurred_at, recorded_at=record.recorded_at)
                    found[id_] = old.followed_by(batch, version, position)
            self._has_records = True
        self._committed = {stretch.last.key: stretch for stretch in found.values()}
        self._last_id = max(found, default=0)

    def add(
        self, sessions: Sequence[Session], batches: Mapping[str, Sequence[Batch]]
    ) -> list[Session]:
        """Adds each session's new batch to the journal, if it has only one and that is small.

        Returns the other sessions, whose batches the caller must store. Their stretches are folded
        first.
        """
        stretches, record = self._change(), self._record
        longest = min(_ALL_STRETCHES // (len(stretches) or 1), _LONGEST_STRETCH)
        beginning, rest = [], []
        for session in sessions:
            batch, *others = batches[session.key]
            if others or len(batch.data) > _SMALL or batch.name == REWIND or not batch.occurred_at:
                rest.append(session)
                continue
            old = stretches.get(session.key)
            has_room = old and old.count < longest and old.size < _LARGEST_STRETCH
            if not (old and has_room and _is_alike(old.last, batch)):
                beginning.append(session)
                continue
            version, position = session.version, session.position
            record.recorded_at = batch.recorded_at
            record.added.append(
                (old.id, version, position, batch.last_id, batch.occurred_at, batch.data)
            )
            stretches[session.key] = old.followed_by(batch, version, position)
        self.fold([session.key for session in (*beginning, *rest)])
        for session in beginning:
            self._last_id += 1
            [batch], counters = batches[session.key], (session.version, session.position)
            self._begin(Stretch(self._last_id, 0, *counters, len(batch.data), 1, [batch]))
        return rest

    def fold(self, keys: Collection[str]) -> None:
        stretches = self.stretches
        if keys := [key for key in keys if key in stretches]:
            folded = list(map(self._change().pop, keys))
            self._record.folded += [stretch.id for stretch in folded]
            counters = [(key, *_counters(one)) for key, one in zip(keys, folded, strict=True)]
            self._db.write_each(Log.ADVANCE, counters)
            self._db.write_each(Log.APPEND, [pack(stretch.batches) for stretch in folded])

    def scrub(self) -> None:
        """Deletes all earlier records, since they may hold the events of deleted sessions."""
        if self._has_records:
            self._trim(self._number + 1)

    def write(self) -> None:
        if self._changed is None:
            return
        if not self._changed:
            self.scrub()
        elif self._record != _Record():
            if self._number % _TRIM_EVERY == 0:
                self._trim(self._number - _KEPT)
            self._db.write(_ADD, self._number + 1, msgpack.encode(self._record))

    def commit(self) -> None:
        if self._changed is not None:
            self._committed, self._has_records = self._changed, bool(self._changed)
            self._number += 1
        self.roll_back()

    def roll_back(self) -> None:
        if self._changed is not None:
            self._changed, self._record = None, _Record()

    def up_to_date(self, read: Callable[[], list[Session]]) -> list[Session]:
        """Returns the sessions that `read` finds, with their counters updated from the journal."""
        stretches, sessions = self.stretches, read()
        for session in sessions if stretches else ():
            if (stretch := stretches.get(session.key)) and stretch.version > session.version:
                session.version, session.next_id, session.position = _counters(stretch)
        return sessions

    def _change(self) -> dict[str, Stretch]:
        assert self._db.in_transaction
        if self._changed is None:
            self._changed = self._committed.copy()
        return self._changed

    def _begin(self, stretch: Stretch) -> None:
        stretch = replace(stretch, began_in=self._number + 1, shared=stretch.batches)
        self._change()[stretch.last.key] = stretch
        self._record.begun.append(stretch)

    def _trim(self, oldest: int) -> None:
        old = {s.id: s for s in self._change().values() if s.began_in < oldest}
        self._record.added = [added for added in self._record.added if added[0] not in old]
        for stretch in old.values():
            self._begin(stretch)
        self._db.write(_TRIM, oldest)


def _is_alike(one: Batch, other: Batch) -> bool:
    return one.run == other.run and one.name == other.name and one.step == other.step


def _counters(stretch: Stretch) -> tuple[int, int, int]:
    return stretch.version, stretch.last.last_id + 1, stretch.position
