"""What a chat handler may yield beside text. Each is logged as an object with these fields."""

from typing import Any, Literal

from ..events import NamedValue


class Reasoning(NamedValue):
    """A piece of the model's thinking."""

    event_name = "reasoning"
    text: str


class ToolCall(NamedValue):
    """A call of a tool. `arguments` is an object, or its JSON text.

    With `for_client`, the client is to run the tool.
    """

    event_name = "tool_call"
    id: str
    name: str
    arguments: Any
    for_client: bool = False


class ToolResult(NamedValue, omit_defaults=True):
    """The result of the tool call with that id."""

    event_name = "tool_result"
    id: str
    output: Any
    outcome: Literal["success", "error", "denied"] = "success"


class Approval(NamedValue):
    """Asks the user to approve the call with that id. `ctx.wait(id)` then gives True or False."""

    event_name = "approval"
    id: str

    @property
    def reason_signal(self) -> str:
        """The name of the signal for the user's reason, if any. It is sent before the answer."""
        return f"{self.id}:reason"


class Source(NamedValue):
    """A page that the answer draws on."""

    event_name = "source"
    url: str
    title: str | None = None


class File(NamedValue):
    """An image or another file in the answer. The URL may be a `data:` one."""

    event_name = "file"
    url: str
    media_type: str


class Data(NamedValue):
    """A value for the web page, which replaces any earlier one with the same name and id.

    The page does not keep a `transient` value in its messages.
    """

    event_name = "data"
    name: str
    data: Any
    id: str | None = None
    transient: bool = False


class Usage(NamedValue):
    """The tokens that one model request used. The usages of a run are added up."""

    event_name = "usage"
    input_tokens: int
    output_tokens: int


type Part = Reasoning | ToolCall | ToolResult | Approval | Source | File | Data | Usage

BY_EVENT_NAME: frozendict[str, type[Part]] = frozendict(
    {kind.event_name: kind for kind in Part.__value__.__args__}
)
