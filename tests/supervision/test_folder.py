"""The state folder of a running node is deleted, as by a cleaner of /tmp."""

import os
import signal

import psutil
from supervision.tools import puppet, running, wait_until_gone, worker

from harness import wait_for


def delete_state(node):
    """All at once, or the node would be filling it as it was emptied."""
    (node.folder / ".supervisord-lite").rename(node.folder / "deleted")
    for path in sorted((node.folder / "deleted").rglob("*"), reverse=True):
        path.rmdir() if path.is_dir() else path.unlink(missing_ok=True)  # it removes old sockets


def test_the_sockets_the_token_and_the_lock_are_made_again(launch, either_store):
    settings = either_store | {"token": None}
    node = launch(worker("w", "basics:count") + puppet("p"), settings=settings)
    state = node.folder / ".supervisord-lite"
    token, pid = (state / "token").read_text(), running(node, "/p")
    assert node.cli("send", "w", "s").stdout == "0 done 1\n"
    delete_state(node)
    wait_for(lambda: (state / "http.sock").exists() and (state / "control.sock").exists())
    assert node.cli("send", "w", "s").stdout == "1 done 2\n"
    assert ((state / "token").read_text(), state.stat().st_mode & 0o777) == (token, 0o700)
    assert "another supervisor" in node.cli("run").stderr
    node.kill()
    wait_until_gone([pid])
    assert node.start().cli("send", "w", "s").stdout == "2 done 3\n"


def test_a_node_gives_way_to_another_that_has_taken_its_folder_meanwhile(make_node):
    first = make_node(puppet("p")).start()
    old = running(first, "/p")
    first.process.send_signal(signal.SIGSTOP)
    wait_for(lambda: psutil.Process(first.process.pid).status() == psutil.STATUS_STOPPED)
    delete_state(first)
    second = make_node(puppet("p"), folder=first.folder).start()
    os.kill(first.process.pid, signal.SIGCONT)
    assert first.process.wait(30) == 1
    assert f"stopping: another supervisor (pid {second.process.pid})" in first.log
    assert running(second, "/p") != old
