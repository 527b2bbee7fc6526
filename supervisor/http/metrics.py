"""What /metrics shows. Its labels are bounded by the configuration: none is a session."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import accumulate
from typing import Any, get_args

from prometheus_client import CollectorRegistry, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector
from starlette.responses import Response

from .. import status
from ..core.errors import Unavailable
from ..core.exits import Cause
from ..node import Node
from ..sessions.service import BOUNDS, Durations
from .responses import NO_STORE

_PREFIX = "supervisord_lite_"
_RESOURCES = {
    "cpu_percent": ("cpu_percent", "CPU use, where 100 is one core."),
    "rss_bytes": ("resident_memory_bytes", "Resident memory."),
    "open_files": ("open_fds", "Open file descriptors."),
    "threads": ("threads", "Threads."),
    "uptime_s": ("uptime_seconds", "Time since the process started."),
}
_ENDINGS = ("done", "failed", "cancelled")

type _Samples = Iterable[tuple[list[str], float]]


async def scrape(node: Node, accept: str) -> Response:
    rows, dead = await status.rows(node), []
    with suppress(Unavailable):  # the other metrics matter most while the store is down
        count = node.sessions.dead_letters.recent_counts
        dead = [await count(name) for name in node.config.workers]
    registry = CollectorRegistry()  # the default registry belongs to the host application
    registry.register(_Snapshot(node, rows, dead))
    encode, content_type = choose_encoder(accept)
    return Response(encode(registry), headers={"Content-Type": content_type, **NO_STORE})


class _Snapshot(Collector):
    def __init__(self, node: Node, rows: list[status.Row], dead: list[dict[str, Any]]) -> None:
        self._node = node
        self._sessions = node.sessions
        self._workers = list(node.config.workers)
        self._rows = rows
        self._dead = dead

    def collect(self) -> Iterator[Metric]:
        for part in (self._processes, self._mailboxes, self._runs, self._store):
            yield from part()

    def _processes(self) -> Iterator[Metric]:
        services = self._node.tree.services
        # Leave out processes that are starting or stopping. Such a process has its pid in its path,
        # so each would create a new time series.
        steady = [
            row for row in self._rows if "rss_bytes" in row and not _is_starting_or_stopping(row)
        ]
        up = (([row["path"]], row["state"] == "running") for row in steady)
        yield _gauge("process_up", "1 if the process is running and ready.", ["path"], up)
        for field, (name, text) in _RESOURCES.items():
            samples = (([row["path"]], row[field]) for row in steady if row[field] is not None)
            yield _gauge(f"process_{name}", text, ["path"], samples)
        ready = (([name], service.ready) for name, service in services.items())
        yield _gauge("service_ready", "1 if the worker or program is ready.", ["service"], ready)
        restarts = (
            ([name, cause], service.history.causes[cause])
            for name, service in services.items()
            for cause in get_args(Cause)  # zeros too, or increase() would miss the first
        )
        yield _counter("restarts", "Restarts, by their cause.", ["service", "cause"], restarts)

    def _mailboxes(self) -> Iterator[Metric]:
        sessions: dict[str, list[status.Row]] = defaultdict(list)
        for row in self._rows:
            if row["kind"] == "session":
                sessions[row["parent"][1:]].append(row)
        waiting, fullest, capacity = [], [], []
        for name, config in self._node.config.workers.items():
            unfinished = self._sessions.open_runs(name)
            begun = sum(map(_counts_as_open, sessions[name]))
            waiting.append(([name], max(unfinished - begun, 0)))
            fullest.append(([name], max((row["mailbox_len"] for row in sessions[name]), default=0)))
            capacity.append(([name], config.mailbox))
        yield _gauge("mailbox_depth", "Messages waiting in all mailboxes.", ["worker"], waiting)
        yield _gauge("mailbox_depth_max", "Messages in the fullest mailbox.", ["worker"], fullest)
        yield _gauge("mailbox_capacity", "The size of each mailbox.", ["worker"], capacity)
        sent = (([name], self._sessions.deliveries(name)) for name in self._workers)
        yield _gauge("deliveries", "Sends that wait to enter a mailbox.", ["worker"], sent)
        kinds = ("failed", "refused", "dropped")
        dead = (([one["worker"], kind], one[kind]) for one in self._dead for kind in kinds)
        yield _gauge("dead_letters", "Dead letters.", ["worker", "kind"], dead)

    def _runs(self) -> Iterator[Metric]:
        counted = self._sessions.metrics
        ended = (([w, end], counted.ended[w, end]) for w in self._workers for end in _ENDINGS)
        yield _counter("runs", "Runs that this node has ended.", ["worker", "status"], ended)
        parked = (([row["path"][1:]], row["parked"]) for row in self._rows if "parked" in row)
        yield _gauge("runs_parked", "Runs that wait with no process.", ["worker"], parked)
        queued = (([worker], counted.queued[worker]) for worker in self._workers)
        yield _histogram("queue_seconds", "From acceptance to the first try.", ["worker"], queued)

    def _store(self) -> Iterator[Metric]:
        sessions = self._sessions
        commits = sessions.metrics.commits
        yield _histogram("commit_seconds", "The time of a group commit.", [], [([], commits)])
        works = sessions.can_write
        yield _gauge("store_up", "1 if this node can write to its store.", [], [([], works)])
        skew = "How far this node's clock is ahead of the store's."
        yield _gauge("clock_skew_seconds", skew, [], [([], sessions.clock_skew)])


def _counts_as_open(session: status.Row) -> bool:
    """Whether the session's run has left the mailbox but is counted among the open runs."""
    return session["state"] == "running" or bool(session["waiting_for"] and session["mailbox_len"])


def _is_starting_or_stopping(row: status.Row) -> bool:
    return row["kind"] == "process" and row["path"].split("/")[2] in ("starting", "stopping")


def _gauge(name: str, text: str, labels: list[str], samples: _Samples) -> Metric:
    return _filled(GaugeMetricFamily(_PREFIX + name, text, labels=labels), samples)


def _counter(name: str, text: str, labels: list[str], samples: _Samples) -> Metric:
    return _filled(CounterMetricFamily(_PREFIX + name, text, labels=labels), samples)


def _filled(family: GaugeMetricFamily | CounterMetricFamily, samples: _Samples) -> Metric:
    for values, number in samples:
        family.add_metric(values, float(number))
    return family


def _histogram(
    name: str, text: str, labels: list[str], samples: Iterable[tuple[list[str], Durations]]
) -> Metric:
    family = HistogramMetricFamily(_PREFIX + name, text, labels=labels)
    bounds = [*(str(float(bound)) for bound in BOUNDS), "+Inf"]
    for values, durations in samples:
        buckets = list(zip(bounds, accumulate(durations.counts), strict=True))
        family.add_metric(values, buckets, durations.total)
    return family
