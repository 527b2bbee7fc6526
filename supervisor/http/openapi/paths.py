"""Describes the routes of sessions, jobs, runs and the node."""

from ...core.lifecycles import LISTED_STATUSES
from ...core.sending import IF_BUSY, MOST_AT_ONCE
from .notation import (
    JSON,
    SSE,
    Json,
    Operation,
    anything,
    array,
    boolean,
    choice,
    header,
    integer,
    or_null,
    query,
    record,
    ref,
    reply,
    text,
    time,
)
from .schemas import EVENTS_URL, JOB_SESSION

_S = "/sessions/{worker}/{session}"
_NDJSON = "application/x-ndjson"

#: The options that any message can be sent with.
TERMS = (
    query("timeout", text("A duration, such as `30s`, after which the run fails with `deadline`")),
    query("deadline", time("Like `timeout`, but as a time with an offset")),
    query("delay", text("How long the run stays `delayed`, outside the mailbox")),
    query("at", time("Like `delay`, but as a time with an offset")),
    query("priority", integer("Higher goes first among the sessions that wait. The default is 0")),
    query("if_busy", choice(IF_BUSY, "What to do if there are open runs")),
    header("Idempotency-Key", text("A repeat with the same key and body gets the same run")),
    header("traceparent", text("The W3C trace context. A malformed one is ignored")),
)
_READING = (
    header("Last-Event-ID", integer("Start after the event with this id")),
    query("from", integer("Start at this id, unless there is a `Last-Event-ID`")),
    query("format", choice(("json", "text", "ndjson"), "`text` is SSE with bare strings")),
)
_SENDING = (
    query("wait", boolean("Answer with the result, once the run has ended")),
    query("last", boolean("In a stream, send only the run's terminal event")),
    query("block", text("How long to wait for room in a full mailbox, such as `30s`")),
    *TERMS,
    *_READING,
)
_LIMIT = query("limit", integer("Rows in a page") | {"minimum": 1, "maximum": 1000, "default": 100})
_SIGNATURE = query("sig", text("From a URL that the node handed out. It stands in for the token"))
_NEXT = {"next": or_null(text("The URL of the next page"))}
_IDS = {JSON: array(text(), "Runs' ids") | {"minItems": 1, "maxItems": MOST_AT_ONCE}}

_STREAMS = {
    SSE: text(
        "Each event has `id`, `event` and one line of JSON as `data`. A run ends with `done`, "
        "`failed` or `cancelled`. After a `rewind`, drop that run's events from its `from` on"
    ),
    _NDJSON: ref("EventLine"),
}
_NOTHING_LEFT = reply("No event is left to send")
_EVENTS = {200: reply("The events", other=_STREAMS), 204: _NOTHING_LEFT}


def _send(path: str, name: str, summary: str, place: Json) -> Operation:
    """Describes a route that sends a message. `place` has the answer's fields for the session."""
    replies = {
        200: reply(
            "The result, with `wait`. The run's events, if `Accept` asks for a stream",
            record({"run": text(), **place, "result": anything()}),
            other=_STREAMS,
            X_Run_Id=text("On a stream"),
            X_Session_Id=text("On the stream of a job"),
            Content_Location=text("On a stream: the signed URL at which to resume it"),
        ),
        202: reply(
            "The message is on disk", record({"run": text(), **place, "events": EVENTS_URL})
        ),
        204: _NOTHING_LEFT,
    }
    refusals, body = (404, 409, 410, 422, 429), {JSON: anything("The handler's message")}
    return Operation(f"POST {path}", name, "send", summary, replies, refusals, _SENDING, body)


def _on_a_run(to_read: str, to_act: str, suffix: str, *which: Json) -> list[Operation]:
    """Describes the routes of one run, which exist both under its session and under `/runs`."""
    return [
        Operation(
            f"GET {to_read}",
            f"getRun{suffix}",
            "read",
            "Describe a run, with its first steps",
            {200: reply("The run", ref("RunWithSteps"))},
            [404],
        ),
        Operation(
            f"GET {to_read}/steps",
            f"listSteps{suffix}",
            "read",
            "List a run's steps and waits",
            {200: reply("A page of steps", ref("Steps"))},
            [404],
            [query("from", integer("The `number` to start at"))],
        ),
        Operation(
            f"POST {to_act}/cancel",
            f"cancelRun{suffix}",
            "control",
            "Cancel a run",
            {
                200: reply(
                    "The cancel is on disk",
                    record(
                        {"run": or_null(text()), "cancelled": boolean("False if no run was open")}
                    ),
                )
            },
            [404],
            which,
        ),
        Operation(
            f"POST {to_act}/signals/{{name}}",
            f"signalRun{suffix}",
            "control",
            "Give a value to a run's `ctx.wait(name)`",
            {202: reply("The signal is on disk", record({"run": text(), "signal": text()}))},
            [404, 409, 429],
            which,
            {JSON: anything("The value")},
            "The signal may arrive before the wait begins. A repeat of the same value is accepted.",
        ),
    ]


SESSIONS = [
    _send(_S, "sendMessage", "Send a message to a session", {}),
    Operation(
        f"GET {_S}/events",
        "readSessionEvents",
        "read",
        "Read a session's events, until it is idle",
        _EVENTS,
        [404, 410],
        [
            *_READING,
            query("run", text("Send only this run's events")),
            query("follow", boolean("Stay open, even if the session does not exist yet")),
            _SIGNATURE,
        ],
    ),
    Operation(
        f"GET {_S}",
        "getSession",
        "read",
        "Describe a session",
        {200: reply("The session", ref("Session"))},
        [404],
    ),
    Operation(
        f"DELETE {_S}",
        "deleteSession",
        "control",
        "Cancel a session's runs, and erase it",
        {204: reply("The session is deleted")},
        [404],
    ),
    Operation(
        f"GET {_S}/state",
        "getState",
        "read",
        "Read `ctx.state`, as last committed",
        {200: reply("The state, with bytes as base64 and keys as strings", {"type": "object"})},
        [404],
    ),
    Operation(
        f"GET {_S}/runs",
        "listRunsInSession",
        "read",
        "List a session's runs, oldest first",
        {200: reply("A page of runs", record({"runs": array(ref("Run")), **_NEXT}))},
        [404],
        [query("from", integer("The `number` to start at")), _LIMIT],
    ),
    *_on_a_run(
        f"{_S}/runs/{{run}}", _S, "InSession", query("run", text("By default, the current run"))
    ),
    Operation(
        f"GET {_S}/runs/{{run}}/artifacts/{{artifact}}",
        "downloadArtifact",
        "read",
        "Download a file that a run attached",
        {
            status: reply(what, other={"application/octet-stream": {}}, ETag=text("Its SHA-256"))
            for status, what in ((200, "The file"), (206, "The requested range"))
        }
        | {304: reply("The file's `ETag` matches `If-None-Match`", ETag=text())},
        [404, 412, 416],
        [
            _SIGNATURE,
            header("Range", text("One range of bytes. With several, the whole file is sent")),
            *(
                header(name, text("An `ETag`"))
                for name in ("If-Range", "If-Match", "If-None-Match")
            ),
        ],
    ),
    Operation(
        "GET /sessions/{worker}",
        "listSessions",
        "read",
        "List a worker's sessions, by name",
        {
            200: reply(
                "A page of sessions", record({"sessions": array(ref("SessionOutline")), **_NEXT})
            )
        },
        [404],
        [
            query("prefix", text("List only the names that start with this")),
            query("after", text("Start after this name")),
            _LIMIT,
        ],
    ),
]

_OUTCOME = record(
    {"run": text(), "status": choice(("done", "failed", "cancelled"))},
    {"result": anything(), "error": ref("Failure")},
)
JOBS = [
    _send("/jobs/{worker}", "sendJob", "Send a message that gets a fresh session", JOB_SESSION),
    Operation(
        "POST /jobs/{worker}/batch",
        "sendJobs",
        "send",
        f"Send up to {MOST_AT_ONCE:,} jobs",
        {202: reply("The runs of the jobs that are on disk", record({"runs": array(text())}))},
        [404, 409, 429],
        [query("from", integer("The number of the first job")), *TERMS],
        {_NDJSON: anything("A line of JSON for each job, within `limits.message` in all")},
        "Jobs are accepted in order, up to the first line that is bad or finds no room, so send "
        "the rest again. The answer is an error only if the first line is refused. With an "
        "`Idempotency-Key`, the same key, number and message are the same job.",
    ),
    Operation(
        "POST /runs/results",
        "waitForResults",
        "read",
        "Wait for the results of many runs, in order",
        {200: reply("The runs that have ended", record({"runs": array(_OUTCOME)}))},
        [404],
        body=_IDS,
        description="Waits for the first run to end. Returns that run and those after it, "
        "stopping at the first open run or at about 2 MiB. After 20 s it returns an empty list, "
        "so ask again. The status is 404 if the first run is unknown or has expired.",
    ),
    Operation(
        "POST /runs/cancel",
        "cancelRuns",
        "control",
        "Cancel many runs",
        {200: reply("The runs that were open", record({"runs": array(text())}))},
        body=_IDS,
    ),
]

RUNS = [
    Operation(
        "GET /runs",
        "listRuns",
        "read",
        "List runs, newest first by when they were accepted",
        {200: reply("A page of runs", record({"runs": array(ref("RunOutline")), **_NEXT}))},
        [404],
        [
            query("worker", text()),
            query("status", choice(LISTED_STATUSES)),
            query("since", text("A time, or an age such as `2h`")),
            query("before", text("The cursor in `next`")),
            _LIMIT,
        ],
    ),
    *_on_a_run("/runs/{run}", "/runs/{run}", ""),
    Operation(
        "GET /runs/{run}/events",
        "readRunEvents",
        "read",
        "Read a run's events, until it ends",
        _EVENTS,
        [404, 410],
        _READING,
    ),
    Operation(
        "POST /runs/{run}/retry",
        "retryRun",
        "control",
        "Send a dead letter's message again",
        {202: reply("The new run", record({"run": text(), "retry_of": text()}))},
        [404, 409, 429],
        [query("fresh", boolean("Drop its checkpoint, steps and signals"))],
    ),
]

_DEAD_LETTERS = record(
    {
        "worker": text(),
        "failed": integer("The number of failed runs"),
        "refused": integer("The number of refused messages"),
        "dropped": integer("Refusals that were not noted, past `limits.dead_letters`"),
        "letters": array(ref("DeadLetter"), "The latest 50 of each kind"),
    }
)
_ALL_WORKERS = "The token must be for all workers."
NODE = [
    Operation(
        "GET /healthz",
        "checkHealth",
        "no token",
        "Liveness",
        {200: reply("The supervisor is running", record({"status": choice(["ok"])}))},
    ),
    Operation(
        "GET /readyz",
        "checkReadiness",
        "no token",
        "Readiness",
        {200: reply("The node is ready", record({"status": choice(["ready"])}))},
        [503],
        description="The status is 503 while a worker has no ready process, the store is failing, "
        "or the node is full or stopping.",
    ),
    Operation(
        "GET /metrics",
        "getMetrics",
        "metrics",
        "Metrics for Prometheus",
        {
            200: reply(
                "In the format that `Accept` asks for",
                other={"text/plain": text(), "application/openmetrics-text": text()},
            )
        },
    ),
    Operation(
        "POST /services/{name}/restart",
        "restartService",
        "control",
        "Restart a worker, a program or a group on this node",
        {200: reply("Its new processes are ready", record({"restarted": text()}))},
        [404],
        description=f"A stopped service is started. {_ALL_WORKERS}",
    ),
    Operation(
        "GET /debug/actors",
        "getStatus",
        "read",
        "The rows of `status --json`",
        {200: reply("The tree, as a list", array(ref("StatusRow")))},
        parameters=[query("history", boolean("Add each process's exits and resource samples"))],
        description=_ALL_WORKERS,
    ),
    Operation(
        "GET /debug/dead-letters",
        "listDeadLetters",
        "read",
        "Failed runs and refused messages",
        {200: reply("An item for each worker", array(_DEAD_LETTERS))},
        description=_ALL_WORKERS,
    ),
    Operation(
        "GET /openapi.json",
        "getDescription",
        "any token",
        "This description",
        {200: reply("OpenAPI 3.1", {"type": "object"})},
    ),
]
