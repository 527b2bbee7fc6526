"""A LangGraph checkpointer that uses the session as its conversation thread.

Within a pass, checkpoints serve only to resume from an interrupt, so they stay in memory and are
not encoded. Only the graph's state at the end of a turn is stored. `History` stores its messages
separately.
"""

import base64
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import ChannelVersions, empty_checkpoint
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from ...context import AsyncContext
from ...errors import Violation
from .messages import MESSAGES, STRUCTURED

_STATE = "agent.state"


class Encoding:
    """Encodes with LangGraph's serializer, which keeps the types of messages, commands and models.

    If the graph has a checkpointer, its serializer is used, since that lists the allowed types.
    """

    def __init__(self, checkpointer: object) -> None:
        self._serializer = getattr(checkpointer, "serde", None) or JsonPlusSerializer()

    def encode(self, value: Any, what: str) -> list[str]:
        try:
            kind, data = self._serializer.dumps_typed(value)
        except TypeError as error:
            raise Violation("unstorable", f"{what} can't be stored: {error}") from None
        return [kind, base64.b64encode(data).decode()]

    def decode(self, stored: list[str]) -> Any:
        kind, text = stored
        return self._serializer.loads_typed((kind, base64.b64decode(text)))


class SessionSaver(InMemorySaver):
    def __init__(self, ctx: AsyncContext, encoding: Encoding, messages: list[Any]) -> None:
        super().__init__(serde=_InMemory())
        self._ctx, self._encoding = ctx, encoding
        self.thread: RunnableConfig = {"configurable": {"thread_id": ctx.session}}
        values = encoding.decode(ctx.state[_STATE]) if _STATE in ctx.state else {}
        if messages:
            values[MESSAGES] = messages
        if values:
            versions: ChannelVersions = dict.fromkeys(values, self.get_next_version(None, None))
            checkpoint = empty_checkpoint()
            checkpoint["channel_values"], checkpoint["channel_versions"] = values, versions
            root: RunnableConfig = {"configurable": {"thread_id": ctx.session, "checkpoint_ns": ""}}
            self.put(root, checkpoint, {"source": "update", "step": -1, "parents": {}}, versions)

    def keep(self, values: Any) -> None:
        """Puts the graph's state in the session's, for the next turn."""
        if isinstance(values, dict):
            rest = {key: one for key, one in values.items() if key not in (MESSAGES, STRUCTURED)}
            self._ctx.state[_STATE] = self._encoding.encode(rest, "the graph's state")


class _InMemory:
    """A serializer that only copies containers, which LangGraph and reducers change in place."""

    def dumps_typed(self, obj: Any) -> tuple[str, Any]:
        return "object", _copied(obj)

    def loads_typed(self, data: tuple[str, Any]) -> Any:
        return _copied(data[1])


def _copied(value: Any) -> Any:
    if type(value) is list:
        return list(map(_copied, value))
    if type(value) is dict:
        return {key: _copied(one) for key, one in value.items()}
    return set(value) if type(value) is set else value
