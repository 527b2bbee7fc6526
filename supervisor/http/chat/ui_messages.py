"""The AI SDK's messages: those in a request, and the one that a client builds from chunks."""

from contextlib import suppress
from typing import Any

from msgspec import Raw, Struct, ValidationError, convert, json

from supervisord_lite.runtime.chat.requests import UiApproval
from supervisord_lite.runtime.chat.requests import UiPart as _CheckedPart

from .ui_chunks import UiPart


class UiMessage(Struct, omit_defaults=True):
    id: str
    role: str
    parts: list[UiPart]
    metadata: Any = None

    def answers(self) -> list[UiApproval]:
        """Returns the user's approval answers for the tool calls that have no outcome yet.

        Raises ValidationError if a part is malformed.
        """
        parts = convert(self.parts, list[_CheckedPart])
        given = (part.approval for part in parts if part.state == "approval-responded")
        return [answer for answer in given if answer and answer.approved is not None]

    def settle_approvals(self) -> None:
        """Makes each finished tool call's `approval` consistent with the call's outcome.

        A stream can't tell version 6 of the `ai` package how an approval was answered, but that
        version requires the answer in a stored message.
        """
        for part in self.parts:
            approval, state = part.get("approval"), part.get("state")
            if isinstance(approval, dict) and "approved" in approval:
                continue
            if state == "output-denied":
                part["approval"] = {"id": part.get("toolCallId"), "approved": False}
            elif state in ("output-available", "output-error"):
                part.pop("approval", None)

    def noted[T](self, name: str, kind: type[T]) -> T | None:
        """Returns a value that a stream put in the message's metadata, if it has that type."""
        value = self.metadata.get(name) if isinstance(self.metadata, dict) else None
        return value if isinstance(value, kind) else None


class _Request(Struct, rename="camel"):
    messages: list[Raw] = []
    message: Raw = Raw()  # used by a page that sends only its last message
    message_id: str | None = None

    @property
    def given(self) -> list[Raw]:
        return self.messages or [self.message] * bool(self.message)


def messages_in(request: bytes) -> tuple[list[UiMessage], bool]:
    """Returns a request's messages, and whether they are the whole chat.

    A request of any other shape has no messages.
    """
    try:
        fields = json.decode(request, type=_Request)
        return [json.decode(one, type=UiMessage) for one in fields.given], bool(fields.messages)
    except ValidationError:
        return [], False


def continued_by(request: bytes) -> UiMessage | None:
    """Returns the assistant's message that this request continues, or None if it starts one."""
    with suppress(ValidationError):
        fields = json.decode(request, type=_Request)
        for one in reversed(fields.given if fields.message_id else fields.given[-1:]):
            message = json.decode(one, type=UiMessage)
            if message.role == "assistant" and fields.message_id in (None, message.id):
                message.answers()
                return message
    return None


def built_from(stream: bytes, message: UiMessage) -> UiMessage:
    """Applies a stream's chunks to the message as a client would, and returns the message."""
    parts, pieces = message.parts, list[str]()
    known = {name: part for part in parts if (name := _name_of(part))}
    for line in stream.split(b"\n\n"):
        if not line.startswith(b"data: {"):
            continue
        chunk = json.decode(line.removeprefix(b"data: "))
        kind, _, stage = chunk["type"].partition("-")
        if chunk["type"] == "start-step":
            parts.append({"type": "step-start"})
        elif kind in ("text", "reasoning") and stage == "delta":
            pieces.append(chunk["delta"])
        elif kind in ("text", "reasoning") and stage == "end":
            parts.append({"type": kind, "text": "".join(pieces), "state": "done"})
            pieces = []
        elif kind in ("tool", "data", "source", "file") and not chunk.get("transient"):
            fields, name = (
                _fields_of_call(stage, chunk) if kind == "tool" else chunk,
                _name_of(chunk),
            )
            if name in known and stage != "input-available":
                known[name].update(fields)
            else:
                parts.append(fields)
                known |= {name: fields} if name else {}
        if noted := chunk.get("messageMetadata"):
            message.metadata = (
                message.metadata if isinstance(message.metadata, dict) else {}
            ) | noted
    return message


def _name_of(part: UiPart) -> str | None:
    """Returns the key by which a later chunk can update this part, or None if none can."""
    if "toolCallId" in part:
        return f"tool {part['toolCallId']}"
    return f"{part['type']} {part['id']}" if "id" in part else None


def _fields_of_call(stage: str, chunk: dict[str, Any]) -> UiPart:
    if stage == "approval-request":
        return {"state": "approval-requested", "approval": {"id": chunk["approvalId"]}}
    fields = {name: value for name, value in chunk.items() if name not in ("type", "toolName")}
    kind = {"type": f"tool-{chunk['toolName']}"} if "toolName" in chunk else {}
    return kind | fields | {"state": stage}
