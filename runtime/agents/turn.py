"""One pass through one turn of an agent: its steps, their events, and its approvals.

Every event is logged inside a step, so a later pass repeats none, in whatever order its tool calls
finish. A step's stored result also includes its text, tool calls and tool results, from which each
pass builds the same transcript.
"""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterable
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import msgspec
from pydantic_core import to_jsonable_python

from ..chat import Approval, ToolCall, ToolResult
from ..chat.conversation import DENIED, as_text
from ..chat.parts import Part
from ..context import AsyncContext, is_step_ahead
from ..errors import Fail, Retry, Violation
from ..steps.branches import ONLY_COORDINATES
from .failures import classify_error
from .history import Format, History
from .running import PLACE, Place
from .transcript import Emitted, Transcript

type Handler = Callable[[AsyncContext, Any], Coroutine[Any, Any, Any]]
type Deps = Callable[[AsyncContext, Any], Any]
type Work = Callable[[], Awaitable[Any]]

TURN: ContextVar[Turn] = ContextVar("agent_turn")


class Answer(NamedTuple):
    """The user's answer to a request for approval."""

    value: Any
    reason: str | None = None

    @property
    def is_yes(self) -> bool:
        return self.value is True

    @property
    def refusal(self) -> str:
        """The text that tells the model that its call was denied."""
        return f"{DENIED} {self.reason or ''}".strip()


class Turn:
    def __init__(self, ctx: AsyncContext, message: Any, no_step: Collection[str]) -> None:
        self.ctx, self.message, self.no_step = ctx, message, no_step
        self.deps: Any = None
        self.transcript = Transcript()
        self._history: History[Any] | None = None
        self._emitted: dict[str, dict[str, Emitted]] = {}  # each unfinished step's output
        self._requests = 0
        self._checks: Counter[str] = Counter()
        self._answers: dict[str, Answer] = {}  # to approvals, by the call's id
        self._may_park = False

    def history[Item](self, form: Format[Item]) -> History[Item]:
        """Reads the run's message as a chat request, and returns the whole conversation."""
        if isinstance(self.message, dict) and self.message.get("tools"):
            problem = "the request has `tools`, but this agent can call only its own"
            raise Violation("bad_message", f"{problem}; leave that field out")
        self._history = History(self.ctx, form, self.message)
        return self._history

    async def step(self, name: str, work: Work, *, in_tool: bool = False) -> Any:
        """Runs `work` as a step. `work` may call `emit`, and must return a JSON value."""
        outer = PLACE.get()

        async def recorded() -> dict[str, Any]:
            # If this step raised earlier, keep the output of the inner steps that it had finished.
            emitted = self._emitted.setdefault(name, {})
            emitted[name] = Emitted()
            with PLACE.set(Place(self.ctx, name, in_tool or outer.in_tool, emitted)):
                value = await work()
            # Move this step last, since it finishes after its inner steps.
            emitted[name] = emitted.pop(name)
            return {"value": value, "said": msgspec.to_builtins(self._emitted.pop(name))}

        stored = await self.ctx.step(name, recorded)
        emitted = msgspec.convert(stored["said"], dict[str, Emitted])
        self.transcript.add(emitted)
        # A pass that skips the outer step skips this one too, so store this output with the outer
        # step's.
        if outer.emitted is not None:
            outer.emitted.update(emitted)
        if self._may_park:
            self.save_draft()
        return stored["value"]

    def emit(self, part: str | Part) -> None:
        """Logs an event of the step that is running."""
        place = PLACE.get()
        if place.emitted is None or part == "":
            return
        emitted = place.emitted[place.name]
        if isinstance(part, str):
            emitted.text += part
        elif isinstance(part, ToolCall):
            emitted.calls.append(part)
        elif isinstance(part, ToolResult):
            emitted.results.append(part)
        self.ctx.emit(part)

    async def emit_in_step(self, name: str, parts: Iterable[str | Part], value: Any = None) -> Any:
        """Logs events in a step of their own. Returns the `value` that the step stored."""

        async def work() -> Any:
            for part in parts:
                self.emit(part)
            return value

        return await self.step(name, work)

    async def request(self, work: Work) -> Any:
        """Runs a model request as a step.

        If it raises, the next request, such as a fallback model's, reuses the step's name.
        """
        value = await self.step(f"model-{self._requests + 1}", work)
        self._requests += 1
        return value

    async def check(self, name: str, work: Work) -> Any:
        """Runs a guardrail as a step, numbered since it may run several times in a turn.

        The output of any model that it calls is not sent to the client.
        """
        self._checks[name] += 1
        return await self.step(f"check-{self._checks[name]}:{name}"[:200], work, in_tool=True)

    def emit_results(self, results: Iterable[ToolResult]) -> None:
        """Emits each result whose call is still open.

        A framework answers some calls itself, without running any tool.
        """
        for result in results:
            if self.transcript.is_open(result.id):
                self.emit(result)

    async def call_tool(self, name: str, work: Work, *, is_step: bool) -> Any:
        """Runs a tool call. `work` returns a JSON value, and the ToolResults to emit."""

        async def with_results(work: Work) -> Any:
            value, results = await work()
            self.emit_results(results)
            return value

        if is_step:
            return await self.step(name, lambda: with_results(work), in_tool=True)
        outcome = await self.outside_steps(name, work, in_tool=True)
        return await self.step(name, lambda: with_results(lambda: asyncio.sleep(0, outcome)))

    async def outside_steps(self, name: str, work: Work, *, in_tool: bool = False) -> Any:
        """Runs code that may wait, and that every pass runs again."""
        self._may_park = True
        self.save_draft()
        with PLACE.set(Place(self.ctx, name, in_tool)), ONLY_COORDINATES.set(False):
            return await work()

    async def approve(
        self,
        calls: list[ToolCall],
        is_refusal: Callable[[ToolCall, Answer], bool] = lambda _, answer: not answer.is_yes,
    ) -> list[Answer]:
        """Asks the user to approve all the calls at once, and waits for every answer."""
        unanswered = [call for call in calls if call.id not in self._answers]
        for call in unanswered:
            await self.step(f"ask:{call.id}", partial(self._ask, call))
        self.save_draft()
        for call in unanswered:
            answer = Answer(await self.ctx.wait(call.id))
            if is_refusal(call, answer):
                answer = answer._replace(reason=await self._reason(call))
                denial = ToolResult(call.id, answer.refusal, "denied")
                await self.emit_in_step(f"deny:{call.id}", [denial])
                self.save_draft()
            self._answers[call.id] = answer
        return [self._answers[call.id] for call in calls]

    async def earlier_refusal(self, call_id: str, step: str) -> str | None:
        """Awaits an approval that was asked for before a deploy, though today's code needs none.

        Call it before the tool's step. It returns the text for the model if the call is refused.
        """
        if not is_step_ahead(self.ctx, f"ask:{call_id}") or is_step_ahead(self.ctx, step):
            return None
        call = self.transcript.calls[call_id]
        [answer] = await self.outside_steps(step, lambda: self.approve([call]))
        return None if answer.is_yes else answer.refusal

    def save_draft(self) -> None:
        if self._history:
            self._history.save_draft(self.transcript.messages(), len(self.transcript.steps))

    async def finish(self, output: Any, results: Iterable[ToolResult] = ()) -> Any:
        """Emits the results of calls that are still open, and `output` unless it was streamed."""
        output, texts = plain(output), self.transcript.texts
        parts: list[str | Part] = []
        if self.transcript.open_calls:
            parts += {one.id: one for one in results if self.transcript.is_open(one.id)}.values()
        if self._history and not _was_streamed(texts, output):
            parts.append("\n\n" * bool(texts) + as_text(output))
        return await self.emit_in_step("output", parts, output) if parts else output

    async def attempts_here(self) -> int:
        """Counts the attempts that have stopped at this point of the turn, including this one."""
        attempt = self.ctx.attempt
        first: int = await self.ctx.step(f"stopped-{len(self.transcript.steps)}", lambda: attempt)
        return attempt - first + 1

    def fail(self) -> None:
        if self._history:
            self._history.drop_draft()

    async def _ask(self, call: ToolCall) -> None:
        if call.id not in self.transcript.calls:
            # The model did not make this call, so keep it out of the transcript.
            self.ctx.emit(call)
        self.emit(Approval(call.id))

    async def _reason(self, call: ToolCall) -> str | None:
        try:
            return as_text(await self.ctx.wait(Approval(call.id).reason_signal, timeout=0))
        except TimeoutError:
            return None


def handler(
    run: Callable[[Turn], Awaitable[Any]],
    deps: Deps | None,
    no_step: Collection[str],
    permanent_errors: tuple[type[Exception], ...],
) -> Handler:
    """Builds the handler around `run`, which takes the agent through one turn.

    `permanent_errors` are the exception types that every attempt would get, which fail the run.
    """
    names = frozenset([no_step] if isinstance(no_step, str) else no_step)

    async def agent(ctx: AsyncContext, message: Any) -> Any:
        turn = Turn(ctx, message, names)
        try:
            with TURN.set(turn), PLACE.set(Place(ctx)), ONLY_COORDINATES.set(True):
                made = deps(ctx, message) if deps else None
                turn.deps = await made if isinstance(made, Coroutine) else made
                return await run(turn)
        except asyncio.CancelledError:
            turn.save_draft()
            raise
        except Exception as error:
            ending = await classify_error(error, turn.attempts_here, permanent_errors)
            if isinstance(ending, Retry) or ctx.cancelled:
                turn.save_draft()
            elif isinstance(ending, Fail):
                turn.fail()
            if ending is error:
                raise
            raise ending from None

    return agent


def plain(value: Any) -> Any:
    """Converts to a JSON value. What has no JSON form becomes its `str`, which a model can read."""
    if type(value) is str:
        return value
    return to_jsonable_python(value, bytes_mode="base64", inf_nan_mode="strings", fallback=str)


def arguments_in(given: Any) -> Any:
    """Decodes a tool call's arguments. If the model wrote invalid JSON, returns it unchanged."""
    try:
        return msgspec.json.decode(given or "{}") if isinstance(given, str | None) else given
    except msgspec.DecodeError:
        return given


def _was_streamed(texts: list[str], output: Any) -> bool:
    if output is None or isinstance(output, str):
        return "".join(texts).endswith(output or "")
    # A model that was asked for JSON has streamed it already, though maybe formatted differently.
    return bool(texts) and isinstance(arguments_in(texts[-1]), dict | list)
