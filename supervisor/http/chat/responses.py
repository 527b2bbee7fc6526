"""The routes of OpenAI's Responses. A response is a run, and nothing else is stored for it."""

from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, suppress
from typing import Any, NamedTuple

from msgspec import Struct, json
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from supervisord_lite.runtime.values import decode_json

from ...core.errors import BadRequest, Conflict, NotFound
from ...core.keys import name_of, worker_of
from ...core.records import Batch, Run
from ...core.rights import Right
from ..requests import flag, parameter, read_fields, whole_number
from ..responses import answer, while_connected
from . import answers, openai
from .answers import AnswerStream
from .gate import Endpoint, Gate
from .openai import BadField
from .response_events import SEND_NOTHING, Item, ResponseEvents, run_in


class _RequestFields(Struct):
    model: str
    input: str | list[Item] = []
    instructions: str | None = None
    stream: bool | None = None
    background: bool | None = None
    store: bool | None = None
    previous_response_id: str | None = None
    metadata: dict[str, str] | None = None
    parallel_tool_calls: bool | None = None
    tool_choice: Any = None
    tools: list[Any] | None = None
    text: Any = None
    conversation: Any = None
    prompt: Any = None
    top_logprobs: int | None = None

    def check(self) -> None:
        if self.conversation is not None:
            raise BadField("conversation", "is not supported; use `previous_response_id`")
        if self.prompt is not None:
            raise BadField("prompt", "is not supported, as this server stores no prompt templates")
        if self.top_logprobs:
            raise BadField(
                "top_logprobs", "is not supported, as handlers don't yield log probabilities"
            )
        if self.background and self.store is False:
            raise BadField("store", "can't be false for a response in the background")

    @property
    def items(self) -> list[Item]:
        given = self.input
        return [{"role": "user", "content": given}] if isinstance(given, str) else given

    def head(self, run: Run) -> dict[str, Any]:
        return {
            "id": f"resp_{run.id}",
            "object": "response",
            "created_at": openai.created_at(run),
            "model": self.model,
            "background": bool(self.background),
            "store": self.store is not False,
            "instructions": self.instructions,
            "previous_response_id": self.previous_response_id,
            "metadata": self.metadata or {},
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "tool_choice": self.tool_choice or "auto",
            "tools": self.tools or [],
            "text": self.text or {"format": {"type": "text"}},
        }


class _Stored(NamedTuple):
    run: Run
    wanted: _RequestFields


class Responses:
    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        self._sessions = gate.sessions
        self._limit = gate.sessions.limits.event

    def routes(self) -> list[Route]:
        table: list[tuple[str, str, Right, Endpoint]] = [
            ("POST", "", "send", self._create),
            ("GET", "/{id}", "read", self._retrieve),
            ("POST", "/{id}/cancel", "send", self._cancel),
            ("DELETE", "/{id}", "control", self._delete),
        ]
        return [
            self._gate.route(method, f"/v1/responses{path}", right, endpoint, openai.refuse)
            for method, path, right, endpoint in table
        ]

    async def _create(self, request: Request, cleanup: AsyncExitStack) -> Response:
        with self._gate.bodies.of(request) as body:
            text = await body.message()
            wanted = read_fields(text, _RequestFields)
            wanted.check()
            text = await self._with_whole_input(request, wanted, text)
            detached = bool(wanted.background)
            call = await openai.start(
                self._gate, request, cleanup, wanted.model, text, in_background=detached
            )
        del text  # free the body, as the store has it and the wait may be long
        wanted.input, stored = [], _Stored(call.run, wanted)
        if wanted.stream:
            # A background stream can be resumed, so it must number its events like every other
            # stream of the run. That rules out skipping the events that earlier rewinds have
            # voided.
            voided = [] if detached else await openai.voided_so_far(self._sessions, call)
            events = ResponseEvents(call.run, wanted.head(call.run), self._limit, voided=voided)
            cleanup.push_async_callback(self._cancel_if_abandoned, call, events, wanted)
            return AnswerStream(call.reader, events, call.headers, events.opening)
        if detached:
            return answer((await self._so_far(stored)).response(), 200, call.headers)
        cleanup.push_async_callback(openai.cancel_if_abandoned, self._sessions, call)
        reading = self._whole(stored, answers.to_the_end(call.reader))
        if (whole := await while_connected(request.receive, reading)).error:
            raise whole.error
        return answer(whole.response(), 200, call.headers)

    async def _cancel_if_abandoned(
        self, call: openai.Call, events: ResponseEvents, wanted: _RequestFields
    ) -> None:
        """Cancels the run when its stream ends early, unless a rewind ended the stream.

        After a rewind the run continues if it is stored, so the client can retrieve the new answer.
        """
        if not events.was_rewound or wanted.store is False:
            await openai.cancel_if_abandoned(self._sessions, call)

    async def _retrieve(self, request: Request, cleanup: AsyncExitStack) -> Response:
        run, wanted = stored = await self._find_response(request, request.path_params["id"])
        if not parameter(request, "stream", flag):
            return answer((await self._so_far(stored)).response(), 200, openai.headers_of(run))
        after = parameter(request, "starting_after", whole_number)
        events = ResponseEvents(run, wanted.head(run), self._limit, -1 if after is None else after)
        reader = cleanup.enter_context(self._sessions.reader(run.key))
        await reader.seek(None, run.id)
        return AnswerStream(reader, events, openai.headers_of(run), events.opening)

    async def _cancel(self, request: Request, cleanup: AsyncExitStack) -> Response:
        run, _ = stored = await self._find_response(request, request.path_params["id"])
        await self._sessions.cancel(run.key, run.id)
        reader = cleanup.enter_context(self._sessions.reader(run.key))
        await reader.seek(None, run.id)
        whole = await self._whole(stored, answers.to_the_end(reader))
        return answer(whole.response(), 200, openai.headers_of(run))

    async def _delete(self, request: Request, _: AsyncExitStack) -> Response:
        stored = await self._find_response(request, name := request.path_params["id"])
        if not (await self._sessions.queries.session(stored.run.key)).job:
            raise Conflict("in_session", f"{name} is part of a session; delete the session instead")
        await self._sessions.delete(stored.run.key)
        return answer({"id": name, "object": "response", "deleted": True})

    async def _with_whole_input(
        self, request: Request, wanted: _RequestFields, text: bytes
    ) -> bytes:
        """Returns the request, with what it refers to in earlier responses copied into `input`."""
        previous = wanted.previous_response_id
        if previous is None and not any(map(_is_reference, wanted.items)):
            return text
        items = [] if previous is None else await self._conversation(request, previous)
        names = Counter(str(item.get("id")) for item in wanted.items if _is_reference(item))
        found = await self._items_named(request, names)
        items += [found[item["id"]] if _is_reference(item) else item for item in wanted.items]
        return self._sessions.encode(decode_json(text) | {"input": items})

    async def _items_named(self, request: Request, names: Counter[str]) -> dict[str, Item]:
        found: dict[str, Item] = {}
        size = 0
        for run_id in set(map(run_in, names)):
            with suppress(NotFound):
                whole = await self._so_far(await self._find_response(request, f"resp_{run_id}"))
                for item in whole.response()["output"]:
                    if count := names[item["id"]]:
                        self._gate.bodies.check(size := size + count * len(json.encode(item)))
                        found[item["id"]] = item
        for name in names.keys() - found.keys():
            raise BadField("input", f"refers to {name!r}, which was not found", "item_not_found")
        return found

    async def _conversation(self, request: Request, name: str) -> list[Item]:
        """Returns a response's input items, followed by its output items."""
        try:
            stored = await self._find_response(request, name)
        except NotFound as error:
            problem, reason = f"is wrong: {error.message}", "previous_response_not_found"
            raise BadField("previous_response_id", problem, reason) from None
        if not stored.run.ended:
            problem, reason = f"is {name}, which has not ended", "previous_response_in_progress"
            raise BadField("previous_response_id", problem, reason)
        return [*stored.wanted.items, *(await self._so_far(stored)).response()["output"]]

    async def _find_response(self, request: Request, name: str) -> _Stored:
        queries = self._sessions.queries
        for run in await queries.find(name.removeprefix("resp_")):
            # The run was deleted, or was not sent in the Responses format.
            with suppress(NotFound, BadRequest):
                await self._gate.admit(request, worker_of(run.key), name_of(run.key))
                wanted = read_fields(await queries.message_of(run), _RequestFields)
                if wanted.store is not False and (await queries.session(run.key)).has_events_of(
                    run
                ):
                    return _Stored(run, wanted)
        raise NotFound("unknown_response", f"there is no response {name!r}, or it has expired")

    async def _so_far(self, stored: _Stored) -> ResponseEvents:
        whole = await self._whole(stored, self._sessions.queries.logged(stored.run))
        if stored.run.status in ("waiting", "delayed") and not (whole.is_over or whole.output):
            whole.status = "queued"
        return whole

    async def _whole(self, stored: _Stored, events: AsyncIterator[Batch]) -> ResponseEvents:
        batches, (run, wanted) = await answers.read_all(events, self._limit), stored
        voided = answers.voided_by(batches)
        whole = ResponseEvents(run, wanted.head(run), self._limit, SEND_NOTHING, voided)
        for batch in batches:
            whole.render(batch)
        return whole


def _is_reference(item: Item) -> bool:
    return item.get("type") == "item_reference" or item.keys() == {"id"}
