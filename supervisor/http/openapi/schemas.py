"""The bodies that several routes share, by name."""

from typing import get_args

from ...core.exits import Cause
from ...core.lifecycles import LISTED_STATUSES
from .notation import (
    Json,
    anything,
    array,
    boolean,
    choice,
    integer,
    number,
    or_null,
    record,
    ref,
    text,
    time,
)

EVENTS_URL = text("A URL for the run's events, relative to the node. It needs no token")
JOB_SESSION = {"session": text("The session that was made for a job")}
_REASON = {
    "reason": text("A stable code, for programs to match on"),
    "message": text("An explanation, for people to read"),
}
_WAITING_FOR = or_null(
    text("`backoff`, `retry`, or the earliest open wait, as `signal:`, `sleep:`, `ask:` or `map:`")
)

_RUN_OUTLINE = {
    "worker": text(),
    "session": text(),
    "run": text("The run's id"),
    "number": integer("The run's position among the session's runs"),
    "status": choice(
        LISTED_STATUSES,
        "`delayed`: not yet due. `waiting`: waiting for its turn, a process or the end of a "
        "backoff. `parked`: in a wait, with no process",
    ),
    "waiting_for": _WAITING_FOR,
    "runnable_at": or_null(time("When its delay, backoff or wait runs out")),
    "error": or_null(ref("Failure")),
    "priority": integer(),
    "traceparent": or_null(text("The message's W3C trace context")),
    "attempts": integer(),
    "dead_letter": boolean("Whether the run has failed and can be retried"),
    "retry_of": or_null(text("The dead letter that this run retries")),
    "retried_as": or_null(text("The run that retried this one")),
    "first_id": or_null(integer("The id of its first event")),
    "last_id": or_null(integer("The id of its terminal event")),
    "times": record(
        {
            "node": record(
                dict.fromkeys(("accepted", "started", "finished"), or_null(time())),
                description="By the clock of the node that took the message, or last ran it",
            ),
            "store": record(
                dict.fromkeys(("submitted", "claimed", "settled"), or_null(time())),
                description="By the store's clock",
            ),
            "queue_s": or_null(number("From `submitted` to `claimed`")),
            "execution_s": or_null(number("From `started` to `finished`: its last pass")),
        }
    ),
}
_RUN = _RUN_OUTLINE | {
    "message": anything(),
    "result": anything("What the handler returned, if the run is `done`"),
    "events": EVENTS_URL,
}
_STEPS = {
    "steps": array(ref("Step"), "Up to 1,000 steps and waits"),
    "next_steps": or_null(text("The URL of the next page of steps")),
}

_SESSION_COUNTS = {
    "waiting_for": _WAITING_FOR,
    "mailbox_len": integer("The number of messages in the mailbox"),
    "mailbox_cap": or_null(integer("The worker's `mailbox`")),
    "backlog_len": integer("Events that the slowest reader on this node has yet to take"),
    "backlog_cap": or_null(integer("The worker's `window`")),
    "pid": or_null(integer()),
}
_SESSION = _SESSION_COUNTS | {
    "worker": text(),
    "session": text("The session's name"),
    "state": choice(("idle", "starting", "running", "backoff", "parked")),
    "restarts": integer("Retries of its runs"),
    "handled": integer("The number of its runs that have ended"),
    "used_at": or_null(time()),
}

_PROCESS = {
    "cpu_percent": or_null(number("100 is one core. CPU and memory include descendants")),
    "rss_bytes": or_null(integer()),
    "open_files": or_null(integer()),
    "threads": or_null(integer()),
    "uptime_s": or_null(number()),
    "last_exit": or_null(ref("Exit")),
    "exits": array(ref("Exit"), "With `history`: the last 20 exits"),
    "samples": {
        "type": "object",
        "additionalProperties": array(number()),
        "description": "With `history`: a list for `at`, and one for each measure above",
    },
}
_SCHEDULE = {
    "name": text("The schedule's name"),
    "cron": or_null(text()),
    "every_s": or_null(number()),
    "timezone": or_null(text()),
    "last_at": or_null(time("When the schedule last sent or started anything")),
    "next_at": or_null(time("Its next tick")),
    "last_run": or_null(text("The run of its last tick")),
    "skipped": integer("Ticks that were skipped"),
}
_NODE_OF_A_CLUSTER = {
    "name": text(),
    "this": boolean("Whether this is the node that answered the request"),
    "alive": boolean("Whether the node's lease is still valid"),
    "serving": array(text(), "The workers that the node can run"),
    "skew_s": number("How far its clock is ahead of the store's"),
    "skewed": boolean("Whether the skew is more than a second, in either direction"),
}

SCHEMAS: dict[str, Json] = {
    "Error": record(
        {"error": record(_REASON)},
        {"run": text("The run that failed or was cancelled"), **JOB_SESSION},
    ),
    "Failure": record(_REASON, {"run": text()}, "Why a run or a step failed or was cancelled"),
    "OpenAIError": record(
        {
            "error": record(
                {
                    "message": text(),
                    "type": text(),
                    "param": or_null(text("The request's field that is at fault")),
                    "code": text("The reason"),
                }
            )
        }
    ),
    "RunOutline": record(_RUN_OUTLINE),
    "Run": record(_RUN),
    "RunWithSteps": record(_RUN | _STEPS),
    "Steps": record(_STEPS),
    "Step": record(
        {
            "name": text(),
            "number": integer("The step's position in the run"),
            "kind": choice(("step", "signal", "sleep", "ask", "map")),
            "parent": or_null(text("The step that called this one")),
            "status": choice(("running", "waiting", "interrupted", "done", "failed", "cancelled")),
            "result": anything(),
            "error": or_null(ref("Failure")),
            "times": record(dict.fromkeys(("started", "finished", "due"), or_null(time()))),
        }
    ),
    "Session": record(
        _SESSION
        | {
            "run": or_null(text("Its current run")),
            "first_id": integer("The id of the oldest event that is kept"),
            "next_id": integer("The id that the next event will have"),
        }
    ),
    "SessionOutline": record(_SESSION | {"job": boolean("Whether it was made for one job")}),
    "EventLine": {
        "description": "A line of `application/x-ndjson`. An error means the stream ended early",
        "oneOf": [ref("EventBatch"), ref("Error")],
    },
    "EventBatch": record(
        {
            "id": integer("The id of the first item of `data`. The others follow consecutively"),
            "run": text(),
            "event": text("The name of all these events"),
            "occurred_at": or_null(number("By the node's clock, in seconds since 1970")),
            "recorded_at": number("By the store's clock"),
            "data": array(anything(), "An item for each event"),
        }
    ),
    "StatusRow": record(
        {
            "path": text("Such as `/chat`, `/chat/processes/0` or `/chat/sessions/s1`"),
            "parent": or_null(text("The path of the row above it in the tree")),
            "kind": choice(
                ("supervisor", "group", "worker", "program", "process", "session", "schedule")
            ),
            "state": text(),
            "restarts": integer(),
            "handled": integer("Runs that have ended"),
        },
        {
            "note": or_null(text("Why it is not running, or what it is waiting for")),
            "node": text("The supervisor's name"),
            "url": or_null(text("The supervisor's address")),
            "nodes": array(
                record(_NODE_OF_A_CLUSTER), "On PostgreSQL: the nodes that share the store"
            ),
            "strategy": text("A group's restart strategy"),
            "parked": integer("The number of a worker's parked runs"),
            **_SESSION_COUNTS,
            **_PROCESS,
            **_SCHEDULE,
        },
        "Which further fields a row has depends on its `kind`",
    ),
    "Exit": record(
        {
            "cause": choice(get_args(Cause)),
            "message": text(),
            "at": or_null(time()),
            "pid": or_null(integer()),
            "code": or_null(integer("The exit status")),
            "signal": or_null(text("The name of the signal that killed the process")),
            "uptime_s": number(),
            "run": or_null(text("The run that was charged for this exit")),
        },
        {"traceback": or_null(text()), "output": text("The process's last lines of output")},
        "How a process ended",
    ),
    "DeadLetter": record(
        {
            "worker": text(),
            "session": text(),
            "run": or_null(text("Null for a message that was refused")),
            "reason": text(),
            "message": or_null(text("Why the run failed")),
            "at": or_null(time()),
            "retryable": boolean(),
        }
    ),
}
