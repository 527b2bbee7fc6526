"""Makes each task of a graph a step, and each tool call in a `ToolNode` a separate step.

LangGraph has no hook around a task, so each node's runnable is wrapped. The wrapper stays on the
graph, and does nothing when the graph is run without `durable`.

A task's own id comes from a random checkpoint id, so it differs in each pass. A step is therefore
named after the task's position: the enclosing task, the node, the task's index among LangGraph's
`Send`s, and how many times that position has been visited. The superstep's own number would change
when a deploy adds or removes a node, and finished steps would then run again.

LangGraph keeps one list of answers for each task, and `interrupt()` reads it by position. The calls
of a `ToolNode` share a task, so one call could get another's answer. So the answers are kept here,
in a list for each step, and each step's `interrupt()` is given only its own.
"""

import asyncio
import dataclasses
import hashlib
import inspect
import itertools
from collections import defaultdict
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langchain_core.runnables import Runnable, RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langgraph._internal._constants import CONFIG_KEY_SCRATCHPAD
from langgraph.constants import START
from langgraph.errors import GraphInterrupt
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel
from langgraph.types import Command, Interrupt

from ..running import RESUMED
from ..turn import Turn, Work
from .checkpoints import Encoding
from .messages import MESSAGES, announce, messages_in

TASKS: ContextVar[Tasks] = ContextVar("tasks")
_OUTER: ContextVar[str] = ContextVar("outer_task", default="")


def make_steps(graph: Pregel[Any, Any, Any, Any]) -> None:
    """Wraps the nodes of the graph, its subgraphs, and graphs that its nodes and tools refer to."""
    for name, node in graph.nodes.items():
        if name != START and not isinstance(node.bound, _Node):
            graph.nodes[name] = node.copy({"bound": _Node(node.bound)})
            for inner in [*node.subgraphs, *_named_by_tools(node.bound)]:
                if isinstance(inner, Pregel):
                    make_steps(inner)


def _named_by_tools(node: Runnable[Any, Any]) -> Iterator[object]:
    for tool in node.tools_by_name.values() if isinstance(node, ToolNode) else ():
        function = getattr(tool, "coroutine", None) or getattr(tool, "func", None)
        if inspect.isfunction(function):
            names = inspect.getclosurevars(function)
            yield from [*names.nonlocals.values(), *names.globals.values()]


class _Node(Runnable[Any, Any]):
    def __init__(self, wrapped: Runnable[Any, Any]) -> None:
        self._wrapped = wrapped

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        """Called in a thread, when a sync node invokes a graph."""
        if tasks := TASKS.get(None):
            running = self.ainvoke(input, config, **kwargs)
            return asyncio.run_coroutine_threadsafe(running, tasks.loop).result()
        return self._wrapped.invoke(input, config, **kwargs)

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        if (tasks := TASKS.get(None)) and config:
            return await tasks.run(self._wrapped, input, config)
        return await self._wrapped.ainvoke(input, config, **kwargs)


class Tasks:
    """Runs the graph's tasks as steps, for one pass."""

    def __init__(self, turn: Turn, encoding: Encoding, earlier: list[BaseMessage]) -> None:
        self.turn = turn
        self.loop = asyncio.get_running_loop()
        #: By an interrupt's id: the step that raised it, and the tool call that it is in, if any.
        self.raised_by: dict[str, tuple[str, str | None]] = {}
        self.asked: set[str] = set()  # the ids of the approvals so far
        self._encoding = encoding
        self._seen = {message.id for message in earlier}
        self._outputs: dict[str, list[str]] = {}
        self._answers: dict[str, list[Any]] = defaultdict(list)  # to each step's interrupts so far
        self._unanswered: dict[str, str] = {}  # the step's name, by the interrupt's id
        # For each node and position: the number of each visit, by its superstep.
        self._visits: dict[tuple[str, str], dict[int, int]] = defaultdict(dict)

    def answer(self, interrupt: str, value: Any) -> None:
        """Keeps the value for `interrupt()` to return, when its step runs again."""
        if name := self._unanswered.pop(interrupt, None):
            self._answers[name].append(value)

    async def run(self, node: Runnable[Any, Any], state: Any, config: RunnableConfig) -> Any:
        name = self._name(config["metadata"])
        if isinstance(node, Pregel):
            with _OUTER.set(name):
                return await node.ainvoke(state, config)
        if not isinstance(node, ToolNode) or not (calls := _calls_in(state)):
            is_step = config["metadata"]["langgraph_node"] not in self.turn.no_step
            return await self._step(name, node, state, config, is_step)

        async def call_tool(at: int, call: Any) -> Any:
            given = state if len(calls) == 1 else [call]
            is_step = call["name"] not in self.turn.no_step
            if refusal := await self.turn.earlier_refusal(call["id"], step := f"{name}.{at}"):
                return {MESSAGES: [ToolMessage(refusal, tool_call_id=call["id"], status="error")]}
            return await self._step(step, node, given, config, is_step, call["id"])

        if len(calls) == 1:
            return await call_tool(0, calls[0])
        # If one call interrupts or raises, the others still finish and are stored.
        running = (call_tool(at, call) for at, call in enumerate(calls))
        return _combined(await asyncio.gather(*running, return_exceptions=True))

    def _name(self, task: dict[str, Any]) -> str:
        place = [_OUTER.get(), task["langgraph_path"]]
        if _OUTER.get():  # the outer task may call several graphs, which LangGraph numbers
            *_, parent, _ = task["langgraph_checkpoint_ns"].split("|")
            place.append(parent if parent.isdigit() else "")
        digest = hashlib.blake2b(repr(place).encode(), digest_size=6).hexdigest()
        visits = self._visits[node := task["langgraph_node"], digest]
        visit = visits.setdefault(task["langgraph_step"], len(visits) + 1)
        return f"{node[:100]}-{visit}-{digest}"

    async def _step(
        self,
        name: str,
        node: Runnable[Any, Any],
        state: Any,
        config: RunnableConfig,
        is_step: bool,
        call: str | None = None,
    ) -> Any:
        turn, encoding, answers = self.turn, self._encoding, self._answers[name]
        work: Work = lambda: _up_to_an_interrupt(node, state, config, answers)  # noqa: E731

        async def stored(work: Work) -> dict[str, Any]:
            # An interrupt is stored, so that no later pass runs the node up to it again.
            if isinstance(output := await work(), Interrupt):
                question = [output.value, output.response_schema]
                return {"interrupt": encoding.encode(question, "an interrupt")}
            announce([one for one in messages_in(output) if one.id not in self._seen], output, turn)
            return {"output": encoding.encode(output, f"what the task {name!r} returned")}

        # This call already finished, and its task is running again because another call
        # interrupted.
        if name in self._outputs:
            return encoding.decode(self._outputs[name])
        step = name + RESUMED * len(answers)
        try:
            with _OUTER.set(name):
                if not is_step:
                    output = await turn.outside_steps(step, work, in_tool=bool(call))
                    work = lambda: asyncio.sleep(0, output)  # noqa: E731
                result = await turn.step(step, lambda: stored(work), in_tool=bool(call))
            if "interrupt" in result:
                value, schema = encoding.decode(result["interrupt"])
                raised = Interrupt.from_ns(value, step, response_schema=schema)
                self._unanswered[raised.id] = name
                raise GraphInterrupt([raised])
        except GraphInterrupt as error:
            for interrupt in error.args[0]:
                self.raised_by.setdefault(interrupt.id, (step, call))
            raise
        output = encoding.decode(self._outputs.setdefault(name, result["output"]))
        self._seen.update(message.id for message in messages_in(output))
        return output


async def _up_to_an_interrupt(
    node: Runnable[Any, Any], state: Any, config: RunnableConfig, answers: list[Any]
) -> Any:
    """Runs the node, and returns its output, or its first interrupt that has no answer.

    A subgraph's interrupt is raised instead, as the subgraph must run again in any case, to get the
    checkpoint that it resumes from.
    """
    settings, calls = config["configurable"], itertools.count()
    own = dataclasses.replace(
        settings[CONFIG_KEY_SCRATCHPAD], resume=answers.copy(), interrupt_counter=calls.__next__
    )
    config = config | {"configurable": settings | {CONFIG_KEY_SCRATCHPAD: own}}
    try:
        with var_child_runnable_config.set(config):  # where `interrupt()` looks
            return await node.ainvoke(state, config)
    except GraphInterrupt as error:
        if next(calls) <= len(answers):
            raise
        return error.args[0][0]


def _calls_in(state: Any) -> list[Any]:
    """Returns the tool calls sent to a `ToolNode`, or else those of the last AI message."""
    if isinstance(state, list):
        return [one for one in state if isinstance(one, dict) and one.get("type") == "tool_call"]
    fields = state if isinstance(state, dict) else vars(state)
    if "tool_call" in fields:
        return [fields["tool_call"]]
    replies = (one for one in reversed(fields.get(MESSAGES, ())) if isinstance(one, AIMessage))
    return next((list(reply.tool_calls) for reply in replies), [])


def _combined(outputs: list[Any]) -> list[Command[Any]]:
    errors = [output for output in outputs if isinstance(output, BaseException)]
    for error in errors:
        if not isinstance(error, GraphInterrupt):
            raise error
    if errors:
        raise GraphInterrupt([interrupt for error in errors for interrupt in error.args[0]])
    each = (one for output in outputs for one in (output if type(output) is list else [output]))
    return [one if isinstance(one, Command) else Command(update=one) for one in each]
