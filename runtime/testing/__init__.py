"""Runs a handler on the real attempt loop, in the caller's process, for unit tests.

Sleeps and timeouts take no real time, and the run is parked at every wait. So code outside steps
runs again as often as it ever could in production, which exposes a handler that is unsafe to run
again.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

from ..values import Codec
from .passes import Faults, Run
from .record import HandlerRaised, Outcome, Record
from .waits import Waits

__all__ = ["HandlerRaised", "Outcome", "run"]


def run(
    handler: Any,
    message: Any = None,
    *,
    state: dict[Any, Any] | None = None,
    options: dict[str, Any] | None = None,
    signals: Mapping[str, Any] | None = None,
    workers: Mapping[str, Any] | None = None,
    crash_after: int | str | None = None,
    crash_in: str | None = None,
    cancel_after: int | str | None = None,
    max_wakes: int = 1000,
) -> Outcome:
    """Runs the handler on one message, and returns what a supervisor would have stored.

    `signals` maps the name of each wait to its value. `workers` maps each worker that is asked to a
    stand-in handler. If nothing can end a wait, or after `max_wakes` wakes, the run is left as
    "parked".

    `crash_after` ends the first attempt as a kill would, after that many events or once the step of
    that name is stored. `crash_in` does so just before the named step is stored. `cancel_after`
    takes the same values as `crash_after`, and cancels the run at that point.
    """
    codec, workers = Codec(), workers or {}
    record = Record(codec.pack(state or {}, "state"))
    stand_ins = {
        name: partial(run, stand_in, signals=signals, workers=workers, max_wakes=max_wakes)
        for name, stand_in in workers.items()
    }
    waits = Waits(record, signals or {}, stand_ins)
    faults = Faults(crash_after, crash_in, cancel_after)
    encoded = codec.json(message, "message", codec.message)
    Run(handler, options or {}, encoded, record, waits, faults).finish(max_wakes)
    for name in (faults.crash_after, faults.crash_in, faults.cancel_after):
        if isinstance(name, str):
            raise ValueError(f"the run finished no step named {name!r}")
    return record.final_outcome()
