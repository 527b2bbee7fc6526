"""`durable(agent)` for the OpenAI Agents SDK.

The runner is given copies of the agent and of the agents that it hands off to. In the copies,
models, function tools and guardrails are wrapped in steps. A run that stops for approvals is
resumed from its `RunState`, which is never stored: a later pass reaches the same state through the
stored steps.
"""

from .extras import needs

with needs("openai-agents"):
    import copy
    import inspect
    from collections.abc import AsyncIterator, Collection, Iterable, Iterator, Sequence
    from contextvars import ContextVar
    from dataclasses import replace
    from typing import Any, cast

    import agents
    import msgspec
    from agents.tool import invoke_function_tool
    from agents.tool_context import ToolContext
    from openai.types import responses

    from ..chat import Message, Reasoning, Source, ToolCall, ToolResult, Usage
    from ..chat.conversation import as_text
    from ..chat.parts import Part
    from ..errors import Fail, failure_in, retry_in
    from .history import unreadable
    from .running import PLACE
    from .turn import TURN, Deps, Handler, Turn, arguments_in, handler, plain

__all__ = ["durable"]

type _Agent = agents.Agent[Any]
type _Item = Any  # a dict, as the Responses API takes it

_PERMANENT_ERRORS = (
    agents.MaxTurnsExceeded,
    agents.ModelBehaviorError,
    agents.ModelRefusalError,
    agents.InputGuardrailTripwireTriggered,
    agents.OutputGuardrailTripwireTriggered,
    agents.ToolInputGuardrailTripwireTriggered,
    agents.ToolOutputGuardrailTripwireTriggered,
)
# The SDK runs these tools in this process, but has no single hook for wrapping them in a step.
_LOCAL_TOOLS = (
    agents.ComputerTool,
    agents.LocalShellTool,
    agents.ApplyPatchTool,
    agents.CustomTool,
)
_REASONING = ("response.reasoning_text.delta", "response.reasoning_summary_text.delta")

#: The exceptions of the running tool call, which the SDK turns into a message for the model.
_RAISED: ContextVar[list[Exception]] = ContextVar("raised")


def durable(
    agent: _Agent,
    *,
    deps: Deps | None = None,
    no_step: Collection[str] = (),
    run_config: agents.RunConfig | None = None,
    **options: Any,
) -> Handler:
    """Returns a handler that runs the agent.

    `deps(ctx, message)` makes a run's context. `no_step` names the tools that run outside steps, so
    that they may wait. `options` are passed on to `Runner.run`. With no `run_config`, no trace is
    uploaded.
    """
    config = _configured(run_config or agents.RunConfig(tracing_disabled=True), agent)
    first = _Copies().of(agent)

    async def run(turn: Turn) -> Any:
        history = turn.history(_Format())
        # The SDK treats a call as a repeat if its id is already in the conversation.
        turn.transcript.taken_ids.update(item.get("call_id", "") for item in history.items)
        result = await agents.Runner.run(
            first, history.items, context=turn.deps, run_config=config, **options
        )
        while result.interruptions:
            state = await _answered(result, turn)
            result = await agents.Runner.run(first, state, run_config=config, **options)
        items = result.to_input_list()
        output = await turn.finish(result.final_output, _results_in(items))
        history.save(items)
        return output

    return handler(run, deps, no_step, _PERMANENT_ERRORS)


async def _answered(result: agents.RunResult, turn: Turn) -> agents.RunState[Any]:
    state, calls = result.to_state(), []
    for item in result.interruptions:
        call_id = item.call_id or ""
        if item.agent is not result.last_agent:
            problem = f"{item.name!r} needs approval inside an agent that is used as a tool"
            raise Fail(f"{problem}; hand off to that agent, or have the outer tool need approval")
        calls.append(ToolCall(call_id, item.name or "", arguments_in(item.arguments)))
    for item, answer in zip(result.interruptions, await turn.approve(calls), strict=True):
        if answer.is_yes:
            state.approve(item)
        else:
            state.reject(item, rejection_message=answer.refusal)
    return state


def _configured(config: agents.RunConfig, agent: _Agent) -> agents.RunConfig:
    async def note_error(failure: agents.ToolErrorFormatterArgs[Any]) -> str | None:
        if failure.error:
            _RAISED.get([]).append(failure.error)
        message = config.tool_error_formatter(failure) if config.tool_error_formatter else None
        return await message if inspect.isawaitable(message) else message

    settings = agents.ModelSettings()
    if not agent.model_settings.retry:
        # The client would sleep through a 429, and hold the process meanwhile.
        settings.retry = agents.ModelRetrySettings(max_retries=0)
    return replace(
        config,
        model_settings=settings.resolve(config.model_settings),
        model=_Model(config.model) if isinstance(config.model, agents.Model) else config.model,
        model_provider=_Provider(config.model_provider),
        tool_error_formatter=note_error,
        input_guardrails=_checks(config.input_guardrails),
        output_guardrails=_checks(config.output_guardrails),
    )


class _Copies:
    """Makes durable copies of agents. It copies each once, since handoffs can form a cycle."""

    def __init__(self, known: dict[int, tuple[_Agent, _Agent]] | None = None) -> None:
        self._known = dict(known or {})  # the original is kept alive, so its id() is not reused

    def of(self, agent: _Agent) -> _Agent:
        if id(agent) in self._known:
            return self._known[id(agent)][1]
        made = copy.copy(agent)
        self._known[id(agent)] = agent, made
        if isinstance(agent.model, agents.Model):
            made.model = _Model(agent.model)
        made.tools = [_as_step(tool) for tool in agent.tools]
        made.input_guardrails = _checks(agent.input_guardrails)
        made.output_guardrails = _checks(agent.output_guardrails)
        made.handoffs = [
            self.of(one) if isinstance(one, agents.Agent) else self._handoff(one)
            for one in agent.handoffs
        ]

        async def get_mcp_tools(run_context: agents.RunContextWrapper[Any]) -> list[agents.Tool]:
            return [_as_step(tool) for tool in await agent.get_mcp_tools(run_context)]

        if agent.mcp_servers:
            made.get_mcp_tools = get_mcp_tools  # type: ignore[method-assign]
        return made

    def _handoff(self, handoff: agents.Handoff[Any, Any]) -> agents.Handoff[Any, Any]:
        async def invoke(context: agents.RunContextWrapper[Any], arguments: str) -> _Agent:
            # The handoff may build a new agent each time, so these copies are not cached.
            return _Copies(self._known).of(await handoff.on_invoke_handoff(context, arguments))

        made = copy.copy(handoff)
        made.on_invoke_handoff = invoke
        return made


def _as_step(tool: agents.Tool) -> agents.Tool:
    if isinstance(tool, _LOCAL_TOOLS) or getattr(tool, "executor", None):
        problem = f"a {type(tool).__name__} can't be made a step, so a crash would repeat its calls"
        raise TypeError(f"{problem}; offer it as a function tool")
    if not isinstance(tool, agents.FunctionTool):
        return tool  # the provider runs it, as part of a model request

    async def invoke(context: ToolContext[Any], arguments: str) -> Any:
        turn, call_id = TURN.get(), context.tool_call_id

        async def work() -> tuple[Any, list[ToolResult]]:
            raised: list[Exception] = []
            with _RAISED.set(raised):
                output = plain(await _invoke_in_time(tool, context, arguments))
            for error in raised:
                if failure_in(error) or retry_in(error) is not None:
                    raise error  # Fail and Retry are meant for the run, not for the model
            return output, [ToolResult(call_id, output, "error" if raised else "success")]

        if refusal := await turn.earlier_refusal(call_id, step := f"tool:{call_id}"):
            return refusal
        return await turn.call_tool(step, work, is_step=tool.name not in turn.no_step)

    made = copy.copy(tool)
    made.on_invoke_tool = invoke
    made.timeout_seconds = None  # it applies inside the step, so that a timeout is stored
    made.tool_input_guardrails = _checks(tool.tool_input_guardrails)
    made.tool_output_guardrails = _checks(tool.tool_output_guardrails)
    return made


async def _invoke_in_time(
    tool: agents.FunctionTool, context: ToolContext[Any], arguments: str
) -> Any:
    if tool.timeout_seconds is None:
        return await tool.on_invoke_tool(context, arguments)
    return await invoke_function_tool(function_tool=tool, context=context, arguments=arguments)


def _checks(guardrails: list[Any] | None) -> list[Any]:
    """Returns copies of the guardrails that run as steps, since a guardrail often calls a model."""

    def as_step(guardrail: Any) -> Any:
        name = guardrail.get_name()
        is_for_tool = isinstance(guardrail, agents.ToolInputGuardrail | agents.ToolOutputGuardrail)
        kind = agents.ToolGuardrailFunctionOutput if is_for_tool else agents.GuardrailFunctionOutput

        async def check(*given: Any) -> Any:
            async def work() -> Any:
                outcome = guardrail.guardrail_function(*given)
                return plain(await outcome if inspect.isawaitable(outcome) else outcome)

            step = f"{given[0].context.tool_call_id}:{name}" if is_for_tool else name
            return kind(**await TURN.get().check(step, work))

        return replace(guardrail, guardrail_function=check, name=name)

    return list(map(as_step, guardrails or ()))


class _Provider(agents.ModelProvider):
    def __init__(self, wrapped: agents.ModelProvider) -> None:
        self._wrapped = wrapped

    def get_model(self, model_name: str | None) -> agents.Model:
        model = self._wrapped.get_model(model_name)
        # An agent that is used as a tool inherits this provider, and is part of the tool's step.
        return model if PLACE.get().in_tool else _Model(model)


class _Model(agents.Model):
    """Streams each request to the client inside a step, and gives the runner the whole response."""

    def __init__(self, wrapped: agents.Model) -> None:
        self._wrapped = wrapped

    def get_default_model_settings(self) -> agents.ModelSettings | None:
        return self._wrapped.get_default_model_settings()

    def get_retry_advice(self, request: Any) -> agents.ModelRetryAdvice | None:
        return self._wrapped.get_retry_advice(request)

    async def get_response(  # type: ignore[override]
        self, *, input: list[_Item], model_settings: agents.ModelSettings, **request: Any
    ) -> agents.ModelResponse:
        if PLACE.get().in_tool:
            return await self._wrapped.get_response(
                input=input, model_settings=model_settings, **request
            )
        turn = TURN.get()
        # A server reports usage in a stream only if asked to.
        if model_settings.include_usage is None:
            model_settings = replace(model_settings, include_usage=True)

        async def work() -> Any:
            if turn.transcript.open_calls:
                turn.emit_results(_results_in(input))
            events = self._wrapped.stream_response(
                input=input, model_settings=model_settings, **request
            )
            response = await _streamed(events, turn)
            for part in _parts_in(response, turn):
                turn.emit(part)
            fields = {"id", "output", "usage"}
            return response.model_dump(mode="json", include=fields, exclude_unset=True)

        return _response(await turn.request(work))

    def stream_response(self, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        """Passes the call on. Only an agent that is used as a tool streams this way."""
        return self._wrapped.stream_response(*args, **kwargs)


async def _streamed(events: AsyncIterator[Any], turn: Turn) -> responses.Response:
    response, items = None, []
    async for event in events:
        if event.type == "response.output_text.delta":
            turn.emit(event.delta)
        elif event.type in _REASONING:
            turn.emit(Reasoning(event.delta))
        elif event.type == "response.output_item.done":
            items.append(event.item)
        elif event.type == "response.completed":
            response = cast(responses.Response, event.response)
        elif event.type in ("response.incomplete", "response.failed"):
            why = event.response.error or event.response.incomplete_details
            raise agents.ModelBehaviorError(f"the model's stream ended with {event.type}: {why}")
    if response is None:
        raise ConnectionError("the model's stream ended before its response did")
    response.output = response.output or items
    return response


def _parts_in(response: responses.Response, turn: Turn) -> Iterator[Part]:
    """Yields the tool calls, sources and usage, which are not streamed. Makes call ids unique."""
    for item in response.output:
        if item.type == "function_call":
            item.call_id = turn.transcript.unique_id(item.call_id)
            yield ToolCall(item.call_id, item.name, arguments_in(item.arguments))
        elif item.type == "message":
            for note in (one for part in item.content for one in getattr(part, "annotations", ())):
                if note.type == "url_citation":
                    yield Source(note.url, note.title)
    if response.usage:
        yield Usage(response.usage.input_tokens, response.usage.output_tokens)


def _response(stored: dict[str, Any]) -> agents.ModelResponse:
    response = responses.Response.model_construct(**stored)
    counts = dict(response.usage or {})
    known = {name: counts[name] for name in responses.ResponseUsage.model_fields if name in counts}
    return agents.ModelResponse(response.output, agents.Usage(requests=1, **known), response.id)


def _results_in(items: Iterable[_Item]) -> Iterator[ToolResult]:
    for item in items:
        if item.get("type") == "function_call_output":
            yield ToolResult(item["call_id"], plain(item["output"]))


class _Format:
    def convert(self, given: list[Message]) -> list[_Item]:
        return [item for message in given for item in _items(message)]

    def dump(self, items: Sequence[_Item]) -> str:
        return msgspec.json.encode(items, enc_hook=plain).decode()

    def load(self, array: str) -> list[_Item]:
        return msgspec.json.decode(array, type=list)


def _items(message: Message) -> Iterator[_Item]:
    content = message["content"]
    if call_id := message.get("tool_call_id"):
        yield {"type": "function_call_output", "call_id": call_id, "output": as_text(content)}
    elif content or message["role"] == "user":
        parts = content if isinstance(content, str) else list(map(_content, content))
        yield {"role": message["role"], "content": parts}
    for call in message.get("tool_calls", ()):
        yield {"type": "function_call", "call_id": call["id"], **call["function"]}


def _content(part: Message) -> _Item:
    match part:
        case {"text": text}:
            return {"type": "input_text", "text": text}
        case {"image_url": {"url": url}}:
            return {"type": "input_image", "image_url": url, "detail": "auto"}
        case {"file": {"file_data": url}} if url.startswith("http"):
            return {"type": "input_file", "file_url": url}
        case {"file": file}:
            return {"type": "input_file", **file}
    raise unreadable(part)
