"""One run of the harness, from the first start to the verdict."""

import contextlib
import itertools
import time
from collections import Counter
from dataclasses import dataclass

from .audit import audit, drain
from .census import Census, growth, take_census
from .checker import Violation, check
from .clients import Client, Laggard, traffic
from .faults import ENDS_A_SUPERVISOR, Faults
from .history import History
from .planner import Planner
from .rules import reason_of
from .stage import Stage
from .traces import traces

WITHOUT_PLANS = [Client] * 12 + [Laggard] * 2
CROWD = WITHOUT_PLANS + [Planner] * 8
PADDED = {"large_event", "padding", "large_state"}  # fields of a message

_STORM, _WARM_UP = 0.35, 0.15  # parts of the faults
_LONGEST_SEARCH = 180  # seconds after which a trial begins no further round


@dataclass
class Report:
    faults: Counter
    seconds: float
    history: History
    violations: list[Violation]
    measured: int  # faults between the two censuses
    start: Census | None
    end: Census | None
    grown: list[str]
    figures: dict[str, int]  # of this sort of faults

    @property
    def passed(self):
        return not self.violations and not self.grown

    @property
    def broken(self):
        """The names of those rules."""
        return {violation.rule for violation in self.violations}

    def __str__(self):
        history, total = self.history, self.faults.total()
        runs = [run for session in history.sessions.values() for run in session.runs]
        endings = Counter(map(reason_of, runs))
        padded = sum(not PADDED.isdisjoint(run.message) for run in runs)
        bursts = sum("burst" in run.message and run.status == "done" for run in runs)
        by_rule = Counter(violation.rule for violation in self.violations)
        lines = [
            f"{total:,} faults in {self.seconds:.0f} s ({total / self.seconds:.1f} a second)",
            *(f"  {n:>7,}  {kind.replace('_', ' ')}" for kind, n in self.faults.most_common()),
            *(f"{n:,} {what}" for what, n in self.figures.items()),
            *([f"{len(history.lapses):,} leases lapsed"] if history.lapses else ()),
            f"{len(runs):,} runs: " + ", ".join(f"{n:,} {how}" for how, n in endings.most_common()),
            f"{sum(run.attempts > 1 for run in runs):,} runs took more than one attempt",
            f"{sum(len(run.events) for run in runs):,} events logged, "
            f"{sum(len(reading.events) for reading in history.readings):,} read during the faults",
            f"{bursts:,} runs sent more to one mailbox than it holds",
            f"{sum(not run.attempts for run in runs):,} runs were stopped before they began",
            f"{padded:,} runs had a large event, message or state",
            *_of_plans(history),
            *(self._of_resources() if self.measured else ()),
            f"{len(self.violations):,} violations",
            *(f"  {n:>7,}  {rule.replace('_', ' ')}" for rule, n in by_rule.most_common()),
            *(f"  {violation}"[:500] for violation in self.violations[:30]),
        ]
        return "\n".join(lines)

    def _of_resources(self):
        yield f"before and after the last {self.measured:,} faults, with no supervisor restarted:"
        for name, before, after in zip(Census._fields, self.start, self.end, strict=True):
            remarks = " KiB" * (name == "memory") + "  NOT FLAT" * (name in self.grown)
            yield f"  {name:<12}{before:>9,}{after:>9,}{remarks}"


def _of_plans(history):
    steps, waits = traces(history, "step"), traces(history, "sleep", "wait", "ask", "map")
    ended = Counter(
        "timeout" if wait.outcome == "timeout" else wait.call["do"].replace("wait", "signal")
        for wait in waits
        if wait.values("returned")
    )
    delayed = [trace for trace in traces(history) if trace.call.get("letter", {}).get("delay")]
    return [
        f"{sum(step.has_finished for step in steps):,} steps finished, "
        f"{sum(len(step.values('executing')) > 1 for step in steps):,} were begun again, "
        f"{sum('returned' in step.since_it_returned() for step in steps):,} were recalled",
        f"{sum(bool(wait.values('parked')) for wait in waits):,} waits parked; these ended: "
        + ", ".join(f"{n:,} {kind}s" for kind, n in ended.most_common()),
        f"{sum(bool(one.letters) for one in delayed):,} delayed sends arrived, "
        f"{sum(one.has_finished and not one.letters for one in delayed):,} were taken back, "
        f"{sum('delay' in send.message for send in history.sends):,} runs were delayed",
    ]


def breaks(rules):
    """A condition for `until`: the history breaks all of these rules."""
    return lambda history: rules <= {violation.rule for violation in check(history)}


def run_trial(
    folder,
    count,
    *,
    seed,
    sort=Faults,
    cluster=False,
    settings=frozendict(),
    weights=None,
    crowd=CROWD,
    large=True,
    census=True,
    bug=None,
    draining=30,
    until=lambda history: True,
    on_fault=None,
):
    """A storm of every fault comes first. As a new supervisor would hide a leak, the rest spares
    their lives: a warm-up, a census, half of all the faults, and a census again. With no
    `census`, all is one storm.

    Before each census, the runs that are still open get `draining` seconds to end.

    Where a fault lands is a matter of timing, so no `count` is sure to bring a given situation
    about. Further rounds of `count` faults are added to the same history `until` it holds one.
    """
    storm, warm_up = round(count * _STORM), round(count * _WARM_UP)
    if not (census := census and sort.spares_supervisors):
        storm, warm_up = count, 0
    measured = count - storm - warm_up
    history, began, rounds = History(), time.monotonic(), itertools.count()
    with contextlib.ExitStack() as stack:

        def make_stage(*args, **more_settings):
            stage = Stage(folder, history, seed, bug, *args, **settings, **more_settings)
            return stack.enter_context(contextlib.closing(stage))

        faults = sort.set_up(stack, make_stage, cluster)
        stack.callback(faults.wait_for_thaw)
        stage, weights = faults.stage, weights or faults.weights
        sparing = {kind: n for kind, n in weights.items() if kind not in ENDS_A_SUPERVISOR}

        def endure(*stretches, large):
            name = f"{seed}.{next(rounds)}"
            clients = faults.possible_clients(crowd)
            with traffic(stage.addresses, history, name, clients, large=large):
                for stretch in stretches:
                    for _ in faults.deal(*stretch):
                        if on_fault:
                            on_fault(faults.landed.total())
            drain(stage, history, draining)
            return take_census(stage) if census else None

        def read_history():
            audit(stage.addresses, history)
            stage.pulses.catch_up()
            stage.read_notes()
            return history

        for node in stage.nodes:
            stage.start(node)
        start = endure((weights, storm), (sparing, warm_up), large=large)
        # A connection to PostgreSQL keeps buffers for the largest value that it has carried.
        end = endure((sparing, measured), large=False) if census else None
        while not until(read_history()) and time.monotonic() < began + _LONGEST_SEARCH:
            endure((weights, count), large=large)
        figures = faults.figures()
    grown = growth(start, end, len(stage.nodes)) if census else []
    seconds = time.monotonic() - began
    violations = check(history)
    return Report(faults.landed, seconds, history, violations, measured, start, end, grown, figures)
