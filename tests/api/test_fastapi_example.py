"""examples/fastapi_app, under uvicorn."""

import asyncio
import contextlib
import os
import shutil
import signal
import subprocess
import sys

import httpx
import httpx_sse
import pytest

from harness import ROOT, alive, free_port, wait_for

WHOLE = [*((str(i), "token", f"tok-{i}") for i in range(20)), ("20", "done", "generated 20 tokens")]


@contextlib.contextmanager
def uvicorn(folder, *options, **additions):
    """Gives the process, a client for it, and its log. `additions` are code, by module."""
    example = ROOT / "examples" / "fastapi_app"
    shutil.copytree(example, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".*"))
    for module, code in additions.items():
        with (folder / f"{module}.py").open("a") as file:
            file.write(code)
    port, log = free_port(), folder / "log"
    command = [sys.executable, "-m", "uvicorn", "app:app", "--port", str(port), *options]
    with (
        log.open("w") as out,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60) as http,
    ):
        server = subprocess.Popen(command, cwd=folder, stdout=out, stderr=out, process_group=0)
        try:
            yield server, http, log
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
            server.wait()
            print(log.read_text()[-3000:])


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    with uvicorn(tmp_path_factory.mktemp("app")) as (_, http, log):
        wait_for(lambda: "Uvicorn running" in log.read_text())
        yield http


def events_of(response):
    return ((e.id, e.event, e.data) for e in httpx_sse.EventSource(response).iter_sse())


def row(http, path):
    return next(row for row in http.get("/debug/actors").json() if row["path"] == path)


def test_a_thousand_bumps_at_once_count_to_a_thousand(http):
    async def bump():
        reader, writer = await asyncio.open_connection(http.base_url.host, http.base_url.port)
        with contextlib.closing(writer):
            writer.write(b"POST /bump?session=many&n=1 HTTP/1.0\r\n\r\n")
            return (await reader.read()).split()[1]

    async def all_at_once():
        return await asyncio.gather(*(bump() for _ in range(1000)))

    assert http.get("/count?session=many").json()["count"] == 0
    assert set(asyncio.run(all_at_once())) == {b"200"}
    assert http.get("/count?session=many").json()["count"] == 1000


def test_a_stream_is_whole_across_a_crash_and_resumes_from_an_id(http):
    http.post("/chat?session=crash&crash_at=7").raise_for_status()
    assert list(events_of(http.get("/stream?session=crash"))) == WHOLE
    assert row(http, "/chat")["restarts"] == 1

    def after(last):
        return http.get("/stream?session=crash", headers={"Last-Event-ID": last})

    assert list(events_of(after("14"))) == WHOLE[15:]
    assert [after(last).status_code for last in ("20", "99")] == [204, 400]


def test_a_slow_reader_holds_the_handler_within_the_window(http):
    seen, rows = [], []
    with http.stream("GET", "/stream?session=slow&slow=90") as response:
        http.post("/chat?session=slow").raise_for_status()
        for event in events_of(response):
            seen.append(event)
            rows.append(row(http, "/chat/sessions/slow"))
    assert seen == WHOLE
    assert any(row["backlog_len"] for row in rows)
    assert [row for row in rows if row["backlog_len"] > row["backlog_cap"]] == []


def test_text_with_line_breaks_arrives_whole(tmp_path):
    chat = r"def chat(ctx, message): return 'a\n\nid: 9\r\nb\r'"
    with uvicorn(tmp_path, handlers=chat) as (_, http, log):
        wait_for(lambda: "Uvicorn running" in log.read_text())
        http.post("/chat?session=s").raise_for_status()
        assert list(events_of(http.get("/stream?session=s"))) == [("0", "done", "a\n\nid: 9\nb\n")]


def test_a_body_that_the_server_drops_does_not_pass_for_null(tmp_path):
    mount = 'app.mount("/api", node.asgi(authorize=lambda *_: True))'
    offer, url = {"Connection": "Upgrade", "Upgrade": "h2c"}, "/api/sessions/counter/s"
    with uvicorn(tmp_path, app=mount) as (_, http, log):
        wait_for(lambda: "Uvicorn running" in log.read_text())
        error = httpx.post(http.base_url.join(url), headers=offer, json=5).json()["error"]
        assert "Upgrade header" in error["message"]
        assert http.get(f"{url}/runs").status_code == 404


def test_term_stops_the_application_and_its_workers(tmp_path):
    with uvicorn(tmp_path) as (server, http, log):
        wait_for(lambda: "Uvicorn running" in log.read_text())
        http.post("/bump?session=s").raise_for_status()
        pid = row(http, "/counter/processes/0")["pid"]
        server.terminate()
        server.wait()
        assert "Application shutdown complete" in log.read_text()
        assert "Traceback" not in log.read_text()
        assert not alive(pid)


def test_a_second_uvicorn_worker_is_told_what_to_do(tmp_path):
    with uvicorn(tmp_path, "--workers", "2") as (_, _, log):
        assert wait_for(lambda: "run one supervisor and reach it with a Client" in log.read_text())
