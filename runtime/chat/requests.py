"""The fields of each chat format's request that hold the conversation. Others are ignored."""

from typing import Any, Literal

from msgspec import Struct

type Role = Literal["system", "developer", "user", "assistant", "tool", "function"]


class UiApproval(Struct):
    id: str
    approved: bool | None = None
    reason: str | None = None


class UiPart(Struct, rename="camel", omit_defaults=True):
    """A part of an AI SDK message. Its type is "tool-NAME" for a tool, and "data-NAME" for data."""

    type: str
    text: str = ""
    url: str = ""
    media_type: str = ""
    filename: str | None = None
    tool_call_id: str = ""
    tool_name: str = ""
    state: str = ""
    input: Any = None
    output: Any = None
    error_text: str = ""
    approval: UiApproval | None = None

    @property
    def tool(self) -> str | None:
        """The tool's name, if this part is a tool call."""
        if self.type == "dynamic-tool":
            return self.tool_name
        return self.type.removeprefix("tool-") if self.type.startswith("tool-") else None


class AnyMessage(Struct):
    """A message of the AI SDK, which has `parts`, or of chat completions, which has `content`."""

    role: Role
    parts: list[UiPart] | None = None
    content: str | list[dict[str, Any]] | None = None
    name: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    tool_call_id: str | None = None


class Content(Struct):
    """A part of an item of the Responses format."""

    type: Literal[
        "input_text", "output_text", "reasoning_text", "refusal", "input_image", "input_file"
    ]
    text: str = ""
    refusal: str = ""
    image_url: str | None = None
    file_id: str | None = None
    file_data: str | None = None
    file_url: str | None = None
    filename: str | None = None


class Item(Struct):
    """An input item of OpenAI's Responses format."""

    type: Literal["message", "function_call", "function_call_output", "mcp_call", "reasoning"] = (
        "message"
    )
    id: str | None = None
    role: Role = "user"
    content: str | list[Content] | None = None
    call_id: str = ""
    name: str | None = None
    arguments: str = ""
    output: str | list[Content] | None = None
    error: Any = None


class Request(Struct):
    messages: list[AnyMessage] | None = None
    message: AnyMessage | str | None = None  # from a page that sends only its newest message
    input: str | list[Item] | None = None
    instructions: str | None = None
