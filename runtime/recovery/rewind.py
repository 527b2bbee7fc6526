"""Works out what a `rewind` event voids, and what must be logged again after it.

A rewind voids all of its run's events from one id on. That range may include events that should
stay, as when steps stream concurrently. Those are logged again after the rewind.
"""

from collections.abc import Iterable, Iterator, Sequence

from ..events import REWIND
from ..values import decode_json
from ..wire import Logged, Void

#: The step name given to an event outside steps that came before the checkpoint, but is logged
#: again after it. No pass will repeat such an event, so it must not be taken for part of the tail.
BEHIND_CHECKPOINT = ""


def voided_ids(batches: Iterable[Logged]) -> list[range]:
    """Returns the ids that the rewinds in these batches void. Each range includes its rewind."""
    return [
        range(decode_json(line)["from"], event_id + 1)
        for first_id, name, lines, _ in batches
        if name == REWIND
        for event_id, line in enumerate(lines.split(b"\n"), first_id)
    ]


def standing_lines(batch: Logged, voided: Sequence[range]) -> bytes:
    """Returns the batch's lines that are not voided. A rewind only ever voids a batch's end."""
    first_id, _, lines, _ = batch
    cuts = [ids.start - first_id for ids in voided if first_id < ids.stop]
    return b"\n".join(lines.split(b"\n")[: max(min(cuts), 0)]) if cuts else lines


def standing(batches: Iterable[Logged], voided: Sequence[range]) -> Iterator[Logged]:
    """Yields the batches without the rewind events, and without the events that those voided."""
    for batch in batches:
        if lines := standing_lines(batch, voided):
            yield batch[0], batch[1], lines, batch[3]


def split_at(batch: Logged, event_id: int) -> list[Logged]:
    """Splits the batch in two before `event_id`, or returns it whole if the id is not inside it."""
    first_id, name, lines, step = batch
    if not first_id < event_id <= first_id + lines.count(b"\n"):
        return [batch]
    *head, rest = lines.split(b"\n", event_id - first_id)
    return [(first_id, name, b"\n".join(head), step), (event_id, name, rest, step)]


def plan_rewind(
    log: Sequence[Logged], void: Void, tail_from: int
) -> tuple[int | None, list[Logged]]:
    """Returns the id to rewind from, or None if nothing is voided, and the batches to log again.

    `log` has the run's events from `void.since` on.
    """
    steps_to_void, cut = set(void.steps), void.outside_from
    batches = standing(log, voided_ids(log))
    for event_id in (tail_from, cut or 0):
        batches = iter([part for batch in batches for part in split_at(batch, event_id)])
    first, again = None, []
    for first_id, name, lines, step in batches:
        if step in steps_to_void or (step is None and cut is not None and first_id >= cut):
            first = first_id if first is None else first
        elif first is not None:
            is_behind = step is None and first_id < tail_from
            again.append((first_id, name, lines, BEHIND_CHECKPOINT if is_behind else step))
    return first, again
