"""The examples, each on its own configuration."""

import os
import signal

from harness import wait_for


def test_chat(example):
    node = example("chat")
    events = list(node.stream("chat/s1", {"crash_at": 5, "delay": 0}))
    assert [event.data for event in events] == [f"tok-{i}" for i in range(20)] + [
        "generated 20 tokens"
    ]
    assert [node.ask("counter/s1", message) for message in (None, {"by": 2})] == [1, 3]


def test_the_agent_waits_for_approval_across_a_restart(example):
    node = example("agent")
    *_, proposal, done = node.stream("agent/s", {"task": "the release"})
    assert (proposal.event, done.data) == ("approval_needed", "waiting for approval")
    node.kill()
    assert node.start().ask("agent/s", {"approve": True}) == "published"
    assert [path.read_text() for path in node.folder.glob("published/*")] == [proposal.data["text"]]
    assert [event.data["id"] for event in node.events("audit/published")] == [proposal.data["id"]]
    assert node.post("agent/s", {"approve": True}, wait=1).status_code == 422


def test_the_batch_job_makes_the_same_file_across_a_kill(example):
    node = example("batch")
    stream = node.stream("primes/job", {"below": 400_000})
    next(stream)
    for number in (0, 1):
        os.kill(node.rows()[f"/primes/processes/{number}"]["pid"], signal.SIGKILL)
    *_, artifact, done = stream
    primes = list(map(int, node.http.get(artifact.data["url"]).text.split()))
    assert (done.data, len(primes), primes) == (33_860, 33_860, sorted(set(primes)))
    wait_for(lambda: not list(node.folder.glob("*.part")))
