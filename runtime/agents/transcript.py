"""The text, tool calls and results that a turn has sent to its client, for any framework.

The transcript is built from the results of steps, so it is the same in every pass.
"""

from msgspec import Struct

from ..chat import Message, ToolCall, ToolResult
from ..chat.conversation import as_text, call_of, result_of

CANCELLED = "The user cancelled this call before it gave a result."
_LONGEST_ID = 180  # an id is also the name of a signal


class Emitted(Struct, omit_defaults=True):
    """What one step has sent to the client."""

    text: str = ""
    calls: list[ToolCall] = []
    results: list[ToolResult] = []


class Transcript:
    def __init__(self) -> None:
        self.steps: dict[str, Emitted] = {}
        self.calls: dict[str, ToolCall] = {}
        self.results: dict[str, ToolResult] = {}
        self.taken_ids: set[str] = set()

    def add(self, steps: dict[str, Emitted]) -> None:
        self.steps |= steps
        for emitted in steps.values():
            self.calls |= {call.id: call for call in emitted.calls}
            self.results |= {result.id: result for result in emitted.results}
        self.taken_ids.update(self.calls)

    @property
    def texts(self) -> list[str]:
        return [emitted.text for emitted in self.steps.values() if emitted.text]

    @property
    def open_calls(self) -> list[ToolCall]:
        return [call for call in self.calls.values() if call.id not in self.results]

    def is_open(self, call_id: str) -> bool:
        return call_id in self.calls and call_id not in self.results

    def unique_id(self, given: str | None) -> str:
        """Returns the model's id for a call, or a new id if that is invalid or already taken.

        Some models give every call the same id.
        """
        fits = given and len(given) <= _LONGEST_ID and given.isprintable() and "/" not in given
        found = stem = given if given and fits else "call"
        count = len(self.taken_ids)
        while found in self.taken_ids:
            found = f"{stem}_{(count := count + 1)}"
        self.taken_ids.add(found)
        return found

    def messages(self) -> list[Message]:
        """Returns the turn as chat messages, as if it ended now.

        A call that is still open gets a "cancelled" result, since models refuse a call without one.
        """
        found: list[Message] = []
        for emitted in self.steps.values():
            calls = [call_of(call.id, call.name, call.arguments) for call in emitted.calls]
            if emitted.text or calls:
                reply = {"role": "assistant", "content": emitted.text}
                found.append(reply | {"tool_calls": calls} if calls else reply)
            for call in emitted.calls:
                result = self.results.get(call.id)
                found.append(result_of(call.id, as_text(result.output) if result else CANCELLED))
        return found
