"""Keeps the messages that are not yet due: a handler's delayed sends, and callers' delayed runs.

A timer belongs to a session, and is set, replaced and fired under that session's lock. A delayed
send's timer belongs to the sender's session, so that a later send with the same key can replace it.
A delayed run's timer belongs to the run's own session.
"""

from collections.abc import Sequence

from supervisord_lite.runtime import wire

from ...core.errors import MailboxFull
from ...core.keys import key_of
from ...core.records import Run, Session, Timer
from .unit_of_work import UnitOfWork


def refusal(unit: UnitOfWork, session: Session, count: int, size: int) -> MailboxFull | None:
    """Returns an error if that many more timers and bytes would put the session over a limit."""
    limits = unit.policy.limits
    if count > 0 and session.timers + count > limits.timers:
        limit = f"{limits.timers:,} delayed messages (limits.timers)"
    elif size > 0 and session.timer_bytes + size > limits.delivery_bytes:
        limit = f"{limits.delivery_bytes:,} bytes of delayed messages (limits.delivery_bytes)"
    else:
        return None
    return MailboxFull("too_many_timers", f"{session.key!r} is at its limit of {limit}")


class Change:
    """The net change that a handler's delayed sends and unsends make to its session's timers."""

    def __init__(self, unit: UnitOfWork, session: Session, sends: Sequence[wire.Send]) -> None:
        latest = {key or place: place for place, (*_, key, _) in enumerate(sends)}
        standing = map(sends.__getitem__, sorted(latest.values()))
        self._unit, self._session = unit, session
        self._new = [
            (Timer(session.key, key, key_of(worker, to), None, due_at, len(body), trace), body)
            for worker, to, body, delay, key, trace in standing
            for due_at in [unit.now + (delay or 0)]
            if worker
        ]
        self._old = unit.store.timers.named(session.key, [k for k in latest if isinstance(k, str)])

    def refusal(self) -> MailboxFull | None:
        size = sum(timer.size for timer, _ in self._new) - sum(timer.size for timer in self._old)
        return refusal(self._unit, self._session, len(self._new) - len(self._old), size)

    def apply(self) -> None:
        remove(self._unit, self._session, self._old)
        _add(self._unit, self._session, self._new)


def set_for(unit: UnitOfWork, session: Session, run: Run) -> None:
    assert run.due_at is not None
    timer = Timer(session.key, _name_for(run), session.key, run.id, run.due_at, run.size)
    _add(unit, session, [(timer, b"")])


def clear_for(unit: UnitOfWork, session: Session, run: Run) -> None:
    remove(unit, session, unit.store.timers.named(session.key, [_name_for(run)]))


def remove(unit: UnitOfWork, session: Session, timers: Sequence[Timer]) -> None:
    if timers:
        unit.store.timers.remove(timers)
        _count(unit, session, timers, -1)


def _add(unit: UnitOfWork, session: Session, new: Sequence[tuple[Timer, bytes]]) -> None:
    if new:
        unit.store.timers.add(new)
        unit.set_timer(min(timer.due_at for timer, _ in new))
        _count(unit, session, [timer for timer, _ in new], +1)


def _count(unit: UnitOfWork, session: Session, timers: Sequence[Timer], sign: int) -> None:
    session.timers += sign * len(timers)
    session.timer_bytes += sign * sum(timer.size for timer in timers)
    unit.touch(session)


def _name_for(run: Run) -> str:
    """Names a delayed run's timer. The tab avoids handlers' keys, which are printable."""
    return f"\t{run.id}"
