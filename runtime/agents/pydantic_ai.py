"""`durable(agent)` for Pydantic AI.

A capability that is added to each run wraps the model and the tools in steps, and answers the
calls that need approval. The agent itself is not changed.
"""

from .extras import needs

with needs("pydantic-ai"):
    import copy
    from collections.abc import AsyncIterator, Collection, Iterable, Iterator, Sequence
    from contextlib import asynccontextmanager
    from dataclasses import dataclass, field, replace
    from typing import Any

    import pydantic_ai as ai
    from pydantic import TypeAdapter
    from pydantic_ai import exceptions, messages
    from pydantic_ai.agent import AbstractAgent
    from pydantic_ai.capabilities import AbstractCapability
    from pydantic_ai.models import (
        CompletedStreamedResponse,
        Model,
        ModelRequestParameters,
        StreamedResponse,
    )
    from pydantic_ai.models.wrapper import WrapperModel
    from pydantic_core import to_json

    from ..chat import File, Message, Reasoning, Source, ToolCall, ToolResult, Usage
    from ..chat.conversation import as_text
    from ..chat.parts import Part
    from ..errors import Fail
    from ..steps.drivers import THREADS
    from .history import unreadable
    from .running import RESUMED
    from .turn import Deps, Handler, Turn, arguments_in, handler, plain

__all__ = ["durable"]

_PERMANENT_ERRORS = (
    exceptions.UnexpectedModelBehavior,
    exceptions.UsageLimitExceeded,
    ai.UserError,
)
_MESSAGES = messages.ModelMessagesTypeAdapter
_TOOL_RETURN = TypeAdapter(
    list[ai.ToolReturn[Any]], config={"ser_json_bytes": "base64", "val_json_bytes": "base64"}
)


def durable(
    agent: AbstractAgent[Any, Any],
    *,
    deps: Deps | None = None,
    no_step: Collection[str] = (),
    **options: Any,
) -> Handler:
    """Returns a handler that runs the agent.

    `deps(ctx, message)` makes a run's dependencies. `no_step` names the tools that run outside
    steps, so that they may wait. `options` are passed on to `agent.run`.
    """
    capabilities = options.pop("capabilities", None) or ()

    async def run(turn: Turn) -> Any:
        history = turn.history(_Format())
        if history.is_new:  # the agent adds its system prompt only when it is given no history
            prompts = await agent.system_prompt_parts(deps=turn.deps, model=options.get("model"))
            if isinstance(first := history.items[0], ai.ModelRequest):
                first.parts = [*prompts, *first.parts]
        # With the agent's default executor, a cancel would wait for a sync tool to finish.
        with agent.using_thread_executor(THREADS):
            result = await agent.run(
                message_history=history.items,
                deps=turn.deps,
                capabilities=[*capabilities, _Durability(turn)],
                infer_name=False,
                **options,
            )
        output = await turn.finish(result.output, _results_in(result.new_messages()))
        history.save(_split_turns(result.all_messages(), history.items[:-1]))
        return output

    return handler(run, deps, no_step, _PERMANENT_ERRORS)


def _split_turns(
    whole: list[ai.ModelMessage], earlier: list[ai.ModelMessage]
) -> list[ai.ModelMessage]:
    """Restores the boundary between the earlier turns and this one.

    If a turn ends with a tool's result, the agent merges that message with the next turn's first.
    """
    if whole[: len(earlier)] == earlier:
        return whole
    parts = [part for message in earlier for part in message.parts]
    if [part for message in whole for part in message.parts][: len(parts)] != parts:
        return whole  # the agent has rewritten the earlier turns
    at, left = 0, len(parts)
    while left >= len(whole[at].parts):
        at, left = at + 1, left - len(whole[at].parts)
    first = copy.copy(whole[at])
    first.parts = first.parts[left:]
    return [*earlier, first, *whole[at + 1 :]]


@dataclass
class _Durability(AbstractCapability[Any]):
    turn: Turn
    deferred: set[str] = field(default_factory=set)

    def get_wrapper_model(self, model: Model) -> Model:
        return _Model(model, self.turn)

    def get_wrapper_toolset(self, toolset: ai.AbstractToolset[Any]) -> ai.AbstractToolset[Any]:
        return _Toolset(toolset, self.turn, self.deferred)

    async def handle_deferred_tool_calls(
        self, ctx: ai.RunContext[Any], *, requests: ai.DeferredToolRequests
    ) -> ai.DeferredToolResults:
        for call in requests.calls:
            advice = "name it in no_step, and have it wait with ctx.wait() or ctx.ask()"
            raise Fail(f"the tool {call.tool_name!r} has deferred its result; {advice}")
        calls = [_call(part) for part in requests.approvals]
        answers = await self.turn.approve(calls)
        return requests.build_results(
            approvals={
                call.id: answer.is_yes or ai.ToolDenied(answer.refusal)
                for call, answer in zip(calls, answers, strict=True)
            }
        )


class _Model(WrapperModel):
    """Streams each request to the client inside a step, and gives the agent the whole response."""

    def __init__(self, wrapped: Model, turn: Turn) -> None:
        super().__init__(wrapped)
        self._turn = turn

    async def request(
        self,
        messages: list[ai.ModelMessage],
        model_settings: ai.ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ai.ModelResponse:
        turn, parameters = self._turn, model_request_parameters
        # The provider's client would sleep through a 429, and hold the process meanwhile.
        settings: ai.ModelSettings = {"max_retries": 0, **(model_settings or {})}

        async def work() -> Any:
            turn.emit_results(_results_in(messages[-1:]))
            async with self.wrapped.request_stream(messages, settings, parameters) as stream:
                async for event in stream:
                    if piece := _piece_in(event):
                        turn.emit(piece)
            response = stream.get()
            for part in _parts_in(response, turn, {tool.name for tool in parameters.output_tools}):
                turn.emit(part)
            return _MESSAGES.dump_python([response], mode="json")

        [response] = _MESSAGES.validate_json(to_json(await turn.request(work)))
        assert isinstance(response, ai.ModelResponse)
        return response

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ai.ModelMessage],
        model_settings: ai.ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: ai.RunContext[Any] | None = None,
    ) -> AsyncIterator[StreamedResponse]:
        """Replays the whole response as a stream, for an agent that listens to its own events."""
        response = await self.request(messages, model_settings, model_request_parameters)
        yield CompletedStreamedResponse(
            response, model_request_parameters=model_request_parameters, replay_events=True
        )


@dataclass
class _Toolset(ai.WrapperToolset[Any]):
    turn: Turn
    deferred: set[str]  # the ids of the calls whose first step has asked for approval

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: ai.RunContext[Any], tool: Any
    ) -> Any:
        call_id = ctx.tool_call_id or ""

        async def work() -> tuple[dict[str, Any], list[ToolResult]]:
            # A tool uses these exceptions to answer the model, so they are stored as results.
            try:
                value = await self.wrapped.call_tool(name, tool_args, ctx, tool)
            except ai.ApprovalRequired as error:
                return {"approval": plain(error.metadata)}, []
            except (ai.ModelRetry, exceptions.ToolFailed) as error:
                kind = "retry" if isinstance(error, ai.ModelRetry) else "failed"
                return {kind: error.message}, [ToolResult(call_id, error.message, "error")]
            whole = value if isinstance(value, ai.ToolReturn) else ai.ToolReturn(value)
            [stored] = _TOOL_RETURN.dump_python([whole], mode="json")
            outcome = {"return": stored, "is_bare": whole is not value}
            return outcome, [ToolResult(call_id, stored["return_value"])]

        # The name depends only on stored results, so a deploy can't make a finished call run again.
        step = f"tool:{call_id}" + RESUMED * (call_id in self.deferred)
        if refusal := await self.turn.earlier_refusal(call_id, step):
            return refusal
        match await self.turn.call_tool(step, work, is_step=name not in self.turn.no_step):
            case {"approval": _} if ctx.tool_call_approved and call_id not in self.deferred:
                self.deferred.add(call_id)
                return await self.call_tool(name, tool_args, ctx, tool)
            case {"approval": metadata}:
                self.deferred.add(call_id)
                raise ai.ApprovalRequired(metadata)
            case {"retry": message}:
                raise ai.ModelRetry(message)
            case {"failed": message}:
                raise exceptions.ToolFailed(message)
            case outcome:
                [whole] = _TOOL_RETURN.validate_json(to_json([outcome["return"]]))
                return whole.return_value if outcome["is_bare"] else whole


def _piece_in(event: messages.ModelResponseStreamEvent) -> str | Reasoning | None:
    match event:
        case ai.PartStartEvent(part=ai.TextPart(content=text)):
            return text
        case ai.PartDeltaEvent(delta=ai.TextPartDelta(content_delta=text)):
            return text
        case ai.PartStartEvent(part=ai.ThinkingPart(content=thought)) if thought:
            return Reasoning(thought)
        case ai.PartDeltaEvent(delta=ai.ThinkingPartDelta(content_delta=str(thought))) if thought:
            return Reasoning(thought)
    return None


def _parts_in(response: ai.ModelResponse, turn: Turn, output_tools: set[str]) -> Iterator[Part]:
    """Yields the calls, files, sources and usage, which are not streamed. Makes call ids unique."""
    for part in response.parts:
        if isinstance(part, ai.ToolCallPart):
            part.tool_call_id = turn.transcript.unique_id(part.tool_call_id)
            if part.tool_name not in output_tools:
                yield _call(part)
        elif isinstance(part, ai.FilePart):
            yield File(part.content.data_uri, part.content.media_type)
        elif isinstance(part, ai.TextPart):
            for source in (one for cited in part.citations or () for one in cited.sources):
                if isinstance(source, messages.WebCitationSource):
                    yield Source(source.url, source.title)
    yield Usage(response.usage.input_tokens, response.usage.output_tokens)


def _call(part: ai.ToolCallPart) -> ToolCall:
    return ToolCall(part.tool_call_id, part.tool_name, arguments_in(part.args))


def _results_in(items: Iterable[ai.ModelMessage]) -> Iterator[ToolResult]:
    for part in (part for item in items for part in item.parts):
        if isinstance(part, ai.ToolReturnPart):
            is_success = part.outcome == "success"
            yield ToolResult(
                part.tool_call_id, plain(part.content), "success" if is_success else "error"
            )


class _Format:
    def convert(self, given: list[Message]) -> list[ai.ModelMessage]:
        items: list[ai.ModelMessage] = []
        names: dict[str, str] = {}
        for message in given:
            if message["role"] == "assistant":
                items.append(reply := _response(message))
                names |= {call.tool_call_id: call.tool_name for call in reply.tool_calls}
            elif items and isinstance(last := items[-1], ai.ModelRequest):
                items[-1] = replace(last, parts=[*last.parts, _request_part(message, names)])
            else:
                items.append(ai.ModelRequest([_request_part(message, names)]))
        return items

    def dump(self, items: Sequence[ai.ModelMessage]) -> str:
        return _MESSAGES.dump_json(list(items)).decode()

    def load(self, array: str) -> list[ai.ModelMessage]:
        return _MESSAGES.validate_json(array)


def _response(message: Message) -> ai.ModelResponse:
    calls = [
        ai.ToolCallPart(call["function"]["name"], call["function"]["arguments"], call["id"])
        for call in message.get("tool_calls", ())
    ]
    text = [ai.TextPart(as_text(message["content"]))] if message["content"] else []
    return ai.ModelResponse([*text, *calls])


def _request_part(message: Message, names: dict[str, str]) -> ai.ModelRequestPart:
    content = message["content"]
    if message["role"] == "system":
        return ai.SystemPromptPart(as_text(content))
    if call_id := message.get("tool_call_id"):
        return ai.ToolReturnPart(names.get(call_id, ""), content, call_id)
    return ai.UserPromptPart(content if isinstance(content, str) else list(map(_content, content)))


def _content(part: Message) -> ai.UserContent:
    match part:
        case {"text": str(text)}:
            return text
        case {"image_url": {"url": url}} | {"file": {"file_data": url}} if url.startswith("data:"):
            return ai.BinaryContent.from_data_uri(url)
        case {"image_url": {"url": url}}:
            return ai.ImageUrl(url)
        case {"file": {"file_data": url}}:
            return ai.DocumentUrl(url)
    raise unreadable(part)
