"""Streams through nginx with nothing but `proxy_pass`."""

import os
import shutil
import signal
import subprocess

import httpx
import pytest

from harness import free_port, need, wait_for

CONFIG = """
daemon off;
master_process off;
pid nginx.pid;
events {}
http {
    access_log off;
    %s
    server { listen 127.0.0.1:%d; location / { proxy_pass %s; } }
}
"""
TEMPORARY = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")


@pytest.fixture(scope="module")
def proxy(node, tmp_path_factory):
    nginx = need(shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin"), "nginx")
    folder, port = tmp_path_factory.mktemp("nginx"), free_port()
    paths = "".join(f"{kind}_temp_path {kind};" for kind in TEMPORARY)
    (folder / "nginx.conf").write_text(CONFIG % (paths, port, node.url))
    with subprocess.Popen([nginx, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as server:
        try:
            wait_for((folder / "nginx.pid").exists)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


@pytest.mark.parametrize("path", ["/sessions/talk/s", "/v1/chat/completions", "/ai-sdk/talk"])
def test_each_token_arrives_before_the_next_is_made_even_across_a_kill(node, proxy, path):
    gates = [f"{path.split('/')[1]}-{i}" for i in range(3)]
    steps = [step for gate in gates for step in (f"<{gate}>", {"wait": gate})]
    request = {"steps": steps, "model": "talk", "stream": True, "id": "s"}
    headers = {"Authorization": "Bearer test-token", "Accept": "text/event-stream"}
    with httpx.stream("POST", proxy + path, json=request, headers=headers, timeout=60) as response:
        tokens = (line for line in response.iter_lines() if "<" in line)
        for gate in gates:
            assert f"<{gate}>" in next(tokens)
            if gate == gates[1]:
                os.kill(int(node.wait_file(f"at-{gate}")), signal.SIGKILL)
            node.touch(gate)
        assert list(tokens) == []
