"""Finds the command or the claim that the store refuses, so that the rest can go on.

A store that works may still refuse one thing every time: a row on a damaged page, or a value past a
limit of the server's. That fails the whole group commit, and so would trying it again. So after a
refusal the committer is *careful* for a while. It commits commands and claims separately, and half
as many after each refusal, until the culprit is refused alone. Then:

- A caller's command is answered with the error.
- A run's report fails that run. Its later reports are dropped, or its log would have a gap.
- A session that can't be claimed, or whose run can't even be failed, is *stuck*. It is left as it
  is and tried again every few seconds. Those who wait on it or send to it get the error.
"""

import asyncio
import time
from collections.abc import Sequence
from typing import Any, Protocol

from msgspec.structs import replace

from ...core.errors import Error
from ...core.keys import worker_of
from ...core.records import Session
from ...store.failures import for_callers, log_once
from ...store.port import StoreDamaged, StoreRefused
from ..rules import commands as do
from ..rules.claims import Selection
from .queue import CommitQueue, Entry

TRY_AGAIN = 3.0  # seconds
_CAREFUL_FOR = 1.0  # seconds for which the committer stays careful after a refusal
_MOST_STUCK = 100  # sessions; with more, it is the store as a whole that is failing
_NO_LIMIT = 2**20


class FailureListener(Protocol):
    def interrupt(self, claim: do.Claim) -> None:
        """Stops the claim's attempt, if there is one, and then releases the claim."""

    def tell_waiters(self, key: str | None, error: Error) -> None:
        """Raises the error in the readers and callers waiting on that session (None: on any)."""


class BatchLimit:
    """How many commands or claims to commit at once. A refusal halves it; a success doubles it."""

    def __init__(self) -> None:
        self.size = _NO_LIMIT

    def refused(self, count: int) -> None:
        self.size = max(count // 2, 1)

    def worked(self) -> None:
        self.size = min(self.size * 2, _NO_LIMIT)


class Quarantine:
    def __init__(
        self, queue: CommitQueue, listener: FailureListener, stuck: dict[str, Error]
    ) -> None:
        self.commands, self.claims = BatchLimit(), BatchLimit()
        self._stuck = stuck
        self._queue = queue
        self._listener = listener
        self._failing: dict[do.Claim, do.Ending] = {}
        self._careful_until = 0.0

    @property
    def is_careful(self) -> bool:
        return time.monotonic() < self._careful_until

    def selection(self, *, careful: bool) -> Selection:
        return Selection(self._stuck, self.claims.size if careful else None)

    def screen(self, entries: list[Entry]) -> None:
        """Drops the reports of runs that must fail, and makes the last report fail the run."""
        if self._failing:
            entries[:] = map(self._screened, entries)

    def narrow_down(
        self,
        entries: list[Entry],
        chosen: Sequence[Session],
        error: StoreRefused,
        *,
        was_careful: bool,
    ) -> StoreRefused | None:
        """Handles a refused commit, and leaves in `entries` those that are to be tried again.

        Returns the error if no single command or claim is to blame. The whole store then counts as
        failing.
        """
        self._careful_until = time.monotonic() + _CAREFUL_FOR
        if entries:
            self.commands.refused(len(entries))
        if chosen:
            self.claims.refused(len(chosen))
        if not was_careful or len(entries) + len(chosen) > 1:
            return None
        if entries:
            if not self._blame_command(entries[0], error):
                entries.clear()
        elif chosen and len(self._stuck) < _MOST_STUCK:
            self._blame_claim(chosen[0].key, error)
        else:
            return error
        return None

    def _blame_command(self, entry: Entry, error: StoreRefused) -> bool:
        """Handles a command that was refused on its own.

        Returns True if it is to be tried again.
        """
        command, told = entry.command, for_callers(error)
        _log(error)
        if entry.may_fail:
            if isinstance(command, do.Release | do.Wake | do.Expire):  # its run can't go on
                self._listener.tell_waiters(command.keys()[0], told)
            if entry.reply:
                entry.reply(for_callers(error, "nothing was changed"))
        elif isinstance(command, do.OwnerCommand) and command.claim not in self._failing:
            self._failing[command.claim] = do.Ending("failed", told.reason, told.message)
            self._listener.interrupt(command.claim)
            return True
        else:
            for key in command.keys()[:1]:
                self._set_stuck(key, told)
            asyncio.get_running_loop().call_later(TRY_AGAIN, self._queue.put, entry)
        return False

    def _blame_claim(self, key: str, error: StoreRefused) -> None:
        def try_again() -> None:
            self._stuck.pop(key, None)
            self._queue.look_for_work([worker_of(key)])

        _log(error)
        self._set_stuck(key, for_callers(error))
        asyncio.get_running_loop().call_later(TRY_AGAIN, try_again)

    def _set_stuck(self, key: str, error: Error) -> None:
        self._stuck[key] = error
        self._listener.tell_waiters(key, error)

    def _screened(self, entry: Entry) -> Entry:
        report = entry.command
        if not isinstance(report, do.OwnerCommand) or not (
            ending := self._failing.get(report.claim)
        ):
            return entry
        if isinstance(report, do.Release) and report.ending is ending:
            return entry  # an earlier call already replaced this entry
        if not report.gives_up_claim():
            return replace(entry, command=do.Command())

        def released(outcome: Any) -> None:
            if not isinstance(outcome, Error):
                self._failing.pop(report.claim, None)
                self._stuck.pop(report.claim.key, None)
            if entry.reply:
                entry.reply(outcome)

        release = do.Release(report.claim, report.run, ending=ending)
        return replace(entry, command=release, reply=released)


def _log(error: StoreRefused) -> None:
    if not isinstance(error, StoreDamaged):  # damage was logged when it was found
        log_once(f"the store refused a write; other writes are not affected: {error}")
