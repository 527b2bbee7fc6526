"""The chat formats' requests, through a real node: the right conversation, or a clear refusal."""

import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.damage import altered, examples
from supervisord_lite.runtime import chat

WORDS = st.text(min_size=1, max_size=8)
# Who speaks, what they say, and the arguments and output of each call that they make.
CALLS = st.lists(st.tuples(st.dictionaries(WORDS, WORDS, max_size=1), WORDS), max_size=2)
TURNS = st.lists(
    st.tuples(st.sampled_from(["system", "user"]), WORDS, st.just([]))
    | st.tuples(st.just("assistant"), WORDS, CALLS),
    min_size=1,
    max_size=3,
)
_chats = itertools.count()


def compact(value):
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def as_completions(turns):
    messages = []
    for role, text, calls in turns:
        messages.append(said := {"role": role, "content": text})
        for n, (arguments, output) in enumerate(calls):
            function = {"name": "find", "arguments": compact(arguments)}
            call = {"id": f"c{n}", "type": "function", "function": function}
            said.setdefault("tool_calls", []).append(call)
            messages.append({"role": "tool", "tool_call_id": f"c{n}", "content": output})
    return {"model": "echo", "messages": messages, "stream": False, "n": 1, "modalities": ["text"]}


def as_responses(turns):
    items = []
    for role, text, calls in turns:
        items.append({"role": role, "content": [{"type": "input_text", "text": text}]})
        for n, (arguments, _) in enumerate(calls):
            function = {"name": "find", "arguments": compact(arguments)}
            items.append({"type": "function_call", "call_id": f"c{n}", **function})
        for n, (_, output) in enumerate(calls):
            items.append({"type": "function_call_output", "call_id": f"c{n}", "output": output})
    return {"model": "echo", "input": items, "metadata": {"a": "b"}, "tools": [], "text": None}


def as_ai_sdk(turns):
    messages = []
    for number, (role, text, calls) in enumerate(turns):
        parts = [{"type": "text", "text": text}]
        for n, (arguments, output) in enumerate(calls):
            call = {"type": "tool-find", "toolCallId": f"c{n}", "state": "output-available"}
            parts.append(call | {"input": arguments, "output": output})
        messages.append({"id": f"m{number}", "role": role, "parts": parts})
    return {"id": f"chat-{next(_chats)}", "messages": messages, "trigger": "submit-message"}


def post(node, path, request):
    return node.http.post(path, content=json.dumps(request))


def text_of_chunks(response):
    chunks = [json.loads(line[6:]) for line in response.text.split("\n") if line[:7] == "data: {"]
    assert response.text.endswith("data: [DONE]\n\n")
    return "".join(chunk["delta"] for chunk in chunks if chunk["type"] == "text-delta")


def is_refused(response):
    """Fails unless it is a success, or a refusal that blames the request and says why."""
    assert response.status_code in (200, 204, 400, 404, 422), response.text
    if response.is_client_error:
        is_json = "json" in response.headers["content-type"]
        message = response.json()["error"]["message"] if is_json else response.text
        assert len(message.split()) > 2 and "crash" not in message, message
    return response.is_client_error


@pytest.fixture(scope="module")
def earlier(node):
    """A response that later requests can refer to."""
    return post(node, "/v1/responses", {"model": "echo", "input": "hello"}).json()


@examples(0.2)
@given(turns=TURNS)
def test_a_conversation_reaches_the_handler_the_same_in_every_format(node, turns):
    completion = post(node, "/v1/chat/completions", as_completions(turns)).json()
    response = post(node, "/v1/responses", as_responses(turns)).json()
    texts = [
        completion["choices"][0]["message"]["content"],
        response["output"][0]["content"][0]["text"],
        text_of_chunks(post(node, "/ai-sdk/echo", as_ai_sdk(turns))),
    ]
    assert list(map(json.loads, texts)) == [as_completions(turns)["messages"]] * 3


@examples(0.6)
@given(request=altered(TURNS.map(as_completions)))
def test_a_spoiled_completion_is_answered_or_refused(node, request):
    response = post(node, "/v1/chat/completions", request)
    if not is_refused(response) and not request.get("stream"):
        said = response.json()["choices"][0]["message"]["content"]
        assert json.loads(said) == chat.messages(request)


@examples(0.6)
@given(data=st.data())
def test_a_spoiled_response_is_refused_or_can_be_retrieved_and_continued(node, earlier, data):
    def with_references(turns):
        request = as_responses(turns) | {"previous_response_id": earlier["id"]}
        request["input"].append({"type": "item_reference", "id": earlier["output"][0]["id"]})
        return request

    response = post(node, "/v1/responses", data.draw(altered(TURNS.map(with_references))))
    if not is_refused(response):
        name = response.json()["id"]
        assert node.http.get(f"/v1/responses/{name}").json() == response.json()
        follower = {"model": "echo", "input": "more", "previous_response_id": name}
        assert not is_refused(post(node, "/v1/responses", follower))


@examples(0.6)
@given(data=st.data())
def test_a_spoiled_chat_is_refused_or_can_be_resumed_and_listed(node, data):
    def with_an_approval(turns):
        request = as_ai_sdk(turns) | {"id": "replaced below", "messageId": "last"}
        approval = {"id": "a", "approved": True, "reason": "fine"}
        part = {"type": "tool-pay", "toolCallId": "a", "state": "approval-responded"}
        last = {"id": "last", "role": "assistant", "parts": [part | {"approval": approval}]}
        request["messages"].append(last | {"metadata": {"run": "r", "cursor": 1}})
        return request

    request = data.draw(altered(TURNS.map(with_an_approval)))
    name = f"spoiled-{next(_chats)}"
    if isinstance(request, dict) and request.get("id") == "replaced below":
        request["id"] = name
    if not is_refused(response := post(node, "/ai-sdk/echo", request)):
        said = text_of_chunks(response)
        assert not said or json.loads(said) == chat.messages(request)
    for route in "stream", "messages":
        assert node.http.get(f"/ai-sdk/echo/{name}/{route}").status_code in (200, 204)
