"""Read-only views of sessions, runs and artifacts, ready to be sent as JSON."""

import base64
import math
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import suppress
from typing import Any

from msgspec import Raw

from supervisord_lite.runtime.values import EMPTY_STATE, decode_json, unpack_state

from ..core.clocks import rfc3339
from ..core.errors import Expired, NotFound
from ..core.records import Batch, Run, Session, Step
from ..core.run_logs import RunLog
from ..core.urls import session_path
from .engine import Engine
from .lease import SKEW_WARNING
from .outcomes import no_such_run
from .streams.reader import unknown_run, unknown_session

type View = dict[str, Any]

_PAGE_BYTES = 2**23  # bytes of messages and results in one page of runs
_STEPS_A_PAGE = 1000
_RESULTS_AT_ONCE = 4
_RUNS_AT_ONCE = 50
_LATEST_RUNS = 10
_PARTS_AT_ONCE = 4
_BUSY_SHOWN = 1000


class Queries:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._store = engine.store
        self._read = engine.read

    async def session(self, key: str) -> Session:
        for session in await self._read(self._store.sessions.get, [key]):
            if session.exists:
                return session
        raise unknown_session(key)

    async def run(self, key: str, run_id: str) -> Run:
        session = await self.session(key)
        for run in await self.find(run_id):
            if session.has(run):
                return run
        raise unknown_run(run_id)

    async def find(self, run_id: str) -> list[Run]:
        """Returns a list of the run with that id, if any. Its session may have been deleted."""
        return await self._read(self._store.runs.get, [run_id])

    async def key_of_run(self, run_id: str) -> str:
        """Returns the key of the run's session, even if that session has been deleted."""
        for run in await self.find(run_id):
            return run.key
        raise no_such_run(run_id)

    async def run_with_key(self, key: str, idempotency: str) -> Run | None:
        runs = await self._read(self._store.runs.with_idempotency, [(key, idempotency)])
        for session in await self._read(self._store.sessions.get, [key]) if runs else []:
            if session.has_events_of(run := runs[key, idempotency]):
                return run
        return None

    async def describe(self, key: str) -> View:
        session = await self.session(key)
        current = await self._read(self._store.runs.open, [session], 1)
        return {
            "worker": session.worker,
            "session": session.name,
            **self.summary(session),
            "run": current[0].id if current else None,
            "used_at": rfc3339(session.used_at),
            "first_id": session.first_id,
            "next_id": session.next_id,
        }

    def summary(self, session: Session) -> View:
        scheduler = self._engine.schedulers.get(session.worker)
        run = scheduler.runs.get(session.key) if scheduler else None
        attempt = run.attempt if run and run.has_started else None
        if attempt or (session.owner and not run):
            state = "running"
        else:
            state = _held_as(session) or ("starting" if session.pending else "idle")
        return {
            "state": state,
            "waiting_for": session.waiting_for,
            "restarts": session.restarts,
            "handled": session.handled,
            "mailbox_len": session.waiting,
            "mailbox_cap": scheduler and scheduler.config.mailbox,
            "backlog_len": self._engine.feeds.backlog(session),
            "backlog_cap": scheduler and scheduler.config.window,
            "pid": attempt and attempt.channel.pid,
        }

    async def active(self, worker: str) -> list[Session]:
        """The worker's busy and recently used sessions."""
        scheduler, sessions = self._engine.schedulers.get(worker), self._store.sessions
        keys = {*scheduler.recent, *scheduler.runs} if scheduler else set()
        found = await self._read(lambda: sessions.get(keys) + sessions.busy(worker, _BUSY_SHOWN))
        return [s for _, s in sorted({s.key: s for s in found}.items()) if s.exists]

    async def state(self, key: str) -> Any:
        await self.session(key)
        states = self._store.sessions.states
        return await self._read(
            lambda: _jsonable(unpack_state(states([key]).get(key, EMPTY_STATE)))
        )

    async def inspect_session(self, key: str) -> View:
        """Describes the session, and adds its handler's state and its latest runs."""
        latest, _ = await self.runs_before(key, None, _LATEST_RUNS)
        return await self.describe(key) | {"data": await self.state(key), "runs": latest}

    async def runs_before(
        self, key: str, number: int | None, limit: int
    ) -> tuple[list[View], int | None]:
        """Returns outlines of a session's runs, newest first, and `number` for the next page."""
        session = await self.session(key)
        end = session.next_seq if number is None else min(number, session.next_seq)
        runs = await self._read(self._store.lists.runs_of, session, end, limit + 1)
        views = [self.outline(session, run, run.error) for run in runs[:limit]]
        return views, runs[limit - 1].seq if len(runs) > limit else None

    async def describe_run(self, key: str, run_id: str, steps_from: int = 0) -> View:
        session = await self.session(key)
        runs = [run for run in await self.find(run_id) if session.has(run)]
        for view in await self._read(self._views, session, runs):
            return view | await self._steps(runs[0], steps_from)
        raise unknown_run(run_id)

    async def steps(self, key: str, run_id: str, start: int) -> View:
        return await self._steps(await self.run(key, run_id), start)

    async def parked(self, worker: str, most: int | None = None) -> int:
        return await self._read(self._store.sessions.count_parked, worker, most)

    async def inspect_run(self, run_id: str, steps_from: int = 0) -> View:
        """Describes any run, and adds its last crash and its logs, which only operators may see."""
        for run in await self.find(run_id):
            with suppress(NotFound):
                view = await self.describe_run(run.key, run_id, steps_from)
                crashes = await self._read(self._store.runs.crashes, run_id)
                last = {"summary": crashes.summary, "traceback": crashes.traceback}
                last_crash = last if crashes.summary else None
                logged = (await self._read(self._store.runs.logs, [run_id])).get(run_id)
                logs = _log_view(logged) if logged else []
                return view | {"crashes": crashes.total, "last_crash": last_crash, "logs": logs}
        raise no_such_run(run_id)

    async def runs(self, key: str, start: int, limit: int) -> tuple[list[View], int | None]:
        """Returns a page of the session's runs, oldest first, and where the next page starts."""
        session = await self.session(key)
        runs = await self._read(
            self._store.runs.page, [key], max(start, session.first_seq), limit + 1
        )
        views = await self._read(self._views, session, runs[:limit])
        # If there are no views, the whole page has expired since it was listed.
        rest = [run for run in runs if run.seq > views[-1]["number"]] if views else runs[limit:]
        return views, rest[0].seq if rest else None

    async def live_run(self, key: str) -> Run | None:
        """The first open run that is not being cancelled, or else the last to log anything."""

        def find_live(session: Session) -> Run | None:
            store = self._store
            if runs := store.runs.open([session], 2):
                return runs[-1] if runs[0].id == session.cancelling else runs[0]
            # The row may hold several batches.
            last = store.log.read({key: session.next_id - 1}, 1)[:1]
            runs = store.runs.get([batch.run for batch in last])
            return next(filter(session.has_events_of, runs), None)

        for session in await self._read(self._store.sessions.get, [key]):
            return await self._read(find_live, session)
        return None

    async def newest_runs(self, key: str) -> AsyncIterator[Run]:
        """Yields the session's runs whose events have not expired, newest first."""
        for session in await self._read(self._store.sessions.get, [key]):
            for end in range(session.next_seq, session.first_seq, -_RUNS_AT_ONCE):
                start = max(end - _RUNS_AT_ONCE, session.first_seq)
                for run in reversed(
                    await self._read(self._store.runs.page, [key], start, end - start)
                ):
                    if not session.has_events_of(run):
                        return
                    if run.seq < end:
                        yield run

    async def message_of(self, run: Run) -> bytes:
        for message in (await self._read(self._store.runs.messages, [run.id])).values():
            return message
        raise unknown_run(run.id)

    async def logged(self, run: Run, end: int | None = None) -> AsyncIterator[Batch]:
        """The run's events so far, or those before the id `end`."""
        last = (await self.session(run.key)).next_id - 1
        run = await self.run(run.key, run.id)
        last = last if run.last_id is None else run.last_id
        if run.first_id is not None:
            end = last + 1 if end is None else min(end, last + 1)
            async for batch in self._read.between(run.key, run.first_id, end):
                if batch.run == run.id and batch.first_id < end:
                    yield batch.before(end)

    async def signals(self, run: Run, names: Collection[str]) -> dict[str, bytes | None]:
        """Returns the values of the named signals that have arrived.

        The value is None if the run's wait for that signal ended without it.
        """

        def read_values() -> dict[str, bytes | None]:
            # Read the signals before the waits, since a wait removes the signal that it takes.
            stored = self._store.signals.get(run.id, names)
            waits = [one for one in self._store.steps.get(run.id, names) if one.kind == "signal"]
            over = (wait for wait in waits if wait.status != "waiting")
            return {signal.name: signal.value for signal in stored} | {
                wait.name: wait.result if wait.status == "done" else None for wait in over
            }

        return await self._read(read_values) if names else {}

    async def artifact(
        self, key: str, run: str, name: str
    ) -> tuple[View, Callable[[int, int], AsyncIterator[bytes]]]:
        """Returns the artifact's metadata, and a function that streams a range of its bytes."""
        await self.run(key, run)
        read = self._store.artifacts.read
        found = await self._read(read, run, name, 0, 1) if name.isprintable() else []
        if not found:
            raise NotFound("unknown_artifact", f"run {run} has no artifact {name!r}")

        async def parts(first: int, most: int) -> list[bytes]:
            if some := await self._read(read, run, name, first, most):
                return some
            raise Expired("expired", "the artifact expired during its download")

        async def content(start: int, stop: int) -> AsyncIterator[bytes]:
            # All parts but the last are the same size, so division finds the part for an offset.
            skipped, offset = divmod(start, len((await parts(1, 1))[0])) if start else (0, 0)
            number, left = 1 + skipped, stop - start
            while left:
                for part in await parts(number, _PARTS_AT_ONCE):
                    if data := part[offset : offset + left]:
                        yield data
                    number, offset, left = number + 1, 0, left - len(data)

        return decode_json(found[0]), content

    async def nodes(self) -> list[View]:
        now, nodes = await self._read(lambda: (self._store.now(), self._store.nodes.all()))
        return [
            {
                "name": node.name,
                "this": node.id == self._engine.lease.node,
                "alive": now < node.expires_at,
                "serving": node.serving.split(),
                "skew_s": round(node.skew, 3),
                "skewed": abs(node.skew) > SKEW_WARNING,
            }
            for node in nodes
        ]

    async def _steps(self, run: Run, start: int) -> View:
        """Returns a page of the run's steps, and the URL path of the next page."""
        page = self._store.steps.page
        steps, following = (
            await self._read(page, run.id, start, _STEPS_A_PAGE, _PAGE_BYTES)
            if run.has_steps
            else ([], None)
        )
        path = f"{session_path(run.key)}/runs/{run.id}/steps?from={following}"
        return {
            "steps": [_step_view(step) for step in steps if step.kind != "sends"],
            "next_steps": None if following is None else path,
        }

    def _views(self, session: Session, runs: list[Run]) -> list[View]:
        """Returns views of as many of the runs as fit in a page."""
        views: list[View] = []
        size = 0
        for start in range(0, len(runs), _RESULTS_AT_ONCE):
            some = runs[start : start + _RESULTS_AT_ONCE]
            messages = self._store.runs.messages([run.id for run in some])
            places = [(run.key, run.last_id) for run in some if run.last_id is not None]
            ends = {batch.run: batch.data for batch in self._store.log.at(places)}
            views += [
                self._view(session, run, messages[run.id], ends.get(run.id, run.error))
                for run in some
                if run.id in messages
            ]
            size += sum(map(len, (*messages.values(), *ends.values())))
            if size > _PAGE_BYTES:
                break
        return views

    def _view(self, session: Session, run: Run, message: bytes, end: bytes | None) -> View:
        return self.outline(session, run, end) | {
            "message": Raw(message),
            "result": Raw(end) if end and run.status == "done" else None,
            "events": self._engine.urls.events(run.key, run.id),
        }

    def outline(self, session: Session, run: Run, end: bytes | None) -> View:
        """A run without its message and its result. `end` is the data of its terminal event."""
        node = {"accepted": run.accepted, "started": run.started, "finished": run.finished}
        store = {"submitted": run.submitted, "claimed": run.claimed, "settled": run.settled}
        queued = run.claimed - run.submitted if run.claimed and run.submitted else None
        executed = run.finished - run.started if run.finished and run.started else None
        is_held = session.waiting_for and run.seq == session.open_seq and not run.ended
        due_at = run.due_at if run.status == "delayed" else None
        return {
            "worker": session.worker,
            "session": session.name,
            "run": run.id,
            "number": run.seq,
            "status": "parked" if is_held and _held_as(session) == "parked" else run.status,
            "waiting_for": session.waiting_for if is_held else None,
            "runnable_at": rfc3339(session.runnable_at if is_held else due_at),
            "error": Raw(end) if end and run.status != "done" else None,
            "priority": run.priority,
            "traceparent": run.traceparent,
            "attempts": run.attempts,
            "dead_letter": bool(run.dead),
            "retry_of": run.retry_of,
            "retried_as": run.retried_as,
            "first_id": run.first_id,
            "last_id": run.last_id,
            "times": {
                "node": {name: rfc3339(at) for name, at in node.items()},
                "store": {name: rfc3339(at) for name, at in store.items()},
                "queue_s": queued,
                "execution_s": executed,
            },
        }


def _held_as(session: Session) -> str | None:
    """Returns why the session can't be claimed for now: "parked", "backoff" or None."""
    return "parked" if session.is_parked else session.waiting_for


def _step_view(step: Step) -> View:
    is_done, outcome = step.status == "done", step.result and Raw(step.result)
    times = {"started": step.started, "finished": step.finished, "due": step.due_at}
    return {
        "name": step.name,
        "number": step.number,
        "kind": step.kind.removesuffix("_all"),
        "parent": step.parent,
        "status": step.status,
        "result": outcome if is_done else None,
        "error": None if is_done else outcome,
        "times": {name: rfc3339(at) for name, at in times.items()},
    }


def _log_view(log: RunLog) -> list[View]:
    lines = [
        {"at": rfc3339(line.at), "level": line.level, "text": line.text.decode(errors="replace")}
        for line in log.lines
    ]
    gap = {"level": "warning", "text": f"{log.dropped:,} earlier entries were left out"}
    return [lines[0] | gap, *lines] if log.dropped else lines


def _jsonable(value: Any) -> Any:
    """Converts a state to values that JSON can hold.

    Bytes become base64, and keys and non-finite floats become strings.
    """
    if isinstance(value, dict):
        return {str(_jsonable(key)): _jsonable(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_jsonable, value))
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
