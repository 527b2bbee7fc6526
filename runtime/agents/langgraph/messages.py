"""Converts between LangChain's messages and the types in `runtime.chat`."""

import uuid
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import (
    AIMessage,
    BaseMessage,
    ToolMessage,
    convert_to_messages,
    messages_from_dict,
)
from langchain_core.outputs import ChatGeneration, LLMResult
from langgraph.constants import TAG_NOSTREAM
from langgraph.types import Command

from ...chat import Reasoning, Source, ToolCall, ToolResult, Usage
from ..running import PLACE
from ..turn import Turn, plain

MESSAGES, STRUCTURED = "messages", "structured_response"  # keys of the state


class Format:
    def convert(self, given: Sequence[Any]) -> list[BaseMessage]:
        return convert_to_messages(given)

    def dump(self, items: Sequence[BaseMessage]) -> str:
        dumped = [
            {"type": one.type, "data": one.model_dump(exclude_defaults=True)} for one in items
        ]
        return msgspec.json.encode(dumped, enc_hook=plain).decode()

    def load(self, array: str) -> list[BaseMessage]:
        return messages_from_dict(msgspec.json.decode(array))


class Tokens(BaseCallbackHandler):
    """Streams models' output to the client, except inside a tool or with the no-stream tag."""

    run_inline = raise_error = ignore_chain = True

    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._streamed: set[uuid.UUID] = set()

    def on_chat_model_start(self, *args: Any, **details: Any) -> None:
        """Does nothing. Without it, LangChain formats the whole conversation for `on_llm_start`."""

    def on_llm_new_token(self, token: Any, *, chunk: Any = None, **details: Any) -> None:
        self._streamed.add(details["run_id"])
        if isinstance(chunk, ChatGeneration) and _is_shown(details):
            self._write(chunk.message)

    def on_llm_end(self, response: LLMResult, **details: Any) -> None:
        for reply in (one for choices in response.generations for one in choices[:1]):
            if not isinstance(reply, ChatGeneration) or not isinstance(reply.message, AIMessage):
                continue
            if _is_shown(details):
                if details["run_id"] not in self._streamed:
                    self._write(reply.message)
                for source in _sources_in(reply.message):
                    self._turn.emit(source)
            if usage := reply.message.usage_metadata:
                self._turn.emit(Usage(usage["input_tokens"], usage["output_tokens"]))

    def _write(self, message: BaseMessage) -> None:
        if not isinstance(message.content, str) or message.additional_kwargs:
            for block in message.content_blocks:
                if block["type"] == "reasoning" and (thought := block.get("reasoning")):
                    self._turn.emit(Reasoning(thought))
        self._turn.emit(str(message.text))


def _is_shown(details: dict[str, Any]) -> bool:
    return TAG_NOSTREAM not in (details.get("tags") or ()) and not PLACE.get().in_tool


def _sources_in(message: AIMessage) -> Iterator[Source]:
    for block in () if isinstance(message.content, str) else message.content_blocks:
        for note in block.get("annotations", ()) if block["type"] == "text" else ():
            if note["type"] == "citation" and (url := note.get("url")):
                yield Source(url, note.get("title"))


def updates_in(output: Any) -> Iterator[dict[str, Any]]:
    """Yields the state updates in a node's output."""
    for one in output if isinstance(output, list | tuple) else [output]:
        update = one.update if isinstance(one, Command) else one
        if isinstance(update, dict):
            yield update
        elif hasattr(update, "__dict__"):  # the state may be a dataclass or a pydantic model
            yield vars(update)


def messages_in(output: Any) -> list[BaseMessage]:
    """Returns the messages in a node's output, after converting them in place to objects with ids.

    The ids are set here, since those that the graph would assign differ in each pass.
    """
    found: list[BaseMessage] = []
    for update in updates_in(output):
        if isinstance(given := update.get(MESSAGES), list | tuple | dict | str | BaseMessage):
            update[MESSAGES] = convert_to_messages(given if isinstance(given, list) else [given])
            found += update[MESSAGES]
    for message in found:
        message.id = message.id or str(uuid.uuid4())
    return found


def announce(new: list[BaseMessage], output: Any, turn: Turn) -> None:
    """Emits the tool calls and results in a node's new messages, and makes call ids unique."""
    answers = {one.tool_call_id: one for one in new if isinstance(one, ToolMessage)}
    is_structured = any(update.get(STRUCTURED) is not None for update in updates_in(output))
    for call in (call for one in new if isinstance(one, AIMessage) for call in one.tool_calls):
        answer = answers.pop(call["id"] or "", None)
        call["id"] = call_id = turn.transcript.unique_id(call["id"])
        if answer:
            answer.tool_call_id = call_id
        # A call that only carries the model's structured output is not shown.
        if not (answer and is_structured):
            turn.emit(ToolCall(call_id, call["name"], plain(call["args"])))
            if answer:
                turn.emit(_result(answer))
    turn.emit_results(map(_result, answers.values()))


def _result(message: ToolMessage) -> ToolResult:
    return ToolResult(message.tool_call_id, plain(message.content), message.status)
