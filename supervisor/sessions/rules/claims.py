"""Claims sessions for this node: the highest priority first, and then the longest wait."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence

from msgspec import Struct

from ...core.clocks import StoreTime
from ...core.lifecycles import RUN, step
from ...core.records import Run, Session, Work
from .commands import CALLER_GONE
from .runs import end_run, forced_ending
from .unit_of_work import UnitOfWork

#: Returns how many more sessions a worker can claim on this node, or None if it takes no work here.
type Wants = Callable[[str], int | None]


class Grant(Struct, frozen=True):
    """A claim on a session, with everything needed to attempt its first open run."""

    session: Session
    state: bytes
    work: Work
    suspected_for: float = 0  # seconds for which a suspect has been due to run


class Selection(Struct):
    """Limits what a transaction may claim, and records what it chose even if it then fails."""

    passed_over: Collection[str] = ()  # sessions that must not be claimed
    most: int | None = None  # the most sessions to claim, for all workers together
    chosen: Sequence[Session] = ()


def claim(
    unit: UnitOfWork,
    node: str,
    wants: Wants,
    search: Collection[str],
    retrying: Collection[str],
    selection: Selection,
) -> tuple[list[Grant], set[str]]:
    """Claims sessions. Returns the grants, and the workers that may have more to claim.

    The workers in `search` may have claimable sessions besides the ones that the transaction has
    changed. A session that is `retrying` is claimed even with no room, so that its run can start
    as soon as a new process is ready.
    """
    lines: dict[str, dict[str, Session]] = defaultdict(dict)
    unclaimed, passed_over = set(), selection.passed_over
    room = {worker: wants(worker) for worker in search}
    for worker in search:
        wanted = room[worker] or 0
        spare = len(passed_over) + len(unit.demoted)
        found = unit.claimable(worker, wanted + spare) if wanted else []
        lines[worker] = {session.key: session for session in found if session.claimable}
        if len(found) >= wanted:
            unclaimed.add(worker)
    for session in unit.changed.values():
        if session.claimable:
            lines[session.worker][session.key] = session
    chosen: list[Session] = []
    for worker, sessions in lines.items():
        places = room[worker] if worker in room else wants(worker)
        line = [session for key, session in sessions.items() if key not in passed_over]
        for place, session in enumerate(sorted(line, key=_place_in_line)):
            if places is not None and (place < places or session.key in retrying):
                chosen.append(session)
            else:
                unclaimed.add(worker)
    if selection.most is not None:
        unclaimed.update(session.worker for session in chosen[selection.most :])
        del chosen[selection.most :]
    selection.chosen = chosen
    if not chosen:
        return [], unclaimed
    grants, states, works = [], unit.states_of(chosen), unit.next_work(chosen)
    gone = _dead_nodes(unit, {work.run.caller for work in works} - {None, node})
    # Grant in order of place in line, since the first grant takes a free process before the second
    # is looked at.
    for work in sorted(works, key=lambda work: _place_in_line(unit.sessions[work.run.key])):
        session = unit.sessions[work.run.key]
        session.open_seq = work.run.seq
        unwanted = CALLER_GONE if work.run.caller in gone else None
        if ending := forced_ending(unit, session, work.run) or unwanted:
            end_run(unit, session, work.run, ending)
            unclaimed.add(session.worker)
        else:
            _grant(unit, node, session, work.run)
            since = work.crashes.suspected_at  # in the future, if the clock has been set back
            suspected_for = abs(float(unit.now) - since) if since else 0
            grants.append(Grant(session, states[session.key], work, suspected_for))
    return grants, unclaimed


def _dead_nodes(unit: UnitOfWork, nodes: set[str | None]) -> set[str | None]:
    known = unit.store.nodes.all() if nodes else []
    return nodes - {node.id for node in known if unit.now < node.expires_at}


def _grant(unit: UnitOfWork, node: str, session: Session, run: Run) -> None:
    session.owner, session.claim = node, session.claim + 1
    session.revoked, session.position = False, 0
    # It is still "running" if it was unreadable when its last claim ended.
    if run.status != "running":
        run.status = step(RUN, run.status, "running")
    # The attempt is counted now, as the node may die before it can report that the attempt began.
    # If the run never reaches a process, the report that ends the claim undoes the count.
    run.attempts += not run.waking
    if run.claimed is None:
        run.claimed = unit.now
    timeout = unit.policy.worker(session.worker).run_timeout
    if timeout is not None and run.times_out_at is None:
        run.times_out_at = unit.now + timeout
        unit.set_timer(run.times_out_at)
    unit.touch(session, run)


def _place_in_line(session: Session) -> tuple[int, StoreTime]:
    return -session.priority, session.runnable_at or StoreTime(0)
