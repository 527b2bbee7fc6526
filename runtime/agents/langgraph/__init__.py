"""`durable(graph)` for LangGraph, and so for LangChain's agents.

Each LangGraph task is a step, which stores what its node returned (tasks.py). The session holds the
graph's state as of the last turn, and a checkpointer starts each pass from that state
(checkpoints.py). So a later pass replays the turn's stored tasks like the steps of any handler, and
the new state commits with the run's result. interrupts.py turns the graph's interrupts into
approvals.
"""

from ..extras import needs

with needs("langgraph"):
    from collections.abc import Collection
    from typing import Any

    from langchain_core.runnables import RunnableConfig
    from langchain_core.runnables.config import merge_configs
    from langgraph.errors import GraphRecursionError, InvalidUpdateError
    from langgraph.graph.state import CompiledStateGraph
    from langgraph.types import Command

    from ..turn import Deps, Handler, Turn, handler
    from .checkpoints import Encoding, SessionSaver
    from .interrupts import resume_values
    from .messages import MESSAGES, STRUCTURED, Format, Tokens
    from .tasks import TASKS, Tasks, make_steps

__all__ = ["durable"]

type _Graph = CompiledStateGraph[Any, Any, Any, Any]


def durable(
    graph: _Graph,
    *,
    deps: Deps | None = None,
    no_step: Collection[str] = (),
    config: RunnableConfig | None = None,
) -> Handler:
    """Returns a handler that runs a compiled graph. The session replaces the graph's checkpointer.

    `deps(ctx, message)` makes a run's context. `no_step` names the tools and nodes that run outside
    steps, so that they may wait.
    """
    if not isinstance(graph, CompiledStateGraph):
        problem = f"durable() takes a compiled StateGraph, not a {type(graph).__name__}"
        raise TypeError(f"{problem}; in place of @entrypoint and @task, use a handler and ctx.step")
    if graph.interrupt_before_nodes or graph.interrupt_after_nodes:
        raise TypeError("nothing could resume this graph's breakpoints; call interrupt() in a node")
    make_steps(graph)

    async def run(turn: Turn) -> Any:
        if MESSAGES not in graph.channels:
            return await turn.finish(await _run(graph, turn, turn.message, [], config))
        history = turn.history(Format())
        # Set each message's id, or the graph would choose a random one in each pass.
        for at, message in enumerate(history.items):
            message.id = message.id or f"turn-{history.turn_number}-{at}"
        *earlier, last = history.items
        state = await _run(graph, turn, {MESSAGES: [last]}, earlier, config)
        messages, output = Format().convert(state[MESSAGES]), state.get(STRUCTURED)
        if output is None and messages:
            output = str(messages[-1].text)
        output = await turn.finish(output)
        history.save(messages)
        return output

    return handler(run, deps, no_step, (GraphRecursionError, InvalidUpdateError))


async def _run(
    graph: _Graph, turn: Turn, given: Any, earlier: list[Any], config: RunnableConfig | None
) -> Any:
    """Runs the graph, resuming it after each interrupt, and returns its output."""
    encoding = Encoding(graph.checkpointer)
    saver = SessionSaver(turn.ctx, encoding, earlier)
    graph = graph.copy({"checkpointer": saver})
    config = merge_configs(config, saver.thread, {"callbacks": [Tokens(turn)]})
    with TASKS.set(tasks := Tasks(turn, encoding, earlier)):
        while True:
            # Models stream only in the mode "messages". Their tokens are taken from the callback,
            # which unlike this stream is called inside the task's step.
            async for _ in graph.astream(
                given, config, context=turn.deps, stream_mode="messages", durability="exit"
            ):
                pass
            state = await graph.aget_state(saver.thread)
            if not state.interrupts:
                break
            given = Command(resume=await resume_values(state.interrupts, tasks))
    saver.keep(state.values)
    if MESSAGES in graph.channels or isinstance(graph.output_channels, str):
        return state.values
    return {name: state.values[name] for name in graph.output_channels if name in state.values}
