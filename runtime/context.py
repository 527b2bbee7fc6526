"""The `ctx` that a handler is given."""

import os
from typing import Any

from .events import TOKEN
from .journal import Journal


class Context:
    """One attempt at one run. Use it from the handler's own thread or task."""

    __slots__ = ("_journal", "attempt", "result", "run", "session")

    def __init__(self, journal: Journal, session: str, run: str, attempt: int) -> None:
        self._journal = journal
        #: The session's name.
        self.session = session
        #: The run's id, the same in every attempt.
        self.run = run
        #: Counts from 1.
        self.attempt = attempt
        #: The result of an async generator, which can't return one.
        self.result: Any = None

    @property
    def state(self) -> dict[Any, Any]:
        """The session's dict. It commits at each checkpoint and with `done`."""
        return self._journal.state

    @state.setter
    def state(self, value: dict[Any, Any]) -> None:
        self._journal.replace_state(value)

    @property
    def progress(self) -> Any:
        """What the run's last checkpoint recorded, or None before the first."""
        return self._journal.progress

    @property
    def cancelled(self) -> bool:
        """Whether the run has been told to stop. Poll it in long steps that don't yield."""
        return self._journal.cancelled

    def checkpoint(self, progress: Any = True) -> None:
        """Commits the state, pending sends and `progress` together, ahead of any later event."""
        self._journal.checkpoint(progress)

    def resume(self, name: str = TOKEN) -> list[Any]:
        """The data of the `name` events logged since the last checkpoint. Go on after them."""
        return self._journal.resume(name)

    def rewind(self) -> None:
        """Voids the events that earlier attempts logged since the last checkpoint."""
        self._journal.rewind(self.run)

    def send(self, worker: str, session: str, message: Any) -> None:
        """Sends a message to another session, exactly once, with the next commit."""
        self._journal.send(worker, session, message)

    def attach(self, source: str | os.PathLike[str] | bytes, name: str) -> None:
        """Stores a file, or bytes, with the run and logs an `artifact` event."""
        self._journal.attach(source, name)

    def heartbeat(self) -> None:
        """Tells the watchdog that a long silent step is alive."""
        self._journal.heartbeat()
