"""Reads any chat format's request as one list of messages."""

from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from ..errors import Violation
from .requests import AnyMessage, Content, Item, Request, UiPart

#: A message in the form of OpenAI's chat completions, which most model servers accept.
type Message = dict[str, Any]

DENIED = "The user did not approve this call."


def messages(message: Any) -> list[Message]:
    """Returns the conversation in a chat request of any format, a list of messages, or a string.

    Each message has a `role` of system, user, assistant or tool. Its `content` is a string, unless
    it has images or files. Any other input fails the run with `bad_message`.
    """
    if isinstance(message, str):
        return [{"role": "user", "content": message}]
    try:
        fields = {"messages": message} if isinstance(message, list) else message
        request = msgspec.convert(fields, Request)
    except msgspec.ValidationError as error:
        raise Violation("bad_message", f"the message is not a chat request: {error}") from None
    given = request.messages if request.messages is not None else request.message
    if given is None and request.input is None:
        problem = "a chat request needs `messages`, `message` or `input`"
        raise Violation("bad_message", f'{problem}; or send just a string, like "hello"')
    found = [{"role": "system", "content": request.instructions}] if request.instructions else []
    if given is None:
        return found + _from_input(request.input or [])
    if isinstance(given, str):
        return found + messages(given)
    for one in given if isinstance(given, list) else [given]:
        found += [_from_completions(one)] if one.parts is None else _from_ui(one.role, one.parts)
    return found


def as_text(value: Any) -> str:
    """Returns a string unchanged, and any other value as JSON."""
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def _from_completions(message: AnyMessage) -> Message:
    content = message.content
    parts = [_text(content)] if isinstance(content, str) else content or []
    converted = _message(message.role, parts)
    others = ("name", "tool_calls", "tool_call_id")
    return converted | {name: value for name in others if (value := getattr(message, name))}


def _from_ui(role: str, parts: list[UiPart]) -> Iterator[Message]:
    """Converts one AI SDK message, which holds a whole answer with all its calls and results."""
    content: list[Message] = []
    calls: list[UiPart] = []
    for part in [*parts, UiPart("step-start")]:
        if (part.type == "step-start" and (content or calls)) or (part.type == "text" and calls):
            yield from _turn(role, content, calls)
            content, calls = [], []
        if part.type == "text":
            content.append(_text(part.text))
        elif part.type == "file" and role == "user":
            is_image = part.media_type.startswith("image/")
            content.append(_image(part.url) if is_image else _file(part.url, None, part.filename))
        elif part.tool and _ui_output(part) is not None:  # models refuse a call with no result
            calls.append(part)


def _turn(role: str, content: list[Message], calls: list[UiPart]) -> Iterator[Message]:
    made = [call_of(call.tool_call_id, call.tool, call.input or {}) for call in calls]
    yield _message(role, content) | ({"tool_calls": made} if made else {})
    yield from (result_of(call.tool_call_id, _ui_output(call)) for call in calls)


def _ui_output(part: UiPart) -> str | None:
    if part.approval and part.approval.approved is False:
        return f"{DENIED} {part.approval.reason or ''}".strip()
    outputs = {
        "output-available": as_text(part.output),
        "output-error": part.error_text,
        "output-denied": DENIED,
    }
    return outputs.get(part.state)


def _from_input(items: str | list[Item]) -> list[Message]:
    if isinstance(items, str):
        return messages(items)
    found: list[Message] = []
    for item in items:
        if item.type == "message":
            content = item.content or ""
            parts = [_text(content)] if isinstance(content, str) else map(_from_content, content)
            found.append(_message(item.role, parts))
        elif item.type == "function_call_output":
            output = item.output or ""
            parts = [_text(output)] if isinstance(output, str) else map(_from_content, output)
            found.append(_message("tool", parts) | {"tool_call_id": item.call_id})
        elif item.type != "reasoning":
            if not found or found[-1]["role"] != "assistant":
                found.append(_message("assistant", []))
            call_id = item.call_id or item.id or ""
            found[-1].setdefault("tool_calls", []).append(
                call_of(call_id, item.name, item.arguments)
            )
            if item.type == "mcp_call":  # the server made this call, so the item has the result too
                error = item.error.get("content") if isinstance(item.error, dict) else item.error
                found.append(result_of(call_id, error or item.output or ""))
    return found


def _from_content(part: Content) -> Message:
    if part.type == "input_image" and part.image_url:
        return _image(part.image_url)
    if part.type in ("input_image", "input_file"):
        return _file(part.file_data or part.file_url, part.file_id, part.filename)
    return _text(part.text or part.refusal)


def _message(role: str, parts: Iterable[Message]) -> Message:
    content = list(parts)
    is_text = all(part.get("type") == "text" for part in content)
    return {
        "role": "system" if role == "developer" else role,
        "content": "".join(as_text(part.get("text", "")) for part in content)
        if is_text
        else content,
    }


def _text(text: str) -> Message:
    return {"type": "text", "text": text}


def _image(url: str) -> Message:
    return {"type": "image_url", "image_url": {"url": url}}


def _file(data: str | None, file_id: str | None, name: str | None) -> Message:
    fields = {"file_data": data, "file_id": file_id, "filename": name}
    return {"type": "file", "file": {key: value for key, value in fields.items() if value}}


def call_of(call_id: str, name: str | None, arguments: Any) -> Message:
    function = {"name": name, "arguments": as_text(arguments)}
    return {"id": call_id, "type": "function", "function": function}


def result_of(call_id: str, output: Any) -> Message:
    return {"role": "tool", "tool_call_id": call_id, "content": as_text(output)}
