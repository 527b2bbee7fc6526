"""Every route with every kind of token."""

import asyncio
import re
from collections import defaultdict

import httpx
import httpx2
import pytest

from harness import wait_for
from supervisord_lite.supervisor import AsyncClient, ConfigError, Supervisor
from supervisord_lite.supervisor.config import load
from supervisord_lite.supervisor.http.access import Access
from supervisord_lite.supervisor.http.app import node_routes

RIGHTS = ["send", "read", "control", "metrics"]
TOKENS = "".join(f'[token.{r}]\nvalue = "{r}-only"\nallow = ["{r}"]\n' for r in RIGHTS) + "".join(
    f'[token.{w}]\nvalue = "{w}-only"\nallow = {RIGHTS}\nworkers = ["{w}"]\n' for w in "ab"
)
S = "/sessions/{worker}/{session}"
#: What each route takes. "node" is `read` for all the workers, and "node control" is `control`.
NEEDS = {
    "anyone": "GET /healthz, GET /readyz, GET /static/{name:path}",
    "any token": "GET /debug/access, GET /openapi.json",
    "metrics": "GET /metrics",
    "node": """GET /, GET /debug/actors, GET /debug/dead-letters, GET /debug/node, GET /debug/tree,
        GET /debug/failures, GET /debug/services/{name}, GET /debug/services/{name}/output,
        GET /debug/runs/{run}, GET /debug/session, GET /debug/session/events""",
    "node control": "POST /services/{name}/restart",
    "send": f"""POST {S}, POST /jobs/{{worker}}, POST /jobs/{{worker}}/batch, GET /v1/models,
        GET /v1/models/{{model}}, POST /v1/chat/completions, POST /v1/responses,
        POST /v1/responses/{{id}}/cancel, POST /ai-sdk/{{worker}},
        POST /ai-sdk/{{worker}}/{{chat}}/stop""",
    "read": f"""GET {S}, GET {S}/events, GET {S}/state, GET {S}/runs, GET {S}/runs/{{run}},
        GET {S}/runs/{{run}}/steps, GET {S}/runs/{{run}}/artifacts/{{artifact}},
        GET /sessions/{{worker}}, GET /runs, GET /runs/{{run}}, GET /runs/{{run}}/events,
        GET /runs/{{run}}/steps, POST /runs/results, GET /v1/responses/{{id}},
        GET /ai-sdk/{{worker}}/{{chat}}/stream, GET /ai-sdk/{{worker}}/{{chat}}/messages""",
    "control": f"""DELETE {S}, POST {S}/cancel, POST {S}/signals/{{name:path}}, POST /runs/cancel,
        POST /runs/{{run}}/cancel, POST /runs/{{run}}/signals/{{name:path}},
        POST /runs/{{run}}/retry, DELETE /v1/responses/{{id}}""",
}
ROUTES = {route: need for need, text in NEEDS.items() for route in re.split(r",\s+", text)}
LET_IN = {"node": ["read"], "node control": ["control"], "any token": [*RIGHTS, "a", "b"]}
ABOUT_NO_ONE_WORKER = ["GET /metrics", "GET /v1/models", "GET /runs"]


def status(node, method, path, token, body=None):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    return httpx.request(
        method, node.url + path, headers=headers, json=body, verify=False
    ).status_code


def test_no_route_is_missing_from_these_tests(clerks):
    async def routes():
        async with Supervisor.from_file(clerks().folder / "supervisord-lite.toml") as supervisor:
            return node_routes(supervisor._node, Access(supervisor._node))

    found = {f"{method} {one.path}" for one in asyncio.run(routes()) for method in one.methods}
    assert {route for route in found if not route.startswith("HEAD")} == ROUTES.keys()


def test_each_route_lets_in_just_the_tokens_that_allow_it(clerks):
    node = clerks(TOKENS).start()
    request = {"model": "a", "id": "s"}
    wrong = []
    for route, need in ROUTES.items():
        for kind in [*RIGHTS, "a", "b", "test", "wrong", None]:
            run = node.post("a/s", request, wait=1).json()["run"]
            names = {"worker": "a", "model": "a", "run": run, "id": f"resp_{run}"}
            method, path = route.split()
            path = path.replace(":path", "").format_map(defaultdict(lambda: "s", names))
            body = [run] if route in ("POST /runs/results", "POST /runs/cancel") else request
            token = kind and ("test-token" if kind == "test" else f"{kind}-only")
            got = status(node, method, path, token, body if method == "POST" else None)
            allowed = {"test", *LET_IN.get(need, [need, "a"])}
            allowed |= {"b"} if route in ABOUT_NO_ONE_WORKER else set()
            refusal = 401 if kind in ("wrong", None) else 403
            if need == "anyone" or kind in allowed:
                is_right = got < 500 and got not in (401, 403)
            else:
                is_right = got == refusal
            wrong += [] if is_right else [(route, kind, got)]
    assert wrong == []


def changing_requests(node):
    """A request to each route but those for GET, about a run that is open."""
    run = node.send("a/s", delay="1h")
    names = defaultdict(lambda: "a", session="s", run=run, id=f"resp_{run}")
    routes = (route.replace(":path", "").format_map(names).split() for route in ROUTES)
    return [(method, node.url + path) for method, path in routes if method != "GET"]


def test_the_cookie_of_a_sign_in_link_can_read_and_can_change_nothing(clerks):
    node = clerks().start()
    with httpx.Client(verify=False) as browser:
        browser.get(node.cli("dashboard").stdout.strip())
        assert browser.get(f"{node.url}/debug/tree").status_code == 200
        assert {browser.request(*one).status_code for one in changing_requests(node)} == {401}


def test_with_no_token_another_site_can_change_nothing(clerks):
    node = clerks(settings={"token": False, "allowed_origins": ["https://app.test"]}).start()
    for origin in ("https://other.test", "http://127.0.0.1:1", "null"):
        headers = {"Origin": origin}
        answers = [node.http.request(*one, headers=headers) for one in changing_requests(node)]
        assert {answer.json()["error"]["reason"] for answer in answers} == {"foreign_origin"}
    allowed, own = {"Origin": "https://app.test"}, {"Origin": node.url}
    assert node.post("b/s", headers=allowed).status_code == 202
    assert node.http.post("/services/a/restart", headers=allowed).status_code == 403
    assert node.http.post("/services/a/restart", headers=own).json() == {"restarted": "a"}


def test_a_token_for_some_workers_lists_only_theirs(clerks):
    node = clerks(TOKENS).start()
    node.ask("a/s"), node.ask("b/s")
    node.http.headers["Authorization"] = "Bearer b-only"
    assert [run["worker"] for run in node.http.get("/runs").json()["runs"]] == ["b"]
    assert [model["id"] for model in node.http.get("/v1/models").json()["data"]] == ["b"]
    assert node.http.get("/runs?worker=a").status_code == 403


def test_a_token_that_may_only_send_gets_its_answers_and_cancels_nothing(clerks):
    node = clerks(TOKENS).start()
    node.http.headers["Authorization"] = "Bearer send-only"
    assert node.ask("a/s") == 1
    assert "done" in node.http.get(node.post("a/s").json()["events"]).text
    refusal = node.post("a/s", if_busy="cancel")
    assert refusal.status_code == 403
    assert refusal.json()["error"]["message"] == "the token 'send' does not allow 'control'"


@pytest.mark.parametrize("call", ["ask", "stream"])
def test_a_client_that_may_only_send_resumes_its_answer_after_a_kill(clerks, call):
    node = clerks(TOKENS).start()
    heads = []

    class Watched(httpx2.AsyncHTTPTransport):
        async def handle_async_request(self, request):
            heads.append(response := await super().handle_async_request(request))
            return response

    def kill_and_signal():
        run = wait_for(lambda: heads)[0].headers["x-run-id"]
        node.kill()
        node.start().http.post(f"/runs/{run}/signals/go", json=7).raise_for_status()

    async def main():
        async with AsyncClient(node.url, "send-only", transport=Watched()) as client:
            session = client.session("a", "s")
            killing = asyncio.create_task(asyncio.to_thread(kill_and_signal))
            if call == "ask":
                assert await session.ask("wait") == 7
            else:
                assert [event.data async for event in session.stream("wait")] == [7]
            await killing

    asyncio.run(main())


def test_a_reload_applies_any_change_of_tokens(clerks):
    node = clerks(TOKENS).start()
    config = node.folder / "supervisord-lite.toml"

    def change(old, new):
        config.write_text(config.read_text().replace(old, new))
        node.cli("reload").check_returncode()

    def statuses(*tokens):
        return [status(node, "GET", "/runs", token) for token in tokens]

    change('"read-only"', '"renewed"')
    change('allow = ["send"]', 'allow = ["read"]')
    assert statuses("read-only", "renewed", "send-only") == [401, 200, 200]
    change('"test-token"', '"main"')
    assert statuses("test-token", "main") == [401, 200]
    change('token = "main"', "")
    own = node.folder / ".supervisord-lite" / "token"
    assert statuses("main", first := own.read_text()) == [401, 200]
    own.write_text("by-hand\n")
    change("", "")
    assert statuses(first, "by-hand") == [401, 200]


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ('value = "x"', "token.t.allow: it is missing"),
        ('value = "x"\nallow = []', "one or more of 'send', 'read'"),
        ('value = "x"\nallow = ["write"]', "one or more of 'send', 'read'"),
        ('value = ""\nallow = ["read"]', "token.t.value: write a string"),
        ('value = "$KEY"\nallow = ["read"]', "needs braces"),
        ('value = "test-token"\nallow = ["read"]', "supervisor.token has the same"),
        ('value = "x"\nallow = ["read"]\nworkers = ["c"]', "token.t.workers"),
        ('value = "x"\nallow = ["read"]\nworkers = []', "token.t.workers"),
    ],
)
def test_a_token_that_would_not_do_what_it_says_is_refused(clerks, keys, problem):
    with pytest.raises(ConfigError, match=problem):
        load(clerks(f"[token.t]\n{keys}").folder / "supervisord-lite.toml")


def test_scoped_tokens_need_the_nodes_own(clerks):
    with pytest.raises(ConfigError, match="anyone may do anything"):
        load(clerks(TOKENS, settings={"token": False}).folder / "supervisord-lite.toml")
