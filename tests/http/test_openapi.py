"""The OpenAPI description, against the node's routes and its real answers."""

import asyncio
import re
import subprocess
import sys

import httpx
import pytest
from jsonschema import ValidationError
from openapi_spec_validator import validate

from harness import wait_for
from harness.node import TOKEN
from harness.openapi import Description
from supervisord_lite.supervisor import Supervisor
from supervisord_lite.supervisor.http.access import Access
from supervisord_lite.supervisor.http.app import node_routes

RIGHTS = ["send", "read", "control", "metrics"]
CONFIG = """
[worker.w]
handler = "varied:handle"
mailbox = 1
restart.max_restarts = 0

[worker.brief]
handler = "varied:handle"
keep_events = "1ms"

[program.idle]
command = "sleep 600"

[group.all_of_them]
members = ["w", "idle"]

[schedule.nightly]
cron = "@daily"
worker = "w"

[schedule.hourly]
every = "1h"
worker = "w"
""" + "".join(f'[token.{right}]\nvalue = "{right}"\nallow = ["{right}"]\n' for right in RIGHTS)
HANDLER = """
from contextlib import suppress

from supervisord_lite.runtime import Fail, RunFailed


def refuse():
    raise Fail("as asked")


def handle(ctx, message):
    if "fail" in str(message):
        refuse()
    if "wait" in str(message):
        return ctx.wait("go", timeout="1h")
    if message == "crash":
        raise ValueError
    if message == "steps":
        ctx.attach(b"0123456789", "digits")
        ctx.step("outer", lambda: ctx.step("inner", len, "abc"))
        ctx.sleep("nap", 0.001)
        ctx.map("map", "w", [1], return_exceptions=True)
        with suppress(Fail):
            ctx.step("refused", refuse)
        with suppress(TimeoutError):
            ctx.wait("late", timeout=0.001)
        with suppress(RunFailed):
            ctx.ask("ask", "w", "fail")
    yield "hello"
    return 1
"""
SSE, NDJSON = {"Accept": "text/event-stream"}, {"Accept": "application/x-ndjson"}
NO_BODY = object()


@pytest.fixture
def make(make_node):
    def make(**settings):
        settings |= {"limits.message": "10KB"}
        return make_node(CONFIG, files={"varied.py": HANDLER}, settings=settings)

    return make


class Caller:
    """Checks each exchange, and by default has only the right that the description asks for."""

    def __init__(self, node):
        self.node = node
        self.description = Description(node.http.get("/openapi.json").json())

    def __call__(self, status, line, body=NO_BODY, headers=None, token=None, content=None):
        value = {"content": content} if body is NO_BODY else {"json": body}
        request = self.node.http.build_request(*line.split(), headers=headers, **value)
        security = self.description.operations[self.description.route_of(request)]["security"]
        del request.headers["Authorization"]
        if security:
            given = token or [*security[0]["token"], "metrics"][0]
            request.headers["Authorization"] = f"Bearer {given}"
        response = self.node.http.send(request)
        self.node.http.cookies.clear()
        assert status in (None, response.status_code), f"{line}: {response.text}"
        self.description.check(response)
        is_json = response.headers.get("content-type") == "application/json"
        return response.json() if is_json else response


def use_sessions(call):
    s = "/sessions/w/s"
    run = call(200, f"POST {s}?wait=1&timeout=1m&priority=2&block=1s", "steps")["run"]
    signed = call(202, f"POST {s}", 1, {"Idempotency-Key": "k"})["events"]
    call(200, f"GET {signed}", token="none")
    call(409, f"POST {s}", 2, {"Idempotency-Key": "k"})
    call(204, f"POST {s}", 1, SSE | {"Idempotency-Key": "k", "Last-Event-ID": "4"})
    call(200, f"POST {s}", 1, SSE)
    call(200, f"POST {s}", 1, NDJSON)
    call(422, f"POST {s}?wait=1", "fail")
    call(500, f"POST {s}?wait=1", "crash")
    for path in ("", "/state", "/runs?limit=2", "/runs?from=0", "/events?format=text&from=1"):
        call(200, f"GET {s}{path}")
    call(400, f"GET {s}/events?from=999")
    for place in (f"{s}/runs/{run}", f"/runs/{run}"):
        assert len(call(200, f"GET {place}")["steps"]) == 7
        call(200, f"GET {place}/steps?from=1")
    call(204, f"GET {s}/events?run={run}&from=3")
    call(204, f"GET /runs/{run}/events?from=3")
    artifact = "GET " + re.search('"url":"(.*?)"', call(200, f"GET /runs/{run}/events").text)[1]
    tag = call(200, artifact).headers["ETag"]
    call(206, artifact, headers={"Range": "bytes=2-"})
    call(304, artifact, headers={"If-None-Match": tag})
    call(412, artifact, headers={"If-Match": '"other"'})
    call(416, artifact, headers={"Range": "bytes=99-"})
    call(200, "POST /sessions/brief/s?wait=1", 1)
    wait_for(lambda: call(200, "GET /sessions/brief/s")["first_id"])
    call(410, "GET /sessions/brief/s/events?from=0")


def use_waits(call):
    s = "/sessions/w/waiting"
    run = call(202, f"POST {s}", "wait")["run"]
    wait_for(lambda: call(200, f"GET /runs/{run}")["status"] == "parked")
    call(202, f"POST {s}?delay=1h", 1)
    behind = call(202, f"POST {s}", 1)["run"]
    call(429, f"POST {s}", 1)
    call(429, "POST /v1/responses", {"model": "w"}, {"X-Session-Id": "waiting"})
    call(409, f"POST {s}?if_busy=refuse", 1)
    for path in (s, "/runs", "/runs?worker=w&status=parked&since=1h", "/sessions/w?limit=1"):
        call(200, f"GET {path}")
    call(200, "GET /debug/actors")
    call(202, f"POST {s}/signals/other?run={run}", True)
    call(409, f"POST /runs/{run}/signals/other", False)
    call(200, f"POST /runs/{behind}/cancel")
    call(202, f"POST /runs/{run}/signals/go", True)
    call(200, "POST /runs/results", [run, behind])
    call(200, f"POST {s}/cancel")
    call(200, f"GET {s}/runs")
    call(200, "GET /debug/dead-letters")
    call(204, f"DELETE {s}")


def use_jobs(call):
    call(202, "POST /jobs/w", 1)
    call(200, "POST /jobs/w?wait=1", 1)
    call(200, "POST /jobs/w", 1, SSE | {"Idempotency-Key": "k"})
    call(204, "POST /jobs/w", 1, SSE | {"Idempotency-Key": "k", "Last-Event-ID": "1"})
    failed = call(422, "POST /jobs/w?wait=1", "fail")["run"]
    call(202, f"POST /runs/{failed}/retry?fresh=1")
    call(409, f"POST /runs/{failed}/retry")
    lines = {"content": b'1\n"wait"\n', "headers": {"Content-Type": "application/x-ndjson"}}
    runs = call(202, "POST /jobs/w/batch?from=0", **lines)["runs"]
    call(200, "POST /runs/results", [failed, *runs])
    call(200, "POST /runs/cancel", runs)


def use_chat_formats(call):
    call(200, "GET /v1/models")
    call(200, "GET /v1/models/w")
    for path in ("/v1/chat/completions", "/v1/responses"):
        call(200, f"POST {path}", {"model": "w", "stream": True})
        call(422, f"POST {path}", {"model": "w", "user": "fail"})
        name = call(200, f"POST {path}", {"model": "w"})["id"]
    call(200, f"GET /v1/responses/{name}")
    call(200, f"GET /v1/responses/{name}?stream=true&starting_after=0")
    call(200, f"DELETE /v1/responses/{name}")
    name = call(200, "POST /v1/responses", {"model": "w", "input": "wait", "background": True})[
        "id"
    ]
    call(200, f"POST /v1/responses/{name}/cancel")
    call(204, "GET /ai-sdk/w/c/stream")
    said = {"id": "1", "role": "user", "parts": [{"type": "text", "text": "hi"}]}
    call(200, "POST /ai-sdk/w", {"id": "c", "messages": [said]})
    call(200, "GET /ai-sdk/w/c/stream")
    assert len(call(200, "GET /ai-sdk/w/c/messages")) == 2
    call(204, "POST /ai-sdk/w/c/stop")
    for line in ("POST /v1/responses", "POST /ai-sdk/w"):
        call(403, line, {}, {"Host": "elsewhere.example"})


def use_the_node(call):
    run = call(200, "GET /runs")["runs"][0]["run"]
    call(200, "POST /services/idle/restart")
    paths = f"""/ /healthz /readyz /metrics /openapi.json /static/api.js /static/icon.svg
        /debug/actors?history=1 /debug/access /debug/node /debug/tree /debug/failures?worker=w
        /debug/services/w /debug/services/w/output /debug/runs/{run}
        /debug/session?worker=w&session=s /debug/session/events?worker=w&session=s"""
    for path in paths.split():
        call(200, f"GET {path}")
    call(200, "GET /metrics", headers={"Accept": "application/openmetrics-text"})
    call(401, "GET /", headers={"Accept": "text/html"}, token="wrong")


def misuse_every_route(call):
    for route, operation in call.description.operations.items():
        line = re.sub("{.*?}", "unknown", route)
        call(None, line, {"model": "unknown", "id": "s"} if "requestBody" in operation else NO_BODY)
        for security in operation["security"]:
            call(401, line, token="wrong")
            for right in security["token"]:
                call(403, line, token="send" if right == "metrics" else "metrics")
        if "requestBody" in operation:
            run = call(202, "POST /jobs/w", 1)["run"]
            line = re.sub("{.*?}", "w", route.replace("{run}", run))
            call(400, line, content=b"{")
            call(413, line, content=b"1" * 20_000)
            call(415, line, content=b"1", headers={"Content-Encoding": "br"})


def test_real_answers_fit_the_description(make, either_store):
    call = Caller(make(allowed_hosts=["localhost"], **either_store).start())
    for use in (use_sessions, use_waits, use_jobs, use_chat_formats, use_the_node):
        use(call)
    misuse_every_route(call)
    call.node.cli("stop", "w").check_returncode()
    call(503, "GET /readyz")

    seen = call.description.seen
    described = {
        (route, int(status))
        for route, operation in call.description.operations.items()
        for status in operation["responses"]
    }
    assert {(route, status) for route, status in described if status < 400} <= seen
    slow_body = {408}  # it takes 30 s to get one
    assert {status for _, status in described} - {status for _, status in seen} == slow_body


def test_it_is_valid_openapi_and_has_just_the_routes_of_the_app(make):
    async def look():
        async with Supervisor.from_file(make().folder / "supervisord-lite.toml") as node:
            async with httpx.AsyncClient(headers={"Authorization": f"Bearer {TOKEN}"}) as http:
                document = (await http.get(f"{node.url}/openapi.json")).json()
            return document, node_routes(node._node, Access(node._node))

    document, routes = asyncio.run(look())
    validate(document)
    assert Description(document).operations.keys() == {
        f"{method} {route.path_format}" for route in routes for method in route.methods - {"HEAD"}
    }


def test_the_check_notices_a_field_that_is_not_described(make):
    node = make().start()
    node.ask("w/s", 1)
    document, response = node.http.get("/openapi.json").json(), node.http.get("/sessions/w/s")
    Description(document).check(response)
    del document["components"]["schemas"]["Session"]["properties"]["next_id"]
    with pytest.raises(ValidationError, match="next_id"):
        Description(document).check(response)


def test_it_is_not_built_until_it_is_asked_for():
    code = "import sys, supervisord_lite.supervisor.http.server; print(*sys.modules)"
    assert b".openapi." not in subprocess.check_output([sys.executable, "-c", code])
