"""How sessions and runs look in a terminal."""

import json
from datetime import datetime
from typing import Any

from ..core.keys import key_of
from ..core.units import show_duration
from .tables import cell, columns, waited_for, when
from .text import printable

type Row = dict[str, Any]

_LONGEST_VALUE = 1000
_LONGEST_RESULT = 60  # in a table


def sessions_table(sessions: list[Row]) -> str:
    def line(one: Row) -> list[str]:
        waits = f"waits for {waited_for(one['waiting_for'])}" if one["waiting_for"] else ""
        counts = str(one["handled"]), str(one["mailbox_len"])
        return [cell(one["session"]), one["state"], *counts, when(one["used_at"]), cell(waits)]

    head = ["SESSION", "STATE", "HANDLED", "MAILBOX", "LAST USED", ""]
    return columns([head, *map(line, sessions)]) if sessions else "no sessions"


def runs_table(runs: list[Row]) -> str:
    def line(run: Row) -> list[str]:
        error, times = run["error"], run["times"]["store"]
        remark = f"waits for {waited_for(run['waiting_for'])}" if run["waiting_for"] else ""
        return [
            run["run"],
            cell(key_of(run["worker"], run["session"])),
            run["status"],
            when(times["submitted"]),
            _time_between(times["claimed"], times["settled"]),
            cell(_shortened(f"{error['reason']}: {error['message']}") if error else remark),
        ]

    head = ["RUN", "SESSION", "STATUS", "ACCEPTED", "TOOK", ""]
    return columns([head, *map(line, runs)]) if runs else "no runs"


def session_text(session: Row) -> str:
    waits = session["waiting_for"] and f" for {waited_for(session['waiting_for'])}"
    facts = {
        "session": key_of(session["worker"], session["session"]),
        "status": session["state"] + (waits or ""),
        "mailbox": f"{session['mailbox_len']} waiting, {session['handled']:,} handled",
        "last used": when(session["used_at"]),
        "state": _excerpt(session["data"]),
    }
    lines = [[name, cell(value)] for name, value in facts.items()]
    return f"{columns(lines)}\n\n{runs_table(session['runs'])}"


def run_text(run: Row) -> str:
    error, times, crash = run["error"], run["times"]["store"], run["last_crash"]
    reason = run["waiting_for"] and f" for {waited_for(run['waiting_for'])}"
    until = run["runnable_at"] and f"{',' if reason else ''} until {when(run['runnable_at'])}"
    facts = {
        "run": run["run"],
        "session": key_of(run["worker"], run["session"]),
        "status": run["status"] + (reason or "") + (until or ""),
        "error": error and f"{error['reason']}: {error['message']}",
        "attempts": f"{run['attempts']}, of which {run['crashes']} crashed by its own fault",
        "priority": run["priority"] and str(run["priority"]),
        "trace": run["traceparent"],
        "retry of": run["retry_of"],
        "retried as": run["retried_as"],
        "accepted": when(times["submitted"]),
        "ended": times["settled"] and when(times["settled"]),
        "events": run["first_id"] is not None and f"from id {run['first_id']}",
        "message": _excerpt(run["message"]),
        "result": run["status"] == "done" and _excerpt(run["result"]),
        "last crash": crash and crash["summary"],
    }
    blocks = [columns([[name, cell(value)] for name, value in facts.items() if value])]
    if run["steps"]:
        head = ["STEP", "KIND", "STATUS", "STARTED", "TOOK", "RESULT"]
        blocks.append(columns([head, *map(_step, run["steps"])]))
    if run["next_steps"]:
        blocks.append(f"--from {run['next_steps'].rpartition('=')[2]} shows more steps")
    if run["logs"]:
        blocks.append("\n".join(map(_logged, run["logs"])))
    if crash and crash["traceback"]:
        blocks.append(printable(crash["traceback"].rstrip()))
    return "\n\n".join(blocks)


def stacks_text(processes: list[Row]) -> str:
    return "\n\n".join(map(_stacks_of, processes)) or "no process is running"


def _stacks_of(process: Row) -> str:
    seen = {stack["run"] for stack in process["stacks"]}
    unseen = [run for run in process["runs"] if run["run"] not in seen]
    blocks = [
        f"== {process['process']} (pid {process['pid']})",
        process["text"].rstrip() or "It did not answer. It may be stopped, or have just ended.",
        "\n".join(f"no stack: session {run['session']}, run {run['run']}" for run in unseen),
    ]
    return printable("\n\n".join(filter(None, blocks)))


def _logged(entry: Row) -> str:
    """Formats a log entry. Continuation lines are indented, so none looks like a new entry."""
    text = printable(entry["text"]).replace("\n", "\n    ")
    return f"{when(entry['at'])}  {cell(entry['level']):7}  {text}"


def _step(step: Row) -> list[str]:
    started, finished = step["times"]["started"], step["times"]["finished"]
    outcome = step["error"]["message"] if step["error"] else ""
    if step["status"] == "done":
        outcome = json.dumps(step["result"], ensure_ascii=False)
    return [
        "  " * bool(step["parent"]) + cell(step["name"]),
        step["kind"],
        step["status"],
        when(started),
        _time_between(started, finished),
        cell(_shortened(outcome)),
    ]


def _time_between(start: str | None, end: str | None) -> str:
    if not (start and end):
        return ""
    took = datetime.fromisoformat(end) - datetime.fromisoformat(start)
    return show_duration(max(took.total_seconds(), 0))


def _excerpt(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}... (--json has all)"


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_RESULT else f"{text[:_LONGEST_RESULT]}..."
