"""Agents on real nodes, which are really killed."""

import contextlib
import json
import os
import re
import signal

import openai
import psutil
import pytest

from harness import Node, shown, wait_for
from harness.node import TOKEN
from harness.turns import completions, having, look_up, outcomes, page, pay, said, script, text


@pytest.fixture(scope="module")
def shared_node(framework, model_server, tmp_path_factory):
    """One for all of a framework's tests, since a framework takes seconds to import."""
    config = f"""
        [worker.w]
        handler = "shop.{framework}:all_of_them"
        restart = {{ max_restarts = "unlimited", backoff.initial = 0 }}

        [worker.supplier]
        handler = "shop:supplier"
    """
    node = Node(tmp_path_factory.mktemp(framework), config, env=model_server.env)
    with contextlib.closing(node):
        yield node.start()
    assert "never retrieved" not in node.log


@pytest.fixture
def node(shared_node):
    (shared_node.folder / "calls").unlink(missing_ok=True)
    yield shared_node
    print(shared_node.log[-4000:])


def pid_of(node):
    def running():
        rows = node.rows().items()
        return [row["pid"] for path, row in rows if path.startswith("/w/") and row.get("pid")]

    return wait_for(running)[0]


def kill_worker(node):
    os.kill(pid_of(node), signal.SIGKILL)


def kill_node(node):
    node.kill()
    node.start(ready=False)


def finished(node, session, run):
    node.wait_run(session, run, "done")
    events = list(node.events(session, run=run))
    return shown(events), events[-1].data


def wait_for_one_of_two_tools(node, session, run):
    """Until the look-up of tea is stored, while that of jam has stalled."""

    def is_stored():
        steps = node.get(f"{session}/runs/{run}")["steps"]
        return any(step["name"].startswith("tool") and step["status"] == "done" for step in steps)

    wait_for(lambda: "look_up jam" in node.lines("calls") and is_stored())


def test_an_agent_is_preloaded_with_no_setting(node):
    *_, template = wait_for(lambda: re.findall(r"w has its libraries .*pid (\d+)", node.log))
    assert "supplier has its libraries" not in node.log
    killed = pid_of(node)
    os.kill(killed, signal.SIGKILL)
    row = node.wait_row(
        "/w/processes/0", state="running", pid=lambda pid: pid not in (None, killed)
    )
    assert psutil.Process(row["pid"]).ppid() == int(template)


@pytest.mark.parametrize("kill", [kill_worker, kill_node])
def test_a_kill_in_each_request_and_call_repeats_only_that_one(node, models, kill):
    session, answer = f"w/{kill.__name__}", "We have both of them."
    models.stall.update([0, 1])
    node.touch("stall-jam")
    run = node.send(session, script({"calls": [look_up("tea"), look_up("jam")]}, answer))

    wait_for(lambda: models.indexes() == [0])
    kill(node)
    wait_for_one_of_two_tools(node, session, run)
    kill(node)
    next(event for event in node.events(session) if event.event == "token")
    kill(node)

    seen, result = finished(node, session, run)
    assert text(seen) == result == answer
    assert models.indexes() == [0, 0, 1, 1]
    assert sorted(node.lines("calls")) == ["look_up jam", "look_up jam", "look_up tea"]
    assert {len(having(field, seen)) for field in ("arguments", "output", "input_tokens")} == {2}


def test_an_approval_waits_with_no_process_outlasts_a_restart_and_pays_once(node, models):
    message = script(look_up("tea"), pay(5), "Settled.")
    runs = {session: node.send(session, message) for session in ("w/yes", "w/no")}
    for session, run in runs.items():
        node.wait_run(session, run, "parked")
    kill_node(node)
    node.signal("w/yes", "p1", True)
    node.signal("w/no", "p1:reason", "too dear")
    node.signal("w/no", "p1", False)
    for session, outcome in (("w/yes", "success"), ("w/no", "denied")):
        seen, result = finished(node, session, runs[session])
        assert (text(seen), result, outcomes(seen)["p1"]) == ("Settled.", "Settled.", outcome)
        assert seen.count({"id": "p1"}) == 1
    assert node.lines("calls") == ["look_up tea", "look_up tea", "pay 5"]
    assert sorted(models.indexes()) == [0, 0, 1, 1, 2, 2]
    assert "too dear" in having("output", seen)[-1]["output"]


@pytest.mark.parametrize("answer", [True, False])
def test_an_approval_holds_through_a_deploy_that_no_longer_asks_for_one(node, models, answer):
    def wait_until_parked_for(call):
        wait_for(lambda: node.get(f"w/deploy/runs/{run}")["waiting_for"] == f"signal:{call}")

    (node.folder / "deployed").unlink(missing_ok=True)
    first, second = f"first-{answer}", f"second-{answer}"
    run = node.send("w/deploy", script(pay(5, first), pay(6, second), "Settled."))
    node.signal("w/deploy", first, True)
    wait_until_parked_for(second)
    node.touch("deployed")
    node.signal("w/deploy", second, answer)
    seen, result = finished(node, "w/deploy", run)
    assert (result, models.indexes()) == ("Settled.", [0, 1, 2])
    assert node.lines("calls") == ["pay 5", "pay 6"][: 1 + answer]
    assert outcomes(seen) == {first: "success", second: "success" if answer else "denied"}
    assert len(having("output", seen)) == 2


def test_the_retry_of_a_dead_letter_takes_its_turn_up_again(node, models):
    message = script(pay(5), ("key", {}), "Settled.")
    node.ask("w/late", "hello")
    dead = node.send("w/late", message, timeout="3s")
    node.wait_run("w/late", dead, "failed")
    retry = node.http.post(f"/runs/{dead}/retry").json()["run"]
    node.signal("w/late", "p1", True)
    assert finished(node, "w/late", retry)[1] == "Settled."
    assert said(models.requests[-1], "user") == ["hello", message]
    paid, key = said(models.requests[-1], "tool")
    assert (paid, key.partition(":")[0]) == ("paid 5", dead)


def test_after_a_hand_off_tools_wait_and_ask_through_a_kill(node, models, shop):
    calls = [("whoami", {}), ("order", {"item": "tea"}), ("consult", {"question": "why"})]
    run = node.send("w/team", message := script(*shop.HAND_OFF, {"calls": calls}, "So be it."))
    wait_for(
        lambda: (
            node.get(f"w/team/runs/{run}")["status"] == "parked" and len(node.lines("calls")) == 2
        )
    )
    kill_node(node)
    node.signal("w/team", "advice", "because")

    seen, result = finished(node, "w/team", run)
    assert text(seen) == result == "So be it."
    assert said(models.requests[-1], "tool")[-3:] == [
        "user of team",
        "tea is on its way",
        "because",
    ]
    assert sorted(node.lines("calls")) == ["consult why", "supply tea"]
    asked = [request[:2] for request in models.requests]
    assert len(asked) == len(set(asked))
    assert node.ask("w/team", "next") == "You said next"
    assert said(models.requests[-1], "user") == [message, "next"]


def test_structured_output_is_shown_once_through_a_kill(node, models, shop):
    models.stall.add(1)
    run = node.send("w/structured", script(look_up("tea"), shop.RECEIPT))
    wait_for(lambda: models.indexes() == [0, 1])
    kill_worker(node)
    seen, result = finished(node, "w/structured", run)
    assert json.loads(text(seen)) == result == {"cents": 5}
    assert (models.indexes(), node.lines("calls")) == ([0, 1, 1], ["look_up tea"])


def test_a_conversation_goes_on_and_is_taken_back(node, models):
    first = script(look_up("tea"), "We have tea.")
    again = {"message": "b", "trigger": "regenerate-message"}
    for message, asked in [
        (first, []),
        ("b", ["b"]),
        (again, ["b"]),
        (page(first, "x", "c"), ["c"]),
    ]:
        node.ask("w/talk", message)
        assert said(models.requests[-1], "user") == [first, *asked]
        assert said(models.requests[-1], "tool") == ["tea is in stock"]


def test_the_openai_client_talks_to_it_and_is_refused_its_own_tools(node, models):
    message = script(look_up("tea"), "We have tea.")
    with openai.OpenAI(base_url=f"{node.url}/v1", api_key=TOKEN) as client:
        first = client.responses.create(model="w", input=message)
        assert (first.output_text, first.usage.output_tokens) == ("We have tea.", 6)
        second = client.responses.create(model="w", input="b", previous_response_id=first.id)
        assert second.output_text == "You said b"
        assert said(models.requests[-1], "tool") == ["tea is in stock"]

        tools = [{"type": "function", "function": {"name": "theirs"}}]
        with pytest.raises(openai.APIStatusError, match="`tools`") as refused:
            client.chat.completions.create(model="w", tools=tools, **completions("a"))
    assert (refused.value.status_code // 100, len(models.requests)) == (4, 3)


def test_a_page_on_the_ai_sdk_approves_a_call(node):
    def chunks(messages):
        response = node.http.post("/ai-sdk/w", json={"id": "page", "messages": messages})
        return list(map(json.loads, re.findall(r"^data: (\{.*)", response.text, re.M)))

    [asked] = page(script(pay(5), "Paid."))["messages"]
    assert "tool-approval-request" in [chunk["type"] for chunk in chunks([asked | {"id": "u"}])]
    messages = node.http.get("/ai-sdk/w/page/messages").json()
    [call] = having("approval", messages[-1]["parts"])
    call["state"], call["approval"]["approved"] = "approval-responded", True
    assert "".join(chunk.get("delta", "") for chunk in chunks(messages)) == "Paid."
    assert node.lines("calls") == ["pay 5"]


def test_a_429_waits_as_long_as_it_is_told_in_the_same_process(node, models):
    pid, busy = pid_of(node), {"errors": [(429, {"Retry-After": "0.6"})], "text": "At last."}
    run = node.send("w/busy", script(look_up("tea"), busy))
    assert finished(node, "w/busy", run)[1] == "At last."
    _, refused, again = models.requests
    assert again.at - refused.at >= 0.6
    assert (pid_of(node), node.lines("calls")) == (pid, ["look_up tea"])


def test_a_400_fails_at_once_and_leaves_the_conversation_as_it_was(node, models):
    response = node.post("w/bad", script(look_up("tea"), {"errors": [(400, {})]}), wait=1)
    assert (response.status_code, "HTTP 400" in response.text) == (422, True)
    assert "scripted 400" not in response.text
    [run] = node.get("w/bad/runs")["runs"]
    assert "scripted 400" in node.cli("runs", "show", run["run"]).stdout
    assert (models.indexes(), node.lines("calls")) == ([0, 1], ["look_up tea"])
    assert node.ask("w/bad", "hello") == "You said hello"
    assert said(models.requests[-1], "user") == ["hello"]


@pytest.mark.parametrize("where", ["tool", "thread", "approval"])
def test_a_cancel_keeps_the_message_and_the_tool_that_had_finished(node, models, where):
    session = f"w/cancel-{where}"
    if where == "tool":
        node.touch("stall-jam")
        run = node.send(session, message := script({"calls": [look_up("tea"), look_up("jam")]}))
        wait_for_one_of_two_tools(node, session, run)
    elif where == "thread":
        run = node.send(session, message := script(look_up("tea"), ("count", {})))
        wait_for(lambda: "count" in node.lines("calls"))
    else:
        run = node.send(session, message := script(look_up("tea"), pay(5)))
        node.wait_run(session, run, "parked")
    node.http.post(f"/sessions/{session}/cancel")
    node.wait_run(session, run, "cancelled")
    for later in ("next", "last"):
        assert node.ask(session, later) == f"You said {later}"
    if where == "thread":
        node.touch("counted")
    request = models.requests[-1]
    assert said(request, "user") == [message, "next", "last"]
    assert said(request, "system") == ["You run a shop."]
    done, cut_off = said(request, "tool")
    assert (done, "cancelled" in cut_off) == ("tea is in stock", True)
    assert "pay 5" not in node.lines("calls")
