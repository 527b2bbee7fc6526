"""The tree of a node as a list of rows, for `status`, /debug/actors and the dashboard."""

import os
import time
from typing import Any, NamedTuple

from msgspec import to_builtins

from .core.errors import Unavailable
from .node import Node
from .processes.child import Child
from .processes.gauges import Gauge, Usage
from .processes.history import Seat
from .processes.replica import Replica
from .processes.service import Service
from .schedules.rows import fields_of

type Row = dict[str, Any]

_WORST_FIRST = ("backoff", "starting", "stopping", "running", "failed", "stopped")
_own_gauge = Gauge(os.getpid(), running_already=True)


class _View(NamedTuple):
    history: bool
    families: dict[int, list[int]]
    count_to: int | None


async def rows(
    node: Node, name: str | None = None, *, history: bool = False, count_to: int | None = None
) -> list[Row]:
    """Returns the rows of the whole tree, or of the service, group or schedule called `name`.

    `history` adds each process's exits and resource samples. Each worker's parked runs are counted
    only up to `count_to`, which bounds the cost of the query.
    """
    config, view = node.tree.config, _View(history, node.tree.lineage.members(), count_to)
    if name is not None:
        if name in config.schedules and name not in (*config.services, *config.groups):
            found = await _schedule_rows(node, config.schedules[name].target)
            return [row for row in found if row["name"] == name]
        config.named(name)
        return await _branch(node, name, view)
    tops = [n for n in (*config.groups, *node.tree.services) if config.group_of(n) is None]
    below = [row for top in tops for row in await _branch(node, top, view)]
    root = _row("/", None, "supervisor", "stopping" if node.stopping else "running")
    _sum_up(root, [row for row in below if row["kind"] in ("worker", "program")])
    root |= {"node": config.settings.node, "url": node.url}
    root |= _process_fields(os.getpid(), _own_gauge.read(), node.started_at, None)
    if node.on_postgres and (config.workers or config.listen):
        root |= await _cluster(node)
    return [root, *below]


async def _branch(node: Node, name: str, view: _View) -> list[Row]:
    config, groups = node.tree.config, node.tree.groups
    parent = "/" + (config.group_of(name) or "")
    if name not in config.groups:
        service = node.tree.services.get(name)  # a reload may be removing the service
        if service is None:
            return []
        return await _service_rows(node, service, parent, view) + await _schedule_rows(node, name)
    group = config.groups[name]
    below = [row for member in group.members for row in await _branch(node, member, view)]
    members = [row for row in below if row["parent"] == f"/{name}"]
    states = {row["state"] for row in members}
    state = next((state for state in _WORST_FIRST if state in states), "stopped")
    row = _row(f"/{name}", parent, "group", "failed" if name in groups.failed else state)
    _sum_up(row, members)
    return [row | {"restarts": groups.restarts[name], "strategy": group.strategy}, *below]


async def _service_rows(node: Node, service: Service, parent: str, view: _View) -> list[Row]:
    path = f"/{service.name}"
    row = _row(path, parent, service.kind, service.state)
    replicas = sorted(service.replicas, key=lambda replica: _in_seat_order(replica.seat))
    below = [_replica_row(service, replica, view) for replica in replicas]
    if service.kind == "program" and len(below) == 1:
        return [below[0] | row | {"restarts": service.restarts}]
    for child in service.children - {replica.child for replica in replicas}:
        state = "starting" if child.ready_at is None else "stopping"
        leaving = _row(f"{path}/{state}/{child.pid}", path, "process", state)
        below.append(leaving | {"handled": child.handled} | _child_fields(child, None, view))
    _sum_up(row, below)
    row["restarts"] = service.restarts
    if service.kind == "worker":
        try:
            row["parked"] = await node.sessions.queries.parked(service.name, view.count_to)
            below += await _session_rows(node, service.name)
        except Unavailable as error:
            row["note"] = error.message
    return [row, *below]


async def _session_rows(node: Node, worker: str) -> list[Row]:
    queries = node.sessions.queries
    return [
        _row(f"/{worker}/sessions/{session.name}", f"/{worker}", "session", "")
        | queries.summary(session)
        for session in await queries.active(worker)
    ]


async def _schedule_rows(node: Node, service: str) -> list[Row]:
    config, ticks, trouble = node.tree.config, {}, {}
    schedules, kind = (
        config.schedules_of(service),
        "worker" if service in config.workers else "program",
    )
    try:
        ticks = await node.schedules.ticks(kind) if schedules else {}
    except Unavailable as error:
        trouble = {"note": error.message}
    return [
        _row(f"/{service}/schedules/{name}", f"/{service}", "schedule", "scheduled")
        | fields_of(name, schedule, ticks.get(name))
        | trouble
        for name, schedule in schedules.items()
    ]


def _replica_row(service: Service, replica: Replica, view: _View) -> Row:
    seat, child = service.history.seat(replica.seat), replica.child
    row = _row(f"/{service.name}/{replica.seat}", f"/{service.name}", "process", replica.state)
    row["restarts"], row["handled"] = seat.restarts, seat.handled + (child.handled if child else 0)
    row |= _child_fields(child, seat, view) | {"note": replica.note or (child and child.note)}
    if view.history:
        row |= {"exits": to_builtins(list(seat.exits)), "samples": seat.series()}
    return row


def _child_fields(child: Child | None, seat: Seat | None, view: _View) -> Row:
    if child and child.gauge:
        return _process_fields(child.pid, child.usage(view.families), child.started_at, seat)
    return _process_fields(None, None, None, seat)


def _process_fields(
    pid: int | None, usage: Usage | None, started_at: float | None, seat: Seat | None
) -> Row:
    last_exit = to_builtins(seat.exits[-1]) if seat and seat.exits else None
    if last_exit:
        del last_exit["traceback"], last_exit["output"]
    return {
        "pid": pid,
        **(usage._asdict() if usage else dict.fromkeys(Usage._fields)),
        "uptime_s": None if started_at is None else round(time.monotonic() - started_at, 3),
        "last_exit": last_exit,
    }


async def _cluster(node: Node) -> Row:
    try:
        return {"nodes": await node.sessions.queries.nodes()}
    except Unavailable as error:
        return {"nodes": [], "note": error.message}


def _row(path: str, parent: str | None, kind: str, state: str) -> Row:
    return {
        "path": path,
        "parent": parent,
        "kind": kind,
        "state": state,
        "restarts": 0,
        "handled": 0,
    }


def _sum_up(row: Row, children: list[Row]) -> None:
    for field in ("restarts", "handled"):
        row[field] = sum(child[field] for child in children)


def _in_seat_order(seat: str) -> tuple[str, int]:
    kind, _, number = seat.partition("/")
    return kind, int(number)
