"""What only one framework has: hand-offs, subgraphs, interrupts, fallbacks."""

import asyncio
import operator
from dataclasses import dataclass
from typing import Annotated, TypedDict

import agents
import mcp.types
import pydantic_ai
import pytest
from langchain.tools import ToolRuntime
from langchain_core.messages import AIMessage, RemoveMessage, ToolMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.func import entrypoint
from langgraph.graph import START, MessagesState, StateGraph, add_messages
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Command, Send, interrupt
from pydantic_ai.capabilities import ModelFallback

from harness.turns import calls_made, having, look_up, note, outcomes, pay, script, text
from supervisord_lite.runtime import testing
from supervisord_lite.runtime.agents import context, idempotency_key


def after_each_crash(handler, message, models, skip=(), **options):
    """Runs it once for a crash behind each step. Each must do and show what a whole run does."""
    whole = testing.run(handler, message, **options)
    assert whole.status == "done", whole.message
    requests, calls = models.indexes(), calls_made()
    steps = [name for name in whole.steps if name not in options.get("signals", ())]
    for count, step in enumerate([name for name in steps if not name.endswith(skip)], 2):
        outcome = testing.run(handler, message, crash_after=step, **options)
        assert (outcome.result, text(outcome.shown)) == (whole.result, text(whole.shown))
        assert (models.indexes(), sorted(calls_made())) == (requests * count, sorted(calls * count))
    return whole


def line(state, *nodes):
    return StateGraph(state).add_sequence(nodes).add_edge(START, nodes[0][0]).compile()


@pytest.mark.parametrize("through", [lambda agent: agent, agents.handoff], ids=["agent", "handoff"])
def test_agents_hand_off_in_a_circle(load, models, through):
    shop = load("openai_agents")
    desk, billing = shop.make(name="desk"), shop.make(name="billing")
    desk.handoffs, billing.handoffs = [through(billing)], [through(desk)]
    there, back = ("transfer_to_billing", {}, "there"), ("transfer_to_desk", {}, "back")
    message = script(there, pay(5), back, "Paid.")
    whole = after_each_crash(shop.durable(desk), message, models, signals={"p1": True})
    assert outcomes(whole.shown) == dict.fromkeys(["there", "p1", "back"], "success")


def test_an_agent_that_is_a_tool_is_part_of_that_step(load, models):
    shop = load("openai_agents")
    desk = shop.make()
    desk.tools.append(shop.make("scripted", "clerk").as_tool("clerk", "Knows the stock."))
    whole = after_each_crash(shop.durable(desk), script(("clerk", {"input": "x"}), "Ok."), models)
    assert (text(whole.shown), having("output", whole.shown)[0]["output"]) == ("Ok.", "You said x")


def test_guardrails_are_steps(load, models):
    shop = load("openai_agents")

    @agents.input_guardrail(run_in_parallel=False)
    async def on_topic(run, agent, given):
        verdict = await agents.Runner.run(shop.make("scripted"), "is it on topic?")
        return agents.GuardrailFunctionOutput(verdict.final_output, tripwire_triggered=False)

    @agents.output_guardrail
    def polite(run, agent, output):
        note("polite")
        return agents.GuardrailFunctionOutput(None, tripwire_triggered="Go" in output)

    @agents.tool_input_guardrail
    def no_jam(data):
        note("no_jam")
        outcome = agents.ToolGuardrailFunctionOutput
        return outcome.reject_content("no") if "jam" in data.context.tool_arguments else outcome(1)

    agent = shop.make(input_guardrails=[on_topic], output_guardrails=[polite])
    agent.tools[0].tool_input_guardrails = [no_jam]
    handler = shop.durable(agent)
    whole = after_each_crash(handler, script(look_up("jam"), look_up("tea"), "Yes."), models)
    assert [result["output"] for result in having("output", whole.shown)] == [
        "no",
        "tea is in stock",
    ]
    assert calls_made()[:4] == ["no_jam", "no_jam", "look_up tea", "polite"]
    assert "OutputGuardrailTripwireTriggered" in testing.run(handler, script("Go away.")).message


def test_the_tools_of_an_mcp_server_are_steps(load, models):
    class Till(agents.mcp.MCPServer):
        name = "till"
        connect = cleanup = list_prompts = get_prompt = None

        async def list_tools(self, *args, **kwargs):
            return [mcp.types.Tool(name="total", input_schema={"type": "object"})]

        async def call_tool(self, *args, **kwargs):
            note("total")
            return mcp.types.CallToolResult(content=[mcp.types.TextContent(type="text", text="9")])

    shop = load("openai_agents")
    handler = shop.durable(shop.make(mcp_servers=[Till()]))
    after_each_crash(handler, script(("total", {}), "Nine."), models)
    assert calls_made()[0] == "total"


def test_a_local_tool_that_could_not_be_a_step_is_refused(load):
    with pytest.raises(TypeError, match="function tool"):
        load("openai_agents").durable(agents.Agent("a", tools=[agents.LocalShellTool(print)]))


def test_a_fallback_model_comes_before_a_retry_and_is_stored(load, models):
    shop = load("pydantic_ai")
    handler = shop.durable(shop.make(capabilities=[ModelFallback("openai-chat:other")]))
    message = script({"errors": [(503, {})], "calls": [look_up("tea")]}, "Yes.")
    outcome = testing.run(handler, message, crash_after="model-2")
    assert (outcome.result, outcome.seconds, models.indexes()) == ("Yes.", 0, [0, 0, 1])


def test_the_result_is_the_output_that_the_client_was_shown(load):
    shop, serials = load("pydantic_ai"), iter(range(9))

    def order(item: str) -> str:
        return f"order {next(serials)}"

    handler = shop.durable(shop.make(output_type=order))
    outcome = testing.run(handler, script(("final_result", {"item": "tea"})), crash_after="output")
    assert (outcome.attempts, outcome.result, text(outcome.shown)) == (2, "order 0", "order 0")


def test_a_tool_may_itself_decide_that_it_needs_approval(load, models):
    shop = load("pydantic_ai")
    agent = shop.make()

    @agent.tool
    def refund(run: pydantic_ai.RunContext[str]) -> pydantic_ai.ToolReturn:
        note(idempotency_key())
        if not run.tool_call_approved:
            raise pydantic_ai.ApprovalRequired
        return pydantic_ai.ToolReturn(shop.Receipt(cents=5), content="A receipt is attached.")

    message = script(("refund", {}, "r"), "Done.")
    outcome = testing.run(shop.durable(agent), message, signals={"r": True})
    assert having("output", outcome.shown) == [{"id": "r", "output": {"cents": 5}}]
    before, after = calls_made()
    assert before == after
    assert "A receipt is attached." in str(models.requests[-1].messages)


@pytest.mark.parametrize("way", ["node", "async", "sync"])
def test_the_tasks_of_a_subgraph_are_steps(load, models, way):
    shop = load("langgraph")
    inner = shop.make()

    async def awaits(state):
        return await inner.ainvoke(state)

    def calls(state):
        return inner.invoke(state)

    if way == "sync":
        inner = shop.create_agent(shop.chat_model(), [shop.pay])
    graph = line(MessagesState, ("shop", {"node": inner, "async": awaits, "sync": calls}[way]))
    message = script(pay(1, "a"), pay(2, "b"), "Paid twice.")
    whole = after_each_crash(shop.durable(graph), message, models, signals={"a": True, "b": True})
    assert text(whole.shown) == whole.result == "Paid twice."
    assert len(having("arguments", whole.shown)) == len(having("output", whole.shown)) == 2


def test_a_graph_that_a_tool_calls_has_steps_and_is_not_shown(load, models):
    shop = load("langgraph")
    inner = shop.create_agent(shop.chat_model(), shop.TOOLS)

    async def clerk() -> str:
        """Knows the stock."""
        state = await inner.ainvoke({"messages": [script(look_up("tea"), "There is tea.")]})
        return state["messages"][-1].text

    handler = shop.durable(shop.create_agent(shop.chat_model(), [clerk]))
    whole = after_each_crash(handler, script(("clerk", {}), "Yes."), models)
    assert (text(whole.shown), len(whole.steps)) == ("Yes.", 6)


def test_a_node_may_be_no_step_and_hide_its_model(load):
    shop = load("langgraph")

    async def draft(state):
        return {"messages": await shop.chat_model(tags=["nostream"]).ainvoke(state["messages"])}

    async def review(state):
        return {"messages": ("ai", await context().wait("review"))}

    graph = line(MessagesState, ("draft", draft), ("review", review))
    outcome = testing.run(shop.durable(graph, no_step=["review"]), "hi", signals={"review": "Ok."})
    assert text(outcome.shown) == outcome.result == "Ok."


def test_a_graph_still_runs_by_itself(load):
    graph = line(MessagesState, ("reply", lambda _: {"messages": ("ai", "Hello.")}))
    load("langgraph").durable(graph)
    assert graph.invoke({"messages": ["hi"]})["messages"][-1].text == "Hello."


def test_a_node_has_the_same_key_before_and_after_an_interrupt(load):
    def ask(state):
        note(idempotency_key())
        return {"messages": ("ai", interrupt("Name?"))}

    handler = load("langgraph").durable(line(MessagesState, ("ask", ask)))
    [name] = testing.run(handler, "hi").waiting_for
    assert testing.run(handler, "hi", signals={name: "Ada"}).result == "Ada"
    _, before, after = calls_made()
    assert before == after


def test_a_subgraph_hands_off_through_its_parent(load, models):
    def transfer(runtime: ToolRuntime) -> Command:
        """Hands off."""
        said = [*runtime.state["messages"], ToolMessage("ok", tool_call_id=runtime.tool_call_id)]
        return Command(goto="billing", graph=Command.PARENT, update={"messages": said})

    shop = load("langgraph")
    graph = StateGraph(MessagesState).add_edge(START, "desk").add_node("billing", shop.make())
    graph.add_node("desk", shop.create_agent(shop.chat_model(), [transfer]))
    message = script(("transfer", {}, "t"), pay(5), "Paid.")
    whole = after_each_crash(shop.durable(graph.compile()), message, models, signals={"p1": True})
    assert outcomes(whole.shown) == {"t": "success", "p1": "success"}


@dataclass
class Talk:
    messages: Annotated[list, add_messages]


@pytest.mark.parametrize(
    "update", [Talk, lambda said: {"messages": said[0]}], ids=["dataclass", "one dict"]
)
def test_calls_are_shown_in_any_form_of_update(load, update):
    reply = {"role": "ai", "content": "", "tool_calls": [{"id": "c", "name": "key", "args": {}}]}
    shop = load("langgraph")
    graph = line(Talk, ("model", lambda _: update([reply])), ("tools", ToolNode(shop.TOOLS)))
    assert outcomes(testing.run(shop.durable(graph), "hi").shown) == {"c": "success"}


def test_the_graphs_own_checkpointer_lends_its_serializer_and_stores_nothing(load, caplog):
    shop = load("langgraph")
    saver = InMemorySaver(serde=JsonPlusSerializer(allowed_msgpack_modules=[]))
    agent = shop.make(response_format=shop.ToolStrategy(shop.Receipt), checkpointer=saver)
    testing.run(shop.durable(agent), script(shop.RECEIPT))
    assert "Blocked deserialization of shop.Receipt" in caplog.text
    assert not list(saver.list(None))


def test_graphs_that_could_not_go_on_after_a_crash_are_refused(load):
    durable = load("langgraph").durable
    with pytest.raises(TypeError, match="compiled StateGraph"):
        durable(entrypoint()(lambda message: message))
    graph = StateGraph(MessagesState).add_node("one", lambda _: {}).add_edge(START, "one")
    with pytest.raises(TypeError, match="breakpoints"):
        durable(graph.compile(interrupt_before=["one"]))


def test_each_call_of_a_tool_node_is_a_step_and_may_interrupt(load, models):
    shop = load("langgraph")

    def careful(cents: int) -> str:
        """Pays if it may."""
        return shop.pay(cents) if interrupt("Pay?") else "refused"

    async def model(state):
        return {"messages": await shop.chat_model().ainvoke(state["messages"])}

    graph = StateGraph(MessagesState).add_node(model).add_node(ToolNode([careful, *shop.TOOLS]))
    graph.add_edge(START, "model").add_edge("tools", "model")
    graph.add_conditional_edges("model", tools_condition)
    message = script({"calls": [look_up("tea"), ("careful", {"cents": 5}, "c")]}, "Done.")
    # A crash behind the second call's interrupt could cut off the first, which would run again.
    after_each_crash(shop.durable(graph.compile()), message, models, skip=".1", signals={"c": True})
    assert calls_made()[:2] == ["look_up tea", "pay 5"]


@pytest.mark.parametrize("first", [True, False])
def test_two_calls_that_interrupt_each_get_their_own_answer(load, first):
    shop, answers = load("langgraph"), {}

    async def careful(cents: int) -> str:
        """Asks."""
        await asyncio.sleep(0.01 * (cents == 1))  # so the first call interrupts last
        answers[cents] = interrupt("Pay?")
        return "asked"

    calls = [{"id": f"c{n}", "name": "careful", "args": {"cents": n}} for n in (1, 2)]
    model = "model", lambda _: {"messages": [AIMessage("", tool_calls=calls)]}
    handler = shop.durable(line(MessagesState, model, ("tools", ToolNode([careful]))))
    outcome = testing.run(handler, "hi", signals={"c1": first, "c2": not first})
    assert (outcome.status, answers) == ("done", {1: first, 2: not first})


def test_a_node_runs_once_for_each_answer_to_its_interrupts(load):
    runs, signals = [], {}

    def ask_thrice(state):
        runs.append(1)
        return {"messages": [("ai", interrupt(1) + interrupt(2) + interrupt(3))]}

    handler = load("langgraph").durable(line(MessagesState, ("ask", ask_thrice)))
    for answer in "abc":
        signals[testing.run(handler, "hi", signals=signals).waiting_for[0]] = answer
    runs.clear()
    assert (testing.run(handler, "hi", signals=signals).result, len(runs)) == ("abc", 4)


def test_a_tool_that_timed_out_does_not_run_again_in_a_later_pass(load, models):
    shop, calls = load("openai_agents"), []

    @agents.function_tool(timeout=0.05)
    async def slow() -> str:
        calls.append(1)
        await asyncio.Future()

    agent = shop.make()
    agent.tools.append(slow)
    message = script({"calls": [("slow", {}, "s")]}, {"calls": [pay(5, "a")]}, "Done.")
    outcome = testing.run(shop.durable(agent), message, signals={"a": True})
    assert (outcome.status, calls) == ("done", [1])


@pytest.mark.parametrize("mode", ["batched", "per_call"])
def test_the_middleware_takes_its_own_decisions(load, mode):
    shop = load("langgraph")
    edit = {"type": "edit", "edited_action": {"name": "pay", "args": {"cents": 1}}}
    message = script({"calls": [pay(5, "a"), pay(5, "b")]}, "Done.")
    handler = shop.durable(shop.make(mode=mode))
    outcome = testing.run(handler, message, signals={"a": False, "b": edit})
    assert (outcomes(outcome.shown), calls_made()) == ({"a": "denied", "b": "success"}, ["pay 1"])


class Notes(MessagesState):
    notes: Annotated[list[str], operator.add]


def test_interrupts_take_any_value_and_the_state_lasts_between_turns(load):
    def form(state):
        notes = [interrupt("Name?"), interrupt({"ask": "Town?"})]
        return {"notes": notes, "messages": ("ai", " ".join(state["notes"] + notes))}

    def fill_in(state, *answers):
        signals = {}
        for answer in answers:
            [name] = testing.run(handler, "hi", state=state, signals=signals).waiting_for
            signals[name] = answer
        return testing.run(handler, "hi", state=state, signals=signals)

    handler = load("langgraph").durable(line(Notes, ("form", form)))
    outcome = fill_in({}, "Ada", "Bath")
    asked = [call["arguments"] for call in having("arguments", outcome.shown)]
    assert asked == [{"value": "Name?"}, {"ask": "Town?"}]
    assert text(outcome.shown) == outcome.result == "Ada Bath"
    assert fill_in(outcome.state, "Bo", "York").result == "Ada Bath Bo York"


def test_a_graph_may_rewrite_its_history_and_a_request_still_take_it_back(load):
    def forget(state):
        old = [RemoveMessage(message.id) for message in state["messages"][:-3]]
        return {"messages": [*old, ("ai", " ".join(m.text[0] for m in state["messages"][::2]))]}

    handler, state = load("langgraph").durable(line(MessagesState, ("forget", forget))), {}
    for message, result in [("a", "a"), ("b", "a b"), ("c", "a b c"), ("d", "b c d")]:
        outcome = testing.run(handler, message, state=state)
        assert outcome.result == result
        state = outcome.state
    edit = [
        {"role": r, "content": c} for r, c in [("user", "a"), ("assistant", "a"), ("user", "e")]
    ]
    assert testing.run(handler, edit, state=state).result == "a e"


class Squares(TypedDict):
    count: int
    squares: Annotated[list[int], operator.add]


def test_a_graph_with_no_messages_takes_and_gives_its_state(load, models):
    graph = StateGraph(Squares).add_node("square", lambda number: {"squares": [number**2]})
    graph.add_conditional_edges(START, lambda s: [Send("square", n) for n in range(s["count"])])
    whole = after_each_crash(load("langgraph").durable(graph.compile()), {"count": 3}, models)
    assert (whole.result, len(whole.steps)) == ({"count": 3, "squares": [0, 1, 4]}, 3)
