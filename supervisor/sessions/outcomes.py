"""Reads how runs have ended, many at a time, for a caller who knows only their ids."""

from collections.abc import Iterator, Sequence

from ..core.errors import NotFound
from ..core.records import Outcome
from ..store.port import Store

_FIRST_READ = 64  # runs in the first read; each further read takes twice as many
_SMALL = 2**12  # bytes up to which a result is read together with its run
_PAGE_BYTES = 2**21


def read_outcomes(store: Store, ids: Sequence[str]) -> list[Outcome]:
    """Returns the runs' outcomes in order, up to the first open run or a full page.

    If the very first run is open, it is returned alone and with no data, so that the caller can
    wait for it. This function blocks.
    """
    page: list[Outcome] = []
    size = 0
    for outcome in _in_order(store, ids):
        if outcome and outcome.last_id is None and not page:
            return [outcome]
        if not outcome or outcome.size is None or size > _PAGE_BYTES:
            break
        page.append(outcome)
        size += outcome.size
    large = [(one.key, one.last_id or 0) for one in page if one.data is None]
    read_apart = {batch.run: batch.data for batch in store.log.at(large)} if large else {}
    for place, outcome in enumerate(page):
        outcome.data = outcome.data or read_apart.get(outcome.run)
        if outcome.data is None:  # the result has expired since its run was read
            del page[place:]
    if not page:
        raise no_such_run(ids[0])
    return page


def no_such_run(run_id: str) -> NotFound:
    return NotFound("unknown_run", f"there is no run {run_id!r}, or it has expired")


def _in_order(store: Store, ids: Sequence[str]) -> Iterator[Outcome | None]:
    """Yields each run's outcome, or None if there is no such run.

    It reads in growing batches, since the caller stops at the first open run and most of the runs
    may still be open.
    """
    start, count = 0, _FIRST_READ
    while some := ids[start : start + count]:
        found = store.runs.outcomes(set(some), _SMALL)
        yield from map({outcome.run: outcome for outcome in found}.get, some)
        start, count = start + count, count * 2
