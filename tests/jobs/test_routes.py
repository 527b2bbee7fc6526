"""Jobs and runs over plain HTTP."""

import json

import httpx
import pytest

from harness import wait_for
from harness.node import parse_events
from supervisord_lite.supervisor import Supervisor

SSE = {"Accept": "text/event-stream"}


def job(node, message, headers=None, **params):
    return node.http.post("/jobs/chore", json=message, headers=headers, params=params)


def batch(node, text, key=None, **params):
    headers = {"Idempotency-Key": key} if key else {}
    return node.http.post("/jobs/chore/batch", content=text, headers=headers, params=params)


def reason(response):
    return response.status_code, response.json()["error"]["reason"]


def test_a_job_is_answered_as_a_message_is_and_has_a_fresh_session(chores, either_store):
    node = chores(settings=either_store)
    first, second = (job(node, {}, wait=1).json() for _ in range(2))
    assert first["result"] == [first["session"], 1]
    assert second["result"] == [second["session"], 1] and second["session"] != first["session"]
    assert reason(node.post(f"chore/{first['session']}", 1)) == (409, "job_session")

    accepted = job(node, {"n": 2})
    assert accepted.status_code == 202 and accepted.json().keys() == {"run", "session", "events"}
    signed = httpx.get(node.url + accepted.json()["events"])
    assert [event.event for event in parse_events(signed)] == ["token", "token", "done"]

    streamed = job(node, {}, SSE)
    assert [e.data for e in parse_events(streamed)] == [[streamed.headers["X-Session-Id"], 1]]

    failed = job(node, {"fail": "no"}, wait=1)
    assert reason(failed) == (422, "fail") and failed.json().keys() == {"run", "session", "error"}


def test_a_job_that_is_repeated_with_its_key_finds_its_run(chores, either_store):
    node, key = chores(settings=either_store), {"Idempotency-Key": "k"}
    first = job(node, 4, key, wait=1).json()
    node.kill()
    assert job(node.start(), 4, key, wait=1).json() == first
    assert reason(job(node, 5, key)) == (409, "idempotency_conflict")
    assert job(node, 4, {"Idempotency-Key": "other"}, wait=1).json()["run"] != first["run"]
    assert node.lines("ran") == ["4", "4"]


def test_any_run_is_reached_by_its_id(chores, either_store):
    node = chores(settings=either_store)
    held = node.send("chore/s", {"n": 3, "gate": "never"})
    behind = node.send("chore/s", {"wait": "a/b"}, priority=-2)
    info = node.http.get(f"/runs/{behind}").json()
    assert (info["worker"], info["session"], info["priority"]) == ("chore", "s", -2)
    assert info == node.get(f"chore/s/runs/{behind}")
    wait_for(lambda: node.get("chore/s")["next_id"] == 3)
    cancels = [node.http.post(f"/runs/{held}/cancel").json()]
    rest = node.http.get(f"/runs/{held}/events", headers={"Last-Event-ID": "1"})
    assert [(e.id, e.event) for e in parse_events(rest)] == [(2, "token"), (3, "cancelled")]
    cancels.append(node.http.post(f"/runs/{held}/cancel").json())  # it leaves the next run alone
    assert [cancel["cancelled"] for cancel in cancels] == [True, False]
    assert node.http.post(f"/runs/{behind}/signals/a%2Fb", json=7).status_code == 202
    assert [e.data for e in parse_events(node.http.get(f"/runs/{behind}/events"))] == [7]
    assert node.http.get(f"/runs/{behind}/steps").json()["steps"][0]["name"] == "a/b"
    node.http.delete("/sessions/chore/s")
    assert node.http.get(f"/runs/{behind}").status_code == 404
    assert reason(node.http.post("/runs/results", json=[behind])) == (404, "unknown_run")


def test_a_batch_is_accepted_up_to_its_first_refusal(chores, either_store):
    node = chores("[supervisor.limits]\nwaiting_messages = 3", settings=either_store)
    lines = [json.dumps({"gate": "open", "size": size}) for size in range(5)]
    runs = batch(node, "\ufeff" + "\r\n\r\n".join(lines), "k").json()["runs"]
    assert len(runs) == 3
    assert reason(batch(node, lines[3], "k", **{"from": 3})) == (429, "mailbox_full")
    assert batch(node, "\n".join(lines[1:]), "k", **{"from": 1}).json()["runs"] == runs[1:]
    assert node.http.post("/runs/cancel", json=[runs[1], "gone"]).json() == {"runs": [runs[1]]}
    node.touch("open")
    node.http.post("/runs/results", json=runs[2:])
    done, cancelled, last = node.http.post("/runs/results", json=runs).json()["runs"]
    assert done == {"run": runs[0], "status": "done", "result": ""}
    assert (cancelled["status"], cancelled["error"]["run"]) == ("cancelled", runs[1])
    assert last["result"] == "xx"
    assert len(batch(node, "1\n2\n{\n3").json()["runs"]) == 2
    assert node.http.get("/debug/dead-letters").json()[0]["refused"] == 0


def test_bad_requests_are_refused_by_name(chores):
    node = chores()
    for params in (
        {"priority": "high"},
        {"priority": "1.5"},
        {"priority": 2**54},
        {"priorty": 1},
        {"if_busy": "drop"},
        {"if-busy": "cancel"},
        {"if_busy": "cancel", "delay": "1h"},
    ):
        assert reason(job(node, 1, **params)) == (400, "bad_parameter"), params
    assert reason(node.http.post("/jobs/nobody")) == (404, "unknown_worker")
    assert reason(node.http.post("/jobs/nobody/batch", content="1")) == (404, "unknown_worker")
    assert reason(batch(node, "{\n1")) == (400, "bad_json")
    assert reason(batch(node, "\n")) == (400, "bad_request")
    for ids in ([], [1], {"runs": []}, ["a"] * 1001):
        assert reason(node.http.post("/runs/results", json=ids)) == (400, "bad_request")
    for path in ("/runs/none", "/runs/none/events", "/runs/%00"):
        assert reason(node.http.get(path)) == (404, "unknown_run")
    assert not node.lines("ran")


def test_every_route_wants_the_token_even_for_a_run_that_does_not_exist(chores):
    node = chores()
    posts = ["/jobs/chore", "/jobs/chore/batch", "/runs/results", "/runs/cancel"]
    for path in [*posts, "/runs/none/cancel", "/runs/none/signals/go"]:
        assert httpx.post(node.url + path).status_code == 401, path
    for path in ("/runs/none", "/runs/none/events", "/runs/none/steps"):
        assert httpx.get(node.url + path).status_code == 401, path


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_mounted_routes_ask_the_application_about_each_session(make_node, anyio_backend):
    folder = make_node('[worker.chore]\nhandler = "basics:echo"', settings={"listen": "off"}).folder
    (folder / "basics.py").write_text("def echo(ctx, message):\n    return message\n")

    def authorize(request, worker, session):
        return session.startswith(request.headers["x-may-use"])

    async with Supervisor.from_file(folder / "supervisord-lite.toml") as node:
        transport = httpx.ASGITransport(node.asgi(authorize=authorize), root_path="/api")
        async with httpx.AsyncClient(transport=transport, base_url="http://app/api") as http:
            http.headers["x-may-use"] = "job-"
            accepted = (await http.post("/jobs/chore", json=1)).json()
            assert accepted["events"].startswith("/api/sessions/chore/job-")
            mine, private = accepted["run"], await node.session("chore", "ann").send(2)
            assert await node.run(private).result() == 2
            assert (await http.post("/runs/results", json=[mine])).json()["runs"][0]["result"] == 1
            refused = [
                await http.get(f"/runs/{private}"),
                await http.get(f"/runs/{private}/events"),
                await http.post(f"/runs/{private}/cancel"),
                await http.post("/runs/results", json=[mine, private]),
                await http.post("/runs/cancel", json=[mine, private]),
            ]
            http.headers["x-may-use"] = "ann"
            refused.append(await http.post("/jobs/chore", json=1))
            refused.append(await http.post("/jobs/chore/batch", content="1"))
            assert [response.status_code for response in refused] == [403] * 7


def test_following_a_job_ends_when_it_is_deleted_so_that_its_key_can_be_used_again(
    chores, either_store
):
    node = chores(settings=either_store)

    def submit(number):
        options = {"headers": {"Idempotency-Key": "k"}, "params": {"wait": 1}}
        return node.http.post("/jobs/chore", json=number, **options).json()

    path = f"/sessions/chore/{submit(1)['session']}"
    with node.http.stream("GET", f"{path}/events?follow=1") as follower:
        node.http.delete(path).raise_for_status()
        assert "expired" in follower.read().decode()
    assert submit(2)["result"] == 4
