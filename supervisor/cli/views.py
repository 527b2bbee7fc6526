"""How `status` and `dead-letters` look in a terminal."""

import contextlib
import json
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import click
lazy from rich.live import Live
lazy from rich.text import Text

from ..core.errors import Error
from ..core.units import show_duration, show_size
from .tables import cell, columns, waited_for, when
from .text import printable
lazy from ..core.keys import key_of

type Row = dict[str, Any]

_COLOURS = {"running": "green", "failed": "red", "idle": "bright_black", "stopped": "bright_black"}
_BARS = "▁▂▃▄▅▆▇█"
_SPARKLINE = 48
_SESSIONS_SHOWN = 20
_EXITS_SHOWN = 5
_SERIES: dict[str, tuple[str, Callable[[float], str]]] = {
    "cpu_percent": ("cpu", "{:.0f}%".format),
    "rss_bytes": ("memory", show_size),
    "open_files": ("files", "{:.0f}".format),
    "threads": ("threads", "{:.0f}".format),
}


def show_status(rows: list[Row], as_json: bool) -> None:
    click.echo(json.dumps(rows) if as_json else _status_text(rows))


def watch(fetch: Callable[[], list[Row]], as_json: bool) -> None:
    rows, problem = fetch(), ""
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
        live = None
        if sys.stdout.isatty() and not as_json:
            live = stack.enter_context(Live(screen=True, auto_refresh=False))
        while True:
            if live:
                live.update(Text.from_ansi(_status_text(rows) or problem), refresh=True)
            else:
                show_status(rows, as_json)
            time.sleep(1)
            try:
                rows = fetch()
            except Error as error:
                rows, problem = [], printable(error.message)


def show_dead_letters(action: str, result: list[Row]) -> None:
    if action == "retry":
        for row in result:
            click.echo(f"{row['session']}: sent again as run {row['run']}")
        return click.echo(f"retried {len(result)}")
    failed, refused, dropped = (sum(r[k] for r in result) for k in ("failed", "refused", "dropped"))
    table = [
        [
            cell(key_of(one["worker"], row["session"])),
            row["run"] or "-",
            when(row["at"]),
            row["reason"],
            cell(row["message"] or "")[:200],
        ]
        for one in result
        for row in one["letters"]
    ]
    if table and action == "list":
        click.echo(columns([["SESSION", "RUN", "AT", "REASON", "MESSAGE"], *table]))
    older = f", and {dropped} older refusals that were dropped" if dropped else ""
    verb = "purged " if action == "purge" else ""
    return click.echo(f"{verb}{failed} failed, {refused} refused{older}")


def _status_text(rows: list[Row]) -> str:
    if not rows:
        return ""
    children: dict[str, list[Row]] = defaultdict(list)
    for row in rows:
        children[row["parent"]].append(row)
    paths = {row["path"] for row in rows}
    tops = [row for row in rows if row["parent"] not in paths]
    head = ["NAME", "STATE", "PID", "CPU", "MEMORY", "UPTIME", "RESTARTS", "HANDLED", ""]
    blocks = [columns([head, *(line for top in tops for line in _tree(top, children, "", ""))])]
    if nodes := rows[0].get("nodes"):
        blocks.append(columns([["NODE", "STATE", "SKEW", "SERVES", ""], *map(_node, nodes)]))
    shown: set[str] = set()
    blocks += [_history(row, shown) for row in rows if "exits" in row]
    return "\n\n".join(blocks)


def _tree(row: Row, children: dict[str, list[Row]], stem: str, indent: str) -> Iterator[list[str]]:
    name = row.get("node") or row["path"].removeprefix(f"{row['parent']}/").lstrip("/")
    measured = row.get("rss_bytes") is not None
    yield [
        stem + cell(name),
        click.style(row["state"], fg=_COLOURS.get(row["state"], "yellow")),
        str(row.get("pid") or ""),
        f"{row['cpu_percent']:.1f}%" if measured else "",
        show_size(row["rss_bytes"]) if measured else "",
        show_duration(row["uptime_s"]) if measured else "",
        str(row["restarts"]),
        str(row["handled"]),
        cell(_remark(row)),
    ]
    below = [child for child in children[row["path"]] if child["kind"] != "session"]
    sessions = [child for child in children[row["path"]] if child["kind"] == "session"]
    below += sorted(sessions, key=lambda one: (one["state"] == "idle", one["state"] == "parked"))[
        :_SESSIONS_SHOWN
    ]
    hidden = len(sessions) - _SESSIONS_SHOWN
    for child in below:
        branch, trunk = ("└─ ", "   ") if child is below[-1] and hidden <= 0 else ("├─ ", "│  ")
        yield from _tree(child, children, indent + branch, indent + trunk)
    if hidden > 0:
        yield [f"{indent}└─ {hidden} more sessions"]


def _remark(row: Row) -> str:
    if row["kind"] == "schedule":
        return _ticks(row)
    if row.get("note"):
        return str(row["note"])
    if row["kind"] == "session":
        mailbox = f"mailbox {row['mailbox_len']}/{row['mailbox_cap']}"
        if row["state"] == "parked":
            mailbox = f"waits for {waited_for(row['waiting_for'])}, {mailbox}"
        return mailbox + (f", backlog {row['backlog_len']}" if row["backlog_len"] else "")
    if row.get("parked"):
        return f"{row['parked']:,} parked"
    if row.get("last_exit") and row["restarts"]:
        return f"last exit: {row['last_exit']['message']}"
    return str(row.get("url") or row.get("strategy") or "")


def _ticks(row: Row) -> str:
    last = when(row["last_at"]) if row["last_at"] else "never"
    parts = [
        row["next_at"] and f"last {last}, next {when(row['next_at'])}",
        row["skipped"] and f"{row['skipped']:,} skipped",
        row["note"],
    ]
    return ", ".join(filter(None, parts))


def _node(node: Row) -> list[str]:
    warning = "warning: its clock disagrees with the store's" if node["skewed"] else ""
    return [
        cell(node["name"]) + (" (this)" if node["this"] else ""),
        "alive" if node["alive"] else "gone",
        f"{node['skew_s']:+.3f}s",
        " ".join(node["serving"]),
        click.style(warning, fg="yellow"),
    ]


def _history(row: Row, shown: set[str]) -> str:
    """Formats a row's resource history and recent exits.

    `shown` collects the tracebacks and output already printed, so that each appears only once.
    """
    lines, samples = [click.style(row["path"], bold=True)], row["samples"]
    if samples["at"]:
        lines[0] += f", over {show_duration(max(samples['at'][-1] - samples['at'][0], 0))}"
        for field, (label, show) in _SERIES.items():
            values = samples[field]
            figures = f"last {show(values[-1])}, peak {show(max(values))}"
            lines.append(f"  {label:<8}{_sparkline(values)}  {figures}")
    for exit in row["exits"][-_EXITS_SHOWN:]:
        run = f", in run {exit['run']}" if exit["run"] else ""
        lines.append(f"  {when(exit['at'])}  {exit['cause']}: {cell(exit['message'])}{run}")
        detail = printable(exit["traceback"] or exit["output"])
        if detail in shown:
            lines[-1] += click.style(" (as above)", dim=True)
        elif detail and exit["cause"] not in ("stopped", "recycled"):
            shown.add(detail)
            lines += [click.style(f"      {line}", dim=True) for line in detail.splitlines()[-20:]]
    return "\n".join(lines)


def _sparkline(values: Sequence[float]) -> str:
    step = -(-len(values) // _SPARKLINE)
    peaks = [max(values[start : start + step]) for start in range(0, len(values), step)]
    return "".join(_BARS[round(peak / (max(peaks) or 1) * (len(_BARS) - 1))] for peak in peaks)
