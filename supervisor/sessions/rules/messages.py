"""The messages that commands carry to mailboxes, from callers and from handlers."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from msgspec import Struct

from supervisord_lite.runtime import wire

from ...core.clocks import NodeTime
from ...core.keys import key_of, name_of, worker_of
from ...core.records import Backlog
from ...core.sending import IfBusy
from ...ids import new_id

_SEND_OVERHEAD = 200  # the cost of committing one more send, as a number of bytes
MOST_LOCKED = 100  # sessions that one command may lock besides its own


class Message(Struct, gc=False):
    """A message on its way into a mailbox, with the id of the run that it will become."""

    key: str
    run: str
    body: bytes
    accepted: NodeTime | None
    idempotency: str | None = None
    timeout: float | None = None
    deadline: float | None = None  # an absolute time, by the caller's clock
    retry_of: str | None = None  # the dead letter whose checkpoint it starts from
    job: bool = False  # whether the message has a new session to itself
    fresh: bool = False  # start afresh, without the checkpoint and steps of `retry_of`
    delay: float | None = None
    at: float | None = None  # the earliest time to run, by the caller's clock
    if_busy: IfBusy = "wait"
    caller: str | None = None  # the run is cancelled if this node dies
    priority: int = 0
    traceparent: str | None = None

    @property
    def has_new_session(self) -> bool:
        """Whether the message's session is certain not to exist yet.

        That holds for a job named after its run, since no one has been told the run's id.
        """
        return self.job and name_of(self.key) == job_name(self.run)


class Outgoing(NamedTuple):
    """One message from a handler."""

    key: str
    body: bytes
    run: str | None = None  # the id of the run to create, if the sender needs to know it
    job: bool = False
    traceparent: str | None = None


class Sends:
    """A handler's sends and asks that must commit together."""

    def __init__(
        self,
        sends: Iterable[wire.Send] = (),
        asks: Iterable[wire.Ask] = (),
        traceparent: str | None = None,
    ) -> None:
        """`traceparent` applies to the asks. Each send carries its own."""
        self.immediate = [_asking(*ask, traceparent) for ask in asks]  # in the order sent
        self.later: list[wire.Send] = []  # delayed sends, and unsends that cancel them
        for send in sends:
            worker, session, body, delay, key, trace = send
            if delay is None and key is None:
                self.immediate.append(Outgoing(key_of(worker, session), body, traceparent=trace))
            else:
                self.later.append(send)
        self.totals: dict[str, Backlog] = defaultdict(Backlog)  # of `immediate`, by worker
        for message in self.immediate:
            self.totals[worker_of(message.key)].add(1, len(message.body))
        self.size = sum(one.size + one.count * _SEND_OVERHEAD for one in self.totals.values())
        self.size += sum(len(send[2]) + _SEND_OVERHEAD for send in self.later)
        # Locking all the sessions of a wide fan-out would hold up other commits. In that case none
        # is locked, and maintenance moves the deliveries later.
        keys = {message.key for message in self.immediate}
        self.keys = tuple(keys) if len(keys) <= MOST_LOCKED else ()


def _asking(worker: str, session: str | None, body: bytes, traceparent: str | None) -> Outgoing:
    run = new_id()
    return Outgoing(
        key_of(worker, session or job_name(run)), body, run, session is None, traceparent
    )


def job_name(run: str) -> str:
    """Returns the name of the session that is made for this one run."""
    return f"job-{run}"
