"""Reads every session back over HTTP, once the faults and the clients have stopped."""

import json
import time
from random import Random

from .calls import Calls, event
from .history import Run, Session

_DRAINING = 30  # seconds


def drain(addresses, history):
    """Waits for all that was accepted to end. What does not is left for the checker to report."""
    calls, give_up_at = Calls(addresses, Random(0)), time.monotonic() + _DRAINING
    for name in _names(history):
        while time.monotonic() < give_up_at:
            status, summary = calls.json("GET", name, (200, 404))
            if status == 404 or summary["state"] == "idle":
                break
            time.sleep(0.02)


def audit(addresses, history):
    calls = Calls(addresses, Random(0))
    for name in _names(history):
        status, summary = calls.json("GET", name, (200, 404))
        if status == 200:
            history.sessions[name] = _read(calls, name, summary["next_id"])


def _names(history):
    """Those that handlers send to come last: they are idle for good only once the others are."""
    receivers = {send.message.get("forward") for send in history.sends} - {None}
    return sorted({send.session for send in history.sends}) + sorted(receivers)


def _read(calls, name, length):
    runs = {run.id: run for run in _runs(calls, name)}
    session = Session(list(runs.values()))
    for run, logged in calls.until_done(lambda: _log(calls, name, length), f"the log of {name}"):
        session.log.append(logged)
        runs[run].events.append(logged)
    session.checksum = calls.json("GET", f"{name}/state")[1].get("checksum", 0)
    return session


def _runs(calls, name):
    start = 0
    while start is not None:
        _, page = calls.json("GET", f"{name}/runs", limit=1000, **{"from": start})
        for view in page["runs"]:
            yield Run(view["run"], view["message"], view["status"], view["attempts"])
        start = page["next"] and page["runs"][-1]["number"] + 1


def _log(calls, name, length):
    """Stops at `length` events, as the stream of a session that is stuck would never end."""
    log = []
    with calls.open("GET", f"{name}/events", (200, 204), format="ndjson") as response:
        while len(log) < length and (line := response.readline()):
            batch = json.loads(line)
            for number, data in enumerate(batch["data"], batch["id"]):
                log.append((batch["run"], event(number, batch["event"], data)))
    return log
