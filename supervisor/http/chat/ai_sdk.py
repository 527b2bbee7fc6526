"""The routes of the Vercel AI SDK. A chat is a session, and an assistant's message is a run.

A client can send a tool approval only between two streams. So when a run parks to wait for one, its
stream ends. The client's next request contains the same message with the user's answers. Those
become signals, and the new stream continues the same run, from the event id that is stored as
`cursor` in the message's metadata.

A client can discard only a whole *step* (the AI SDK's term), which here is everything that one
stream has added to the message. After a rewind, the stream tells the client to discard the step,
and then sends the events that are still valid again.
"""

from collections.abc import Collection, Sequence
from contextlib import AsyncExitStack, suppress
from typing import NamedTuple

from msgspec import Struct, ValidationError, json
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from supervisord_lite.runtime.chat import Approval
from supervisord_lite.runtime.events import REWIND

from ...core.errors import Conflict, Error, NotFound
from ...core.records import Batch, Run
from ...core.rights import Right
from ...sessions.service import Reader, Sessions
from ..requests import read_fields
from ..responses import NO_STORE, answer
from .answers import AnswerStream, read_all, rewound, voided_by
from .gate import Endpoint, Gate
from .ui_chunks import Chunks, chunk
from .ui_messages import UiMessage, built_from, continued_by, messages_in


class _Chat(Struct):
    id: str


class _LogSummary(NamedTuple):
    """The rewinds and approvals in a run's log, which affect how earlier events are rendered."""

    voided: Sequence[range] = ()
    approvals: frozendict[str, int] = frozendict()  # each approval's event id
    approved: Collection[str] = ()


class AiSdk:
    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        self._sessions = gate.sessions
        self._queries = gate.sessions.queries

    def routes(self) -> list[Route]:
        table: list[tuple[str, str, Right, Endpoint]] = [
            ("POST", "", "send", self._send),
            ("GET", "/{chat}/stream", "read", self._resume),
            ("POST", "/{chat}/stop", "send", self._stop),
            ("GET", "/{chat}/messages", "read", self._messages),
        ]
        return [
            self._gate.route(method, f"/ai-sdk/{{worker}}{path}", right, endpoint, _refuse)
            for method, path, right, endpoint in table
        ]

    async def _send(self, request: Request, cleanup: AsyncExitStack) -> Response:
        with self._gate.bodies.of(request) as body:
            text = await body.message()
            chat = read_fields(text, _Chat).id
            key = await self._gate.admit(request, request.path_params["worker"], chat)
            reader = cleanup.enter_context(self._sessions.reader(key))
            continued = continued_by(text)
            if continued and (stream := await self._pass_on_approvals(reader, continued)):
                return stream
            # The page shows one answer at a time, and has abandoned the previous one.
            message = self._gate.message(request, key, text, if_busy="cancel")
            run = await self._sessions.stream(reader, message)
        stream = _Stream(self._sessions, reader, run, continued)
        logged = _LogSummary() if run.id == message.run else await _look_ahead(self._sessions, run)
        stream.begin(logged)
        return stream

    async def _pass_on_approvals(self, reader: Reader, message: UiMessage) -> _Stream | None:
        """Signals the user's approval answers to the message's run, and returns its stream.

        Returns None if the message answers none of that run's approvals, or if the client already
        has the whole run. The request then starts a new run.
        """
        answers = message.answers()
        runs = await self._queries.find(message.noted("run", str) or message.id) if answers else []
        if not runs or (run := runs[0]).key != reader.key:
            return None
        logged = await _look_ahead(self._sessions, run)
        if not (answers := [one for one in answers if one.id in logged.approvals]):
            return None
        answered = (logged.approvals[one.id] + 1 for one in answers)
        cursor = max(message.noted("cursor", int) or 0, *answered)
        signals = await self._queries.signals(run, [one.id for one in answers])
        if None in signals.values():
            raise Conflict(
                "no_open_run", "the approval is too late: the run no longer waits for it"
            )
        if run.last_id is not None and (cursor > run.last_id or not signals):
            return None  # the client has the whole run, so the next run reads the answers
        for one in answers:
            if one.reason:
                await self._signal(run, Approval(one.id).reason_signal, one.reason)
            await self._signal(run, one.id, one.approved)
        continued = continued_by(await self._queries.message_of(run))
        stream = _Stream(self._sessions, reader, run, continued)
        await stream.resume_at(logged, cursor)
        return stream

    async def _signal(self, run: Run, name: str, value: object) -> None:
        try:
            await self._sessions.signal(run.key, name, self._sessions.encode(value), run.id)
        except Conflict as error:
            if error.reason != "no_open_run":  # if the run has ended, the stream says how
                raise

    async def _resume(self, request: Request, cleanup: AsyncExitStack) -> Response:
        """Replays the chat's run, even if it has ended, as the client may have only its start."""
        if (run := await self._queries.live_run(await self._admit(request))) is None:
            return Response(status_code=204, headers=NO_STORE)
        reader = cleanup.enter_context(self._sessions.reader(run.key))
        continued = continued_by(await self._queries.message_of(run))
        stream = _Stream(self._sessions, reader, run, continued)
        stream.begin(await _look_ahead(self._sessions, run), is_replay=True)
        await reader.seek(None, run.id)
        return stream

    async def _stop(self, request: Request, _: AsyncExitStack) -> Response:
        if run := await self._queries.live_run(await self._admit(request)):
            await self._sessions.cancel(run.key, run.id)
        return Response(status_code=204)

    async def _messages(self, request: Request, _: AsyncExitStack) -> Response:
        """Returns the chat's messages, rebuilt from its runs.

        It starts from the newest request that contains the whole chat, and adds each later turn.
        """
        turns: list[list[UiMessage]] = []
        async for run in self._queries.newest_runs(await self._admit(request)):
            with suppress(NotFound):  # the run has just expired
                text = await self._queries.message_of(run)
                given, is_whole = messages_in(text)
                if given:
                    turns.append(await self._with_answer(run, given, continued_by(text)))
                if is_whole:
                    break
        messages: dict[str, UiMessage] = {}
        for turn in reversed(turns):
            # The message was edited or regenerated, so drop it and everything after it.
            while turn[0].id in messages:
                messages.popitem()
            messages |= {message.id: message for message in turn}
        for message in messages.values():
            message.settle_approvals()
        return answer(list(messages.values()))

    async def _with_answer(
        self, run: Run, given: list[UiMessage], continued: UiMessage | None
    ) -> list[UiMessage]:
        batches = await read_all(self._queries.logged(run), self._sessions.limits.event)
        logged = await _summarize(self._sessions, run, batches)
        chunks = Chunks(logged.voided, logged.approved)
        chunks.earlier(continued.parts if continued else ())
        stream = _opening(run, continued) + b"".join(map(chunks.render, batches)) + chunks.close()
        reply = built_from(stream, continued or UiMessage(run.id, "assistant", []))
        if continued:
            return [reply if message.id == reply.id else message for message in given]
        return [*given, reply] if reply.parts else given

    async def _admit(self, request: Request) -> str:
        place = request.path_params
        return await self._gate.admit(request, place["worker"], place["chat"])


class _Stream(AnswerStream[Chunks]):
    def __init__(
        self, sessions: Sessions, reader: Reader, run: Run, continued: UiMessage | None
    ) -> None:
        """If the run continues an existing message, `continued` is that message before the run."""
        headers = {"X-Vercel-AI-UI-Message-Stream": "v1", "X-Run-Id": run.id}
        super().__init__(reader, Chunks(), headers, _opening(run, continued))
        self._sessions = sessions
        self._run = run
        self._continued = continued
        self._cursor = 0  # an earlier stream gave the client the events before this id

    def begin(self, logged: _LogSummary, *, is_replay: bool = False) -> None:
        """Prepares to render from the run's first event.

        Before a replay the client empties the message, so its earlier parts are sent again too.
        """
        self.answer = Chunks(logged.voided, logged.approved)
        earlier = self.answer.earlier(self._continued.parts if self._continued else ())
        self._opening = _opening(self._run, self._continued, earlier if is_replay else b"")

    async def resume_at(self, logged: _LogSummary, cursor: int) -> None:
        self._cursor = cursor
        refusal = await self._start_again(logged)
        self._opening = chunk(type="start") + chunk(type="start-step") + refusal

    async def _start_again(self, logged: _LogSummary) -> bytes:
        """Restarts the stream at the cursor.

        Returns an error chunk if a rewind has voided events before the cursor, which the client
        can't discard. Otherwise it returns no bytes.
        """
        self.begin(logged)
        if any(ids.start < self._cursor < ids.stop for ids in logged.voided):
            self.answer.is_over = True
            return self.answer.fail(rewound())
        async for batch in self._sessions.queries.logged(self._run, self._cursor):
            self.answer.render(batch)
        self.answer.close()
        await self._reader.seek(self._cursor or None, self._run.id)
        return b""

    async def _next(self) -> bytes:
        reader, chunks = self._reader, self.answer
        if batches := await reader.next(or_parked=bool(chunks.approvals)):
            written = self._render(batches)
            if chunks.was_rewound:
                written += await self._start_again(await _look_ahead(self._sessions, self._run))
            return written
        if reader.is_parked and chunks.approvals:
            answered = await self._sessions.queries.signals(self._run, chunks.approvals)
            if chunks.approvals.difference(answered):
                return chunks.pause()
        return self._format.keep_alive


def _opening(run: Run, continued: UiMessage | None, earlier: bytes = b"") -> bytes:
    """Returns the chunks that open a stream.

    A continued message gets a new step, because a client that submits tool outputs automatically
    looks for them only in the last step.
    """
    if continued is None:
        return chunk(type="start", messageId=run.id)
    start = chunk(type="start", messageId=continued.id, messageMetadata={"run": run.id})
    return start + earlier + chunk(type="start-step")


async def _look_ahead(sessions: Sessions, run: Run) -> _LogSummary:
    logged, names = sessions.queries.logged(run), (REWIND, Approval.event_name)
    return await _summarize(sessions, run, [batch async for batch in logged if batch.name in names])


async def _summarize(sessions: Sessions, run: Run, batches: list[Batch]) -> _LogSummary:
    approvals: dict[str, int] = {}
    for batch in (batch for batch in batches if batch.name == Approval.event_name):
        for event_id, line in enumerate(batch.data.split(b"\n"), batch.first_id):
            with suppress(ValidationError):
                approvals.setdefault(json.decode(line, type=Approval).id, event_id)
    answers = await sessions.queries.signals(run, approvals)
    approved = [name for name, value in answers.items() if value == b"true"]
    # A client submits only when every call has an answer. So while any approval is open, all of
    # them are shown, even those that were approved already.
    is_open = len(answers) < len(approvals)
    return _LogSummary(voided_by(batches), frozendict(approvals), () if is_open else approved)


def _refuse(error: Error, status: int, headers: dict[str, str]) -> Response:
    """Returns the error as plain text, because the client shows the whole body as its message."""
    return PlainTextResponse(error.message, status, headers)
