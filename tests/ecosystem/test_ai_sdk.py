"""The UI message stream, through the npm package `ai`."""

import json
import os
import signal
import subprocess

import pytest


@pytest.fixture
def node(own_node):
    return own_node()


class Chat:
    def __init__(self, process):
        self._updates = map(json.loads, process.stdout)

    def wait_for_text(self, text):
        assert any(text_of(update) == text for update in self._updates)

    def end(self):
        *_, last = self._updates
        return last


@pytest.fixture(params=["ai", "ai-6"])
def chat(request, node, js):
    """Sends a request or, given none, resumes. Once with the latest `ai`, and once with 6."""
    processes, env = [], os.environ | {"AI_PACKAGE": request.param}

    def start(chat_id, request=None, worker="talk"):
        command = ["node", "chat.js", f"{node.url}/ai-sdk/{worker}", chat_id]
        command += [json.dumps(request)] if request else []
        processes.append(subprocess.Popen(command, cwd=js, env=env, stdout=subprocess.PIPE))
        return Chat(processes[-1])

    yield start
    for process in processes:
        with process:
            process.kill()


def text_of(message):
    return "".join(part.get("text", "") for part in message.get("parts", ()))


def test_a_chat_and_its_resumption_are_whole_across_a_kill_of_the_worker(node, chat):
    odd = "\r\n\ndata: [DONE]\n\n\u2028%b"
    steps = ["a", {"event": "progress", "data": [1]}, odd, {"wait": "kill"}, "c"]
    first = chat("é 1", {"steps": steps})
    first.wait_for_text(f"a{odd}")
    second = chat("é 1")
    second.wait_for_text(f"a{odd}")
    os.kill(int(node.wait_file("at-kill")), signal.SIGKILL)
    node.touch("kill")
    parts = [
        {"type": "text", "text": f"a{odd}c", "state": "done"},
        {"type": "data-progress", "data": [1]},
    ]
    ends = first.end(), second.end()
    [run] = node.get("talk/é 1/runs")["runs"]
    answer = {"id": run["run"], "role": "assistant", "parts": parts}
    assert ends == ({"status": "ready", "answers": [answer]},) * 2
    assert chat("é 1").end() == {"status": "ready", "answers": []}


def test_a_rewind_is_an_error_and_a_resumption_leaves_out_what_it_voided(node, chat):
    request = {"rewind": True, "steps": [{"attempt": 1}, {"crash": 1}, {"wait": "rewound"}, "!"]}
    assert "began its answer again" in chat("rewound", request).end()["error"]
    resumed = chat("rewound")
    resumed.wait_for_text("attempt 2")
    node.touch("rewound")
    assert [text_of(answer) for answer in resumed.end()["answers"]] == ["attempt 2!"]


def test_a_failure_and_a_refusal_are_the_chats_error(chat):
    failed = chat("fails", {"steps": ["a", {"fail": "no thanks"}]})
    refused = chat("s", {"steps": []}, worker="nobody")
    assert failed.end()["error"] == "no thanks"
    assert refused.end()["error"].startswith("no worker is named")


def test_a_cancel_ends_the_chat_with_what_it_has(node, chat):
    stopped = chat("stopped", {"steps": ["a", {"wait": "never"}]})
    stopped.wait_for_text("a")
    node.http.post("/sessions/talk/stopped/cancel")
    end = stopped.end()
    assert (end["status"], text_of(end["answers"][0])) == ("ready", "a")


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
