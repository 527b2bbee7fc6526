"""The UI message stream, through the npm package `ai`."""

import json
import os
import signal
import subprocess

import pytest

from harness import wait_for
from harness.talking import FOR_CLIENT, ODD, RICH, last_run, part

ASKING = [
    {"step": "ask", "does": ["May I? ", part("ToolCall", "c1", "pay", {}), part("Approval", "c1")]},
    {"signal": "c1"},
]
PAYING = [*ASKING, {"step": "pay", "does": [{"note": "paid"}, part("ToolResult", "c1", "ok")]}]


@pytest.fixture
def node(own_node):
    return own_node('stop = { timeout = "1s" }')


class Chat:
    """One page. Its methods are the commands of js/chat.js."""

    def __init__(self, process):
        self._process = process
        self._updates = map(json.loads, process.stdout)

    def begin(self, command, **fields):
        print(json.dumps([command, fields]), file=self._process.stdin, flush=True)
        return self

    def end(self, command):
        return next(update for update in self._updates if update.get("command") == command)

    def __getattr__(self, command):
        return lambda **fields: self.begin(command, **fields).end(command)

    def wait_for_text(self, text):
        assert any(text_of(update) == text for update in self._updates)
        return self


@pytest.fixture(params=["ai", "ai-6"])
def package(request):
    return request.param


@pytest.fixture
def page(package, node, js):
    """Opens a page with no messages."""
    processes, env = [], os.environ | {"AI_PACKAGE": package}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}

    def start(chat_id="s", worker="talk"):
        command = ["node", "chat.js", f"{node.url}/ai-sdk/{worker}", chat_id]
        processes.append(subprocess.Popen(command, cwd=js, env=env, **pipes))
        return Chat(processes[-1])

    yield start
    for process in processes:
        with process:
            process.kill()


def text_of(message):
    return "".join(part["text"] for part in message.get("parts", ()) if part["type"] == "text")


def texts(chat):
    assert chat["status"] == "ready", chat["error"]
    return [text_of(message) for message in chat["messages"]]


def outline(chat):
    """Of the last message."""
    return [(part["type"], part.get("state")) for part in chat["messages"][-1]["parts"]]


def test_a_chat_and_its_resumption_are_whole_across_a_kill_of_the_worker(node, page):
    odd = "".join(ODD)
    first = page("é 1").begin("send", steps=[*ODD, {"wait": "kill"}, "c"]).wait_for_text(odd)
    second = page("é 1").begin("resume").wait_for_text(odd)
    os.kill(int(node.wait_file("at-kill")), signal.SIGKILL)
    node.touch("kill")
    parts = [{"type": "text", "text": f"{odd}c", "state": "done"}]
    answer = {"id": last_run(node, "é 1")["run"], "role": "assistant", "parts": parts}
    assert first.end("send")["messages"][1:] == second.end("resume")["messages"] == [answer]


def test_every_part_arrives_in_order_and_is_stored_so(page):
    steps = [
        *RICH,
        part("File", "data:,x", "text/plain"),
        part("Data", "bar", 1, "b"),
        "Almost ",
        part("Data", "toast", "hi", None, True),
        "done.",
        part("Data", "bar", 2, "b"),
        {"event": "source", "data": "not one of ours"},
        part("ToolResult", "unknown", 1),
        part("ToolCall", "c9", "find", "{not json"),
        part("ToolResult", "c9", "bad arguments", "error"),
    ]
    chat = page().send(steps=steps)
    answer = chat["messages"][-1]
    for one in answer["parts"]:
        if one["type"] == "reasoning":
            one.pop("id", None)
    call = {"type": "tool-find", "providerExecuted": True}
    sources = [f"https://example.com/{name}" for name in "ab"]
    assert answer["parts"] == [
        {"type": "reasoning", "text": "Let me look.", "state": "done"},
        {"type": "text", "text": "One moment. ", "state": "done"},
        call
        | {"toolCallId": "c1", "state": "output-available"}
        | {"input": {"order": 7}, "output": {"found": True}},
        {"type": "text", "text": "Found it.", "state": "done"},
        {"type": "source-url", "sourceId": sources[0], "url": sources[0], "title": "A"},
        {"type": "source-url", "sourceId": sources[1], "url": sources[1]},
        {"type": "file", "url": "data:,x", "mediaType": "text/plain"},
        {"type": "data-bar", "id": "b", "data": 2},
        {"type": "text", "text": "Almost done.", "state": "done"},
        {"type": "data-source", "data": "not one of ours"},
        {"type": "data-tool_result", "data": {"id": "unknown", "output": 1}},
        call
        | {"toolCallId": "c9", "state": "output-error"}
        | {"input": "{not json", "errorText": "bad arguments"},
    ]
    assert answer["metadata"] == {
        "usage": {"inputTokens": 30, "outputTokens": 5, "totalTokens": 35}
    }
    assert (chat["calls"], chat["data"][:3]) == ([], [1, "hi", 2])
    assert page().load()["messages"] == chat["messages"]


def test_a_voided_step_is_taken_back_in_place_or_else_by_resuming(node, page, package):
    first = {"step": "first", "does": ["kept ", part("Usage", 1, 1)]}
    cut_off = [{"attempt": 1}, part("Usage", 10, 10), {"wait": "seen"}, {"crash": 1}]
    chat = page().begin("send", steps=[first, {"step": "second", "does": cut_off}, "!"])
    chat.wait_for_text("kept attempt 1")
    node.touch("seen")
    end = chat.end("send")
    if package == "ai-6":
        assert "began its answer again" in end["error"]
        end = chat.resume()
    assert texts(end) == ["hello", "kept attempt 2!"]
    assert end["messages"][-1]["metadata"]["usage"]["inputTokens"] == 11


def test_resuming_after_the_end_gives_the_whole_answer_once(node, page):
    chat = page().begin("send", steps=["a", {"wait": "later"}, "b"]).wait_for_text("a")
    assert texts(chat.stop()) == ["hello", "a"]
    node.touch("later")
    wait_for(lambda: last_run(node, "s")["status"] == "done")
    assert texts(chat.resume()) == texts(chat.resume()) == ["hello", "ab"]


def test_a_new_message_replaces_the_run_that_was_left(node, page):
    chat = page().begin("send", steps=["first", {"wait": "never"}]).wait_for_text("first")
    chat.stop()
    chat.begin("send", text="again", steps=["second", {"wait": "later"}]).wait_for_text("second")
    reloaded = page()
    reloaded.load()
    reloaded.begin("resume").wait_for_text("second")
    node.touch("later")
    assert texts(reloaded.end("resume")) == ["hello", "first", "again", "second"]
    assert [run["status"] for run in node.get("talk/s/runs")["runs"]] == ["cancelled", "done"]


def test_a_graceful_restart_breaks_the_connection_so_that_the_page_resumes(node, page):
    chat = page().begin("send", steps=["a", {"wait": "later"}, "b"]).wait_for_text("a")
    node.stop()
    assert chat.end("send")["errorName"] == "TypeError"  # as fetch has it, and no error chunk
    node.touch("later")
    node.start()
    assert texts(chat.resume()) == ["hello", "ab"]


def test_an_approval_goes_on_with_the_same_run_and_message_after_a_restart(node, page):
    chat = page()
    asked = chat.send(steps=PAYING)
    assert outline(asked) == [("text", "done"), ("tool-pay", "approval-requested")]
    assert last_run(node, "s")["status"] == "parked"
    node.stop()
    node.start()
    chat.approve(id="c1", approved=True)
    end = chat.goOn()
    assert texts(end) == ["hello", "May I? c1=True "]
    assert outline(end)[1:] == [
        ("tool-pay", "output-available"),
        ("step-start", None),
        ("text", "done"),
    ]
    assert node.lines("paid") == [run["run"] for run in node.get("talk/s/runs")["runs"]]


def test_a_page_that_was_reloaded_can_refuse_with_a_reason(page):
    denial = [{"signal": "c1:reason"}, part("ToolResult", "c1", "no", "denied")]
    page().send(steps=ASKING + denial)
    chat = page()
    assert outline(chat.load()) == outline(chat.resume())
    chat.approve(id="c1", approved=False, reason="too much")
    end = chat.goOn()
    assert texts(end) == ["hello", "May I? c1=False c1:reason=too much "]
    assert outline(end)[1] == outline(page().load())[1] == ("tool-pay", "output-denied")


def test_an_approval_from_a_second_page_starts_no_second_run(node, page):
    first, second = page(), page()
    first.send(steps=PAYING)
    second.load()
    for chat in (first, second):
        chat.approve(id="c1", approved=True)
        assert texts(chat.goOn()) == ["hello", "May I? c1=True "]
    assert len(node.lines("paid")) == 1
    assert outline(page().resume())[1] == ("tool-pay", "output-available")


def test_text_after_an_approval_comes_once_to_a_page_that_only_loaded_it(page):
    page().send(steps=[ASKING[0], "Meanwhile. ", *ASKING[1:]])
    chat = page()
    chat.load()
    chat.approve(id="c1", approved=True)
    assert texts(chat.goOn()) == ["hello", "May I? Meanwhile. c1=True "]


def test_an_approval_that_is_sent_again_goes_on_from_what_the_page_has(node, page):
    chat = page()
    chat.send(steps=[*ASKING, {"wait": "later"}, "done"])
    chat.approve(id="c1", approved=True)
    chat.begin("goOn").wait_for_text("May I? c1=True ")
    chat.stop()
    node.touch("later")
    wait_for(lambda: last_run(node, "s")["status"] == "done")
    chat.begin("goOn").wait_for_text("May I? c1=True done")


def test_a_clients_tool_after_an_approval_starts_the_next_run(page):
    chat = page()
    chat.send(steps=[*ASKING, FOR_CLIENT[0]])
    chat.approve(id="c1", approved=True)
    chat.goOn()
    chat.output(tool="locate", toolCallId="c2", output="Oslo")
    end = chat.goOn(steps=["In Oslo."])
    assert (texts(end), end["calls"]) == (["hello", "May I? c1=True In Oslo."], ["c2"])


@pytest.mark.parametrize("outcome", ["error", "denied"])
def test_a_refusal_stays_one_through_a_replay_and_a_second_approval(page, outcome):
    again = [part("ToolResult", "c1", "no", outcome), part("ToolCall", "c2", "pay", {})]
    chat = page()
    chat.send(steps=[*ASKING, *again, part("Approval", "c2"), {"signal": "c2"}])
    chat.approve(id="c1", approved=False)
    chat.goOn()
    chat.load(), chat.resume()
    chat.approve(id="c2", approved=True)
    assert texts(chat.goOn()) == ["hello", "May I? c1=False c2=True "]
    chat.send(steps=["next"])
    assert chat.load()["messages"][1]["parts"][1]["state"] == f"output-{outcome}"


def test_an_approval_after_a_stop_is_told_that_it_is_too_late(node, page):
    chat = page()
    chat.send(steps=PAYING)
    node.http.post("/ai-sdk/talk/s/stop")
    chat.approve(id="c1", approved=True)
    assert "too late" in chat.goOn()["error"]


def test_a_chat_that_was_cleared_stays_so(page):
    page().send(text="old", steps=["a"])
    page().send(text="new", steps=["b"])
    assert texts(page().load()) == ["new", "b"]


def test_a_request_can_signal_only_an_approval_that_its_run_asked_for(node):
    run = node.post("talk/s", {"steps": [{"signal": "secret"}]}).json()["run"]
    call = {"type": "tool-x", "toolCallId": "secret", "state": "approval-responded"}
    call["approval"] = {"id": "secret", "approved": True}
    message = {"id": run, "role": "assistant", "parts": [call]}
    node.http.post("/ai-sdk/talk", json={"id": "s", "messages": [message]}).raise_for_status()
    assert "secret=" not in node.http.get(f"/sessions/talk/s/events?run={run}").text


def test_a_clients_tool_and_the_run_after_it_make_one_message(page):
    chat = page()
    assert chat.send(steps=["Where? ", FOR_CLIENT[0]])["calls"] == ["c2"]
    chat.output(tool="locate", toolCallId="c2", output="Oslo")
    end = chat.goOn(steps=["In Oslo."])
    assert texts(end) == ["hello", "Where? In Oslo."]
    reloaded = page()
    assert reloaded.load()["messages"] == end["messages"]
    resumed = reloaded.resume()
    assert (resumed["messages"], resumed["calls"]) == (end["messages"], [])


def test_the_stored_messages_follow_a_page_that_sends_only_its_last(node):
    def say(name, text):
        message = {"id": name, "role": "user", "parts": [{"type": "text", "text": text}]}
        node.http.post("/ai-sdk/talk", json={"id": "s", "message": message, "steps": [f"{text}!"]})
        return list(map(text_of, node.http.get("/ai-sdk/talk/s/messages").json()))

    assert node.http.get("/ai-sdk/talk/s/messages").json() == []
    say("1", "a"), say("2", "b")
    assert say("3", "c") == ["a", "a!", "b", "b!", "c", "c!"]
    assert say("2", "edited") == ["a", "a!", "edited", "edited!"]


def test_a_failure_and_a_refusal_are_the_chats_error(page):
    assert page().send(steps=["a", {"fail": "no thanks"}])["error"] == "no thanks"
    assert page(worker="nobody").send()["error"].startswith("no worker is named")


def test_stop_ends_the_run_and_the_chat_keeps_what_it_has(node, page):
    chat = page().begin("send", steps=["a", {"wait": "never"}]).wait_for_text("a")
    assert node.http.post("/ai-sdk/talk/s/stop").status_code == 204
    assert texts(chat.end("send")) == ["hello", "a"]
    assert last_run(node, "s")["status"] == "cancelled"


def test_hanging_up_does_not_cancel_and_a_result_alone_is_the_answer(node):
    request = {"id": "leaves", "steps": [{"wait": "leaves"}], "result": "just this"}
    with node.http.stream("POST", "/ai-sdk/talk", json=request) as response:
        assert response.headers["x-vercel-ai-ui-message-stream"] == "v1"
    with node.http.stream("GET", "/ai-sdk/talk/leaves/stream") as response:
        node.touch("leaves")
        assert b'"delta":"just this"' in response.read()


def test_requests_are_checked(node):
    assert node.http.get("/ai-sdk/talk/never-used/stream").status_code == 204
    for body in (None, {}, {"id": 1}, {"id": "a/b"}):
        assert node.http.post("/ai-sdk/talk", json=body).status_code == 400
    wrong = {"Authorization": "Bearer wrong"}
    assert node.http.post("/ai-sdk/talk", json={"id": "s"}, headers=wrong).status_code == 401
    assert node.http.get("/ai-sdk/talk/s/stream", headers=wrong).status_code == 401


def test_a_delayed_message_can_not_cancel_the_chats_run(node):
    request = {"id": "later", "steps": ["a"]}
    refused = node.http.post("/ai-sdk/talk?delay=1ms", json=request)
    assert refused.status_code == 400
    assert "if_busy" in refused.text
    assert '"a"' in node.http.post("/ai-sdk/talk?delay=1ms&if_busy=wait", json=request).text
