"""What a `rewind` event voids. Retries and the chat formats both read a run's log by this."""

from collections.abc import Iterable, Sequence

from ..events import REWIND
from ..values import decode_json
from ..wire import Logged


def voided_ids(batches: Iterable[Logged]) -> list[range]:
    """The ids that the rewinds among these batches take back. Each range ends with the rewind."""
    return [
        range(decode_json(line)["from"], event_id + 1)
        for first_id, name, lines in batches
        if name == REWIND
        for event_id, line in enumerate(lines.split(b"\n"), first_id)
    ]


def standing_lines(batch: Logged, voided: Sequence[range]) -> bytes:
    """The start of the batch that is not void. A rewind only ever voids a batch's end."""
    first_id, _, lines = batch
    cuts = [ids.start - first_id for ids in voided if first_id < ids.stop]
    return b"\n".join(lines.split(b"\n")[: max(min(cuts), 0)]) if cuts else lines
