"""Messages on their way to a mailbox, as commands carry them: a caller's, and a handler's."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from msgspec import Struct

from supervisord_lite.runtime import wire

from ...core.clocks import NodeTime
from ...core.records import Backlog, key_of, worker_of
from ...core.sending import IfBusy
from ...ids import new_id

_SEND_OVERHEAD = 200  # bytes that take as long to commit as one more send
MOST_LOCKED = 100  # sessions that one command may lock besides its own


class Message(Struct, gc=False):
    """A message on its way into a mailbox, with the id of the run that it will become."""

    key: str
    run: str
    body: bytes
    accepted: NodeTime | None
    idempotency: str | None = None
    timeout: float | None = None
    deadline: float | None = None  # the caller's own absolute time
    retry_of: str | None = None  # the dead letter whose checkpoint it starts from
    job: bool = False  # its session is a fresh one, for it alone
    fresh: bool = False  # it takes neither the checkpoint nor the steps of `retry_of`
    delay: float | None = None
    at: float | None = None  # the caller's own absolute time, before which it is not to run
    if_busy: IfBusy = "wait"
    caller: str | None = None  # the node with which its run is to be given up
    priority: int = 0
    traceparent: str | None = None

    @property
    def has_new_session(self) -> bool:
        """True of a job that is named after its run, since no one has been told that id yet."""
        return self.job and self.key.endswith(self.run)


class Letter(NamedTuple):
    """One message from a handler."""

    key: str
    body: bytes
    run: str | None = None  # if its sender waits for the result
    job: bool = False
    traceparent: str | None = None


class Sends:
    """The messages of a handler that are to commit together."""

    def __init__(
        self,
        sends: Iterable[wire.Send] = (),
        asks: Iterable[wire.Ask] = (),
        traceparent: str | None = None,
    ) -> None:
        """`traceparent` is for the asks. Each send has its own."""
        self.letters = [_asking(*ask, traceparent) for ask in asks]  # in the order sent
        self.later: list[wire.Send] = []  # those with a delay, and those that take one back
        for send in sends:
            worker, session, body, delay, key, trace = send
            if delay is None and key is None:
                self.letters.append(Letter(key_of(worker, session), body, traceparent=trace))
            else:
                self.later.append(send)
        self.totals: dict[str, Backlog] = defaultdict(Backlog)  # of the letters, by worker
        for letter in self.letters:
            self.totals[worker_of(letter.key)].add(1, len(letter.body))
        self.size = sum(one.size + one.count * _SEND_OVERHEAD for one in self.totals.values())
        self.size += sum(len(send[2]) + _SEND_OVERHEAD for send in self.later)
        # Locking a wide fan-out's sessions would hold every other commit up. They are filled later.
        keys = {letter.key for letter in self.letters}
        self.keys = tuple(keys) if len(keys) <= MOST_LOCKED else ()


def _asking(worker: str, session: str | None, body: bytes, traceparent: str | None) -> Letter:
    run = new_id()
    return Letter(key_of(worker, session or job_name(run)), body, run, session is None, traceparent)


def job_name(run: str) -> str:
    """For the session of that run alone."""
    return f"job-{run}"
