"""Turns a graph's interrupts into approvals, and their answers into the values that resume it.

LangChain's human-in-the-loop middleware asks about tool calls, and takes a decision for each. Any
other interrupt is resumed with its signal's value, whatever that is.
"""

from collections.abc import Sequence
from typing import Any

from langgraph.types import Interrupt

from ...chat import ToolCall, ToolResult
from ..turn import Answer, plain
from .tasks import Tasks

_DECISIONS = ("approve", "edit", "reject", "respond")


async def resume_values(interrupts: Sequence[Interrupt], tasks: Tasks) -> dict[str, Any]:
    turn, unmatched = tasks.turn, tasks.turn.transcript.open_calls
    reviews = {one.id: _under_review(one.value, unmatched) for one in interrupts}
    asked = {one.id: reviews[one.id] or [_question(one, tasks)] for one in interrupts}
    reviewed = {call.id for calls in reviews.values() for call in calls}

    def is_refusal(call: ToolCall, answer: Answer) -> bool:
        return (
            _decision(answer)["type"] == "reject" if call.id in reviewed else answer.value is False
        )

    calls = [call for calls in asked.values() for call in calls]
    answers = dict(zip((c.id for c in calls), await turn.approve(calls, is_refusal), strict=True))
    tasks.asked.update(answers)
    values: dict[str, Any] = {}
    for interrupt in interrupts:
        first = asked[interrupt.id][0].id
        if decisions := [_decision(answers[call.id]) for call in reviews[interrupt.id]]:
            is_batch = "action_requests" in interrupt.value
            values[interrupt.id] = {"decisions": decisions} if is_batch else decisions[0]
            continue
        values[interrupt.id] = value = answers[first].value
        if value is not False and first not in turn.transcript.calls:
            await turn.emit_in_step(f"answer:{first}", [ToolResult(first, value)])
    for interrupt_id, value in values.items():
        tasks.answer(interrupt_id, value)
    return values


def _under_review(value: Any, unmatched: list[ToolCall]) -> list[ToolCall]:
    """Returns the calls that a middleware interrupt asks about, or [] for any other interrupt.

    Calls that are matched by name and arguments are removed from `unmatched`, so none matches
    twice.
    """
    match value:
        case {"type": "tool_approval", "tool_call_id": call_id}:
            return [call for call in unmatched if call.id == call_id]
        case {"action_requests": actions}:  # these actions have no call ids
            found = []
            for action in actions:
                wanted = action["name"], plain(action["args"])
                found += [call for call in unmatched if (call.name, call.arguments) == wanted][:1]
                unmatched[:] = [call for call in unmatched if call not in found]
            return found if len(found) == len(actions) else []
    return []


def _question(interrupt: Interrupt, tasks: Tasks) -> ToolCall:
    """Returns the call to ask about: the interrupted tool's, or a made-up "interrupt" call."""
    step, call_id = tasks.raised_by[interrupt.id]
    if call_id and call_id not in tasks.asked and tasks.turn.transcript.is_open(call_id):
        return tasks.turn.transcript.calls[call_id]
    earlier = sum(one.startswith(f"{step}-") for one in tasks.asked)
    value = plain(interrupt.value)
    arguments = value if isinstance(value, dict) else {"value": value}
    return ToolCall(f"{step}-{earlier + 1}", "interrupt", arguments)


def _decision(answer: Answer) -> dict[str, Any]:
    if isinstance(answer.value, dict) and answer.value.get("type") in _DECISIONS:
        return answer.value
    if answer.is_yes:
        return {"type": "approve"}
    return {"type": "reject"} | ({"message": answer.reason} if answer.reason else {})
