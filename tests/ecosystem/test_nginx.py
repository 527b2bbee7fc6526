"""Streams through nginx with nothing but `proxy_pass`."""

import os
import signal

import httpx
import pytest

from harness.nginx import nginx


@pytest.fixture(scope="module")
def proxy(node, tmp_path_factory):
    with nginx(tmp_path_factory.mktemp("nginx"), f"location / {{ proxy_pass {node.url}; }}") as url:
        yield url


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
