"""The client whose messages are plans of steps and waits. It also signals, delays and cancels."""

import time

from .calls import Surprise
from .clients import Client, has_ended, resuming
from .history import Reading, Signal
from .plans import SORTS, Plans, calls_in

_SILENCE = 0.5  # seconds after which it hangs up on a stream, to see whether the traffic has ended
_LOOK_AGAIN = 0.05  # seconds


class Planner(Client):
    def __init__(self, *args, sorts=SORTS):
        super().__init__(*args)
        self._plans = Plans(self.name, self._random, sorts, lambda: self._session("tally"))
        self._streams = self._connect(self._addresses, silence=_SILENCE)

    def _habits(self):
        return {self._plan: 1}

    def _plan(self, session):
        session += "-plans" * self._chance(0.8)  # a run that waits holds the others up
        fields = self._plans.message()
        if self._chance(0.25):
            fields["delay"] = self._random.randint(1, 500) / 1000
        send = self._compose(session, **fields)
        status, body = self._submit(send, (202, 429))
        if status == 429:
            return
        run = body["run"]
        if "delay" in fields and self._chance(0.3) and self._cancel(session, run):
            send.cancelled = time.monotonic()
        waits = [call for call in calls_in(fields["plan"]) if call.get("signal")]
        for call in sorted(waits, key=lambda call: call["signal"] == "late"):
            if call["signal"] == "late":
                self._let_it_wait(session, run, call["name"])
            self._signal(session, run, call["name"])
        if self._chance(0.1):
            self._enough.wait(self._random.uniform(0, 0.4))
            self._cancel(session, run)
        self._read(session, run)

    def _let_it_wait(self, session, run, name):
        """Until the run is in that wait, and then either a moment more or until it has parked."""
        patience = self._random.choice((0.03, 0.9))
        while not self._enough.wait(_LOOK_AGAIN):
            view = self._calls.json("GET", f"{session}/runs/{run}")[1]
            if view["last_id"] is not None:
                return
            if any(step["name"] == name for step in view["steps"]):
                self._enough.wait(self._random.uniform(0, patience))
                return

    def _signal(self, session, run, name):
        """At times it sends the same again, and then another value, which must be refused."""
        path, value = f"{session}/signals/{name}", self._random.randrange(1, 10**9)
        signal = self._history.signals[name] = Signal(value)
        for _ in range(self._random.choice((1, 1, 2))):
            status, body = self._calls.json("POST", path, (202, 409), value, run=run)
            if status == 202:
                signal.acknowledged = signal.acknowledged or time.monotonic()
            elif body["error"]["reason"] != "no_open_run":
                raise Surprise(f"{path}: {status} {body}")
        if self._chance(0.2):
            self._calls.json("POST", path, (409,), -value, run=run)

    def _read(self, session, run):
        """It does not outstay the traffic, as a run that has lost its wake-up would never end."""
        self._history.readings.append(reading := Reading(session, run))

        def attempt():
            if self._enough.is_set():
                return False
            request = "GET", f"{session}/events", (200, 204), None, resuming(reading)
            with self._streams.open(*request, run=run) as response:
                for _ in self._some_events(response, reading):
                    pass
            return has_ended(reading, response) or None

        self._streams.until_done(attempt, f"the stream of run {run} in {session}")
