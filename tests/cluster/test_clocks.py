"""Clocks that disagree change what is recorded, and nothing else."""

import hashlib
import json
import os
import random
import subprocess
import sys
import time

import pytest

from harness import ROOT, wait_for
from harness.clocks import FakeClock, seconds


@pytest.mark.parametrize(
    ("before", "after"),
    [(-2, -2), (2, 2), (3600, 3600), (0, -3600), (-3600, 3600)],
    ids=["behind", "ahead", "an hour off", "stepped back", "stepped forward"],
)
def test_a_run_on_a_node_with_a_wrong_clock_ends_with_each_time_as_recorded(
    join, tmp_path, before, after
):
    clock = FakeClock(tmp_path, before)
    skewed = join("skewed", "report", env=clock.env, lease=3)
    other = join("other", "report", processes=0)

    began = time.time()
    run = skewed.send("report/s", 7, timeout="10m")
    wait_for(lambda: other.get(f"report/s/runs/{run}")["first_id"] == 0)
    clock.set(after)
    (tmp_path / "gate").touch()
    lines = other.http.get("/sessions/report/s/events?format=ndjson").text.splitlines()
    ended = time.time()

    def reads(instant, offset):
        return (
            began <= (seconds(instant) if isinstance(instant, str) else instant) - offset <= ended
        )

    first, artifact, done = map(json.loads, lines)
    assert (first["data"], done["event"]) == (["begun"], "done")
    assert reads(first["occurred_at"], before) and reads(done["occurred_at"], after)
    assert reads(first["recorded_at"], 0) and reads(done["recorded_at"], 0)

    view = other.get(f"report/s/runs/{run}")
    times, node, store = view["times"], view["times"]["node"], view["times"]["store"]
    assert (view["status"], view["attempts"]) == ("done", 1)
    assert reads(node["accepted"], before) and reads(node["started"], before)
    assert reads(node["finished"], after)
    assert all(reads(store[name], 0) for name in ("submitted", "claimed", "settled"))
    queued = seconds(store["claimed"]) - seconds(store["submitted"])
    executed = seconds(node["finished"]) - seconds(node["started"])
    assert (times["queue_s"], times["execution_s"]) == pytest.approx((queued, executed), abs=1e-4)

    [facts] = artifact["data"]
    content = other.http.get(facts["url"]).content
    assert content == random.Random(7).randbytes(1_400_000)
    assert facts["bytes"] == len(content)
    assert facts["sha256"] == hashlib.sha256(content).hexdigest()

    def skew_is_shown():
        true, wrong = other.rows()["/"]["nodes"]
        return abs(wrong["skew_s"] - after) < 0.5 and wrong["skewed"] and not true["skewed"]

    wait_for(skew_is_shown)
    wait_for(lambda: "this node's clock is" in skewed.log)


def test_the_type_checker_rejects_mixing_clock_domains(tmp_path):
    allowed = ["node - node", "store < store + 1.5", "max(store, store)"]
    rejected = [
        "node - store",
        "store - node",
        "node < store",
        "store >= node",
        "node == store",
        "store + store",
        "store < time.time()",
        "time.monotonic() - node",
        "StoreTime(node)",
    ]
    head = "import time; from clocks import *; node = NodeTime(0); store = StoreTime(0)"
    lines = [head, *allowed, *rejected]
    (tmp_path / "mixing.py").write_text("\n".join(lines))
    (tmp_path / "clocks.py").symlink_to(ROOT / "supervisor/core/clocks.py")

    command = sys.executable, "-m", "mypy", "--strict", "--cache-dir", os.devnull, "mixing.py"
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    errors = {int(line.split(":")[1]) for line in output.splitlines() if ": error:" in line}
    assert [lines[number - 1] for number in sorted(errors)] == rejected, output
