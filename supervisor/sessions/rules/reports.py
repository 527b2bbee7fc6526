"""Applies what the owner of a claim reports: events, checkpoints, steps, and the attempt's end.

`apply` uses the claim's number as a fencing token. A report counts only while its claim is the
session's current one, and it is checked under the session's lock in the transaction that would
write it. So a former owner can never add to a stream, however late its reports come.
"""

from msgspec import json

from ...core.clocks import NodeTime
from ...core.lifecycles import RUN, step
from ...core.records import RETRY, Checkpoint, Run, Session
from . import commands as do
from . import timers, waits
from .deliveries import Deliveries
from .messages import Sends
from .retries import after_crash
from .rewinds import rewind
from .runs import end_run, forced_ending, park, release, revoke
from .unit_of_work import UnitOfWork


class Reports:
    def __init__(self, unit: UnitOfWork, deliveries: Deliveries) -> None:
        self.retrying: set[str] = set()  # sessions whose run is to be tried again at once
        self._unit = unit
        self._deliveries = deliveries

    def apply(self, session: Session, command: do.OwnerCommand) -> do.Ending | do.Records | None:
        if session.owner is None or session.claim != command.claim.number:
            return None
        match command:
            case do.Progress() if not session.revoked:
                self._progress(session, command)
            case do.SaveSteps() if not session.revoked:
                return self._save_steps(session, command)
            case do.Recall() if not session.revoked:
                return do.Records(self._unit.store.steps.get(command.run, [command.name]))
            case do.Await() if not session.revoked:
                return self._await(session, command)
            case do.Rewind() if not session.revoked and (run := self._unit.open_run(command.run)):
                rewind(self._unit, session, run, command.void, command.at)
            case do.Park():
                self._park(session, command)
            case do.Settle():
                self._settle(session, command)
            case do.Attach() if not session.revoked and self._unit.open_run(command.run):
                self._unit.parts.append(command.part)
            case do.Retry():
                return self._retry(session, command)
            case do.Release():
                self._release(session, command)
        return None

    def _progress(self, session: Session, command: do.Progress) -> None:
        unit = self._unit
        if command.position != session.position:
            # Events were repeated or lost. Revoke the claim, so that a new attempt starts from what
            # the log really has.
            return revoke(unit, session)
        if command.runs():
            if not (run := self._open_run_or_revoke(session, command.run, command.started)):
                return None
            if refusal := self._refusal_of(session, command.sends):
                return self._fail(session, run, refusal, command.at)
            if command.count and run.first_id is None:
                run.first_id = session.next_id
                unit.touch(session, run)
        if command.count:
            session.position += command.count
            unit.append_events(
                session,
                command.run,
                command.name,
                command.count,
                command.data,
                command.at,
                command.step,
            )
        if saved := command.checkpoint:
            tail_from = saved.tail_from(session.next_id)
            ahead = json.encode(saved.steps_ahead) if saved.steps_ahead else None
            logged = command.log_bytes if tail_from else 0  # else the tail has all the events
            unit.checkpoints[command.run] = Checkpoint(
                command.run, saved.progress, tail_from, logged, saved.steps_from, ahead
            )
            self._save_state_and_sends(session, saved.state, command.sends, command.at)
        return None

    def _save_steps(self, session: Session, command: do.SaveSteps) -> do.Records | None:
        unit, refusal = self._unit, self._refusal_of(session, command.sends)
        run = self._run_with_steps(session, command.run) if command.runs() else None
        if session.revoked:
            return None
        if run and refusal:
            self._fail(session, run, refusal, command.at)
            return None
        for one in command.steps if command.streams else ():
            one.first_id = session.next_id
        unit.store.steps.save(command.steps)
        unit.has_written = True
        self._send(session, command.sends, command.at)
        return do.Records(command.steps)

    def _await(self, session: Session, command: do.Await) -> do.Records | None:
        unit = self._unit
        if not (run := self._run_with_steps(session, command.run)):
            return None
        try:
            if refusal := self._refusal_of(session, command.asks):
                raise waits.RunMustFail(refusal.reason, refusal.message)
            if command.new:
                waits.begin(unit, self._deliveries, run, command)
            found = waits.poll(unit, run, command)
        except waits.RunMustFail as failure:
            self._fail(session, run, failure.ending, command.at)
            return None
        left = [one.due_at - unit.now for one in found if one.status == "waiting" and one.due_at]
        # Waits that are overdue here are ones that the command did not name.
        due = [seconds for seconds in left if seconds > 0]
        return do.Records([one for one in found if one.status != "waiting"], min(due, default=None))

    def _park(self, session: Session, command: do.Park) -> None:
        unit, was_revoked = self._unit, session.revoked
        if not (run := self._give_back(session, command.run, started=True)):
            return
        if command.crashes:
            unit.crashes[run.id] = command.crashes
        ending = forced_ending(unit, session, run)
        if not (ending or was_revoked):
            try:
                if command.names:
                    waits.park(unit, session, run, command)
                else:
                    park(unit, session, RETRY, unit.now + command.seconds)
            except waits.RunMustFail as failure:
                ending = failure.ending
        if ending:
            end_run(unit, session, run, ending, command.at)

    def _settle(self, session: Session, command: do.Settle) -> None:
        unit = self._unit
        if not session.revoked and (
            run := self._open_run_or_revoke(session, command.run, command.started)
        ):
            ending = forced_ending(unit, session, run) or self._refusal_of(session, command.sends)
            ending = ending or command.ending
            if ending.status == "done":
                self._save_state_and_sends(session, command.state, command.sends, command.at)
            if command.started is None:
                _uncount_attempt(run)
            end_run(unit, session, run, ending, command.at)
        if command.release:
            release(unit, session)
            unit.go_to_back_of_line(session)
        else:
            revoke(unit, session)

    def _retry(self, session: Session, command: do.Retry) -> do.Ending | None:
        run = self._give_back(session, command.run, started=True)
        ending = after_crash(self._unit, session, run, command) if run else None
        if run and not ending and session.claimable:
            self.retrying.add(session.key)
        return ending

    def _release(self, session: Session, command: do.Release) -> None:
        run = self._give_back(session, command.run, started=command.started)
        if run and (ending := forced_ending(self._unit, session, run) or command.ending):
            end_run(self._unit, session, run, ending)

    def _give_back(self, session: Session, run_id: str, *, started: bool) -> Run | None:
        """Releases the claim. Returns the run that it was for, or None if the run has ended."""
        release(self._unit, session)
        if not (run := self._unit.open_run(run_id)) or run.status != "running":
            return None
        run.status = step(RUN, run.status, "waiting")
        if started:
            run.waking = False
        else:
            _uncount_attempt(run)
        self._unit.touch(session, run)
        return run

    def _open_run_or_revoke(
        self, session: Session, run_id: str, started: NodeTime | None
    ) -> Run | None:
        """Returns the run. If something else has ended it, revokes the claim and returns None."""
        if not (run := self._unit.open_run(run_id)):
            revoke(self._unit, session)
        elif started is not None and started != run.started:
            run.started = started
            self._unit.touch(session, run)
        return run

    def _run_with_steps(self, session: Session, run_id: str) -> Run | None:
        if (run := self._open_run_or_revoke(session, run_id, None)) and not run.has_steps:
            run.has_steps = True
            self._unit.touch(session, run)
        return run

    def _fail(self, session: Session, run: Run, ending: do.Ending, at: NodeTime) -> None:
        """Ends a run whose attempt is still alive."""
        end_run(self._unit, session, run, forced_ending(self._unit, session, run) or ending, at)
        revoke(self._unit, session)

    def _refusal_of(self, session: Session, sends: Sends | None) -> do.Ending | None:
        refusal = self._deliveries.refusal(sends) if sends else None
        if sends and sends.later and not refusal:
            refusal = timers.Change(self._unit, session, sends.later).refusal()
        return do.Ending("failed", refusal.reason, refusal.message) if refusal else None

    def _save_state_and_sends(
        self, session: Session, state: bytes | None, sends: Sends | None, at: NodeTime
    ) -> None:
        self._unit.set_state(session, state)
        self._unit.touch(session)
        self._send(session, sends, at)

    def _send(self, session: Session, sends: Sends | None, at: NodeTime) -> None:
        if sends:
            self._deliveries.add(sends.immediate, at)
        if sends and sends.later:
            timers.Change(self._unit, session, sends.later).apply()


def _uncount_attempt(run: Run) -> None:
    """Undoes the attempt that a claim counted, as the run never reached a process."""
    run.attempts -= not run.waking
    if not run.attempts:
        run.claimed = run.times_out_at = None
