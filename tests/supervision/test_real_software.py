"""examples/programs: Redis and nginx, with a worker between them."""

import os
import shutil

import psutil
from supervision.tools import crash, running

from harness import ROOT, alive, free_port, need


def test_redis_a_worker_and_nginx_start_recover_and_stop_together(make_node):
    path = os.environ["PATH"] + ":/usr/sbin"
    for tool in ("redis-server", "nginx"):
        need(shutil.which(tool, path=path), tool)
    ports = {name: str(free_port()) for name in ("PORT", "REDIS_PORT", "WEB_PORT")}
    node = make_node("", env=ports | {"PATH": path})
    skipped = shutil.ignore_patterns(".*")
    shutil.copytree(ROOT / "examples/programs", node.folder, ignore=skipped, dirs_exist_ok=True)
    node.start()
    node.http.base_url = f"http://127.0.0.1:{ports['WEB_PORT']}"
    node.http.headers["Authorization"] = "Bearer " + node.wait_file(".supervisord-lite/token")
    running(node, "/web")
    assert [node.ask("visits/s") for _ in range(2)] == [1, 2]

    connected = running(node, "/visits/processes/0")
    crash(node, "/cache")
    running(node, "/visits/processes/0", other_than=connected)
    assert node.ask("visits/s") == 1

    nginx_workers = psutil.Process(running(node, "/web")).children()
    running(node, "/web", other_than=crash(node, "/web"))
    assert nginx_workers
    assert not any(alive(process.pid) for process in nginx_workers)
    assert [event.data for event in node.stream("visits/s")] == [2]

    assert node.stop() == 0
    assert node.log.rindex("visits/0 (pid") < node.log.index("User requested shutdown")
