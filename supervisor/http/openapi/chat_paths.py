"""Describes the routes of the chat formats.

OpenAI and Vercel define the bodies, so only the fields that the node reads or sets are listed.
"""

from functools import partial

from .notation import (
    JSON,
    SSE,
    Operation,
    anything,
    array,
    boolean,
    choice,
    header,
    integer,
    open_record,
    or_null,
    query,
    record,
    reply,
    text,
)
from .paths import TERMS

_openai = partial(Operation, errors="OpenAIError")
_ai_sdk = partial(Operation, errors="text")

_SENDING = (header("X-Session-Id", text("The session. Without it, the request is a job")), *TERMS)
_REFUSALS = (404, 422, 429)
_HEADERS = {"X_Run_Id": text(), "X_Session_Id": text("Percent-encoded")}
_OBJECTS = array({"type": "object"})
_WORKER = {"model": text("The worker")}
_STREAM = {"stream": or_null(boolean())}

_MODEL = record(
    {
        "id": text("The worker"),
        "object": choice(["model"]),
        "created": integer(),
        "owned_by": text(),
    }
)
_COMPLETION = open_record(
    {"id": text(), "object": choice(["chat.completion"]), **_WORKER, "choices": _OBJECTS}
)
_RESPONSE = open_record(
    {
        "id": text("`resp_`, and then the run's id"),
        "object": choice(["response"]),
        **_WORKER,
        "status": choice(("queued", "in_progress", "completed", "failed", "cancelled")),
        "output": _OBJECTS,
    }
)
_RESPONSE_OR_STREAM = reply(
    "The response or, with `stream`, its events", _RESPONSE, other={SSE: text()}, **_HEADERS
)

OPENAI = [
    _openai(
        "GET /v1/models",
        "listModels",
        "send",
        "List the workers that take chat requests",
        {200: reply("The list", record({"object": choice(["list"]), "data": array(_MODEL)}))},
    ),
    _openai(
        "GET /v1/models/{model}",
        "getModel",
        "send",
        "Describe a worker that takes chat requests",
        {200: reply("The worker", _MODEL)},
        [404],
    ),
    _openai(
        "POST /v1/chat/completions",
        "createChatCompletion",
        "send",
        "Send a request in the format of chat completions",
        {
            200: reply(
                "The answer or, with `stream`, its chunks",
                _COMPLETION,
                other={SSE: text()},
                **_HEADERS,
            )
        },
        _REFUSALS,
        _SENDING,
        {JSON: open_record(_WORKER, {"messages": _OBJECTS, **_STREAM})},
    ),
    _openai(
        "POST /v1/responses",
        "createResponse",
        "send",
        "Send a request in the Responses format",
        {200: _RESPONSE_OR_STREAM},
        _REFUSALS,
        _SENDING,
        {
            JSON: open_record(
                _WORKER,
                {
                    "input": {"anyOf": [text(), _OBJECTS]},
                    **_STREAM,
                    "background": or_null(boolean("The run goes on without its client")),
                    "store": or_null(boolean("False hides the response from these routes")),
                    "previous_response_id": or_null(
                        text("A response whose conversation is put at the start of `input`")
                    ),
                },
            )
        },
    ),
    _openai(
        "GET /v1/responses/{id}",
        "getResponse",
        "read",
        "Retrieve a response, or resume its stream",
        {200: _RESPONSE_OR_STREAM},
        [404, 410],
        [query("stream", boolean()), query("starting_after", integer("A `sequence_number`"))],
    ),
    _openai(
        "POST /v1/responses/{id}/cancel",
        "cancelResponse",
        "send",
        "Cancel a response",
        {200: reply("The response, once it has ended", _RESPONSE, **_HEADERS)},
        [404, 410],
    ),
    _openai(
        "DELETE /v1/responses/{id}",
        "deleteResponse",
        "control",
        "Erase a response that was sent with no `X-Session-Id`",
        {
            200: reply(
                "The response is deleted",
                record({"id": text(), "object": text(), "deleted": boolean()}),
            )
        },
        [404, 422],
    ),
]

_UI_MESSAGES = array(
    open_record({"id": text(), "role": text(), "parts": _OBJECTS}, {"metadata": anything()})
)
_UI_STREAM = reply("The answer, as a UI message stream", other={SSE: text()}, X_Run_Id=text())

AI_SDK = [
    _ai_sdk(
        "POST /ai-sdk/{worker}",
        "sendChat",
        "send",
        "Send a chat's messages, or the answers to its approvals",
        {200: _UI_STREAM},
        _REFUSALS,
        TERMS,
        {JSON: open_record({"id": text("The session")}, {"messages": _UI_MESSAGES})},
        "Here `if_busy` defaults to `cancel`.",
    ),
    _ai_sdk(
        "GET /ai-sdk/{worker}/{chat}/stream",
        "resumeChat",
        "read",
        "Replay the chat's latest run from its start, even if it has ended",
        {200: _UI_STREAM, 204: reply("The chat has no run")},
        [404, 410],
    ),
    _ai_sdk(
        "GET /ai-sdk/{worker}/{chat}/messages",
        "listChatMessages",
        "read",
        "Read the chat's messages, for a page that has just loaded",
        {200: reply("The messages, oldest first", _UI_MESSAGES)},
        [404, 413],
    ),
    _ai_sdk(
        "POST /ai-sdk/{worker}/{chat}/stop",
        "stopChat",
        "send",
        "Cancel the chat's run",
        {204: reply("The run is cancelled, or the chat had no open run")},
        [404],
    ),
]
