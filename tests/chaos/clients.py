"""Clients that send, stream, hang up, come back and cancel, and write down what they see."""

import contextlib
import itertools
import threading
import time
from random import Random

from .calls import PATIENCE, Calls, Surprise, events_of
from .history import MAILBOX, Reading, Send
from .inside.actors import LARGE_STEPS, STEP, padding
from .plans import WORKERS
from .rules import TERMINAL

_SESSIONS = 3  # of each worker at a time, so that clients share them
_GENERATION = 300  # messages after which the clients move on to new sessions
_KINDS = {
    "count": 10,
    "replay": 15,
    "resume": 25,
    "rewind": 15,
    "pages": 15,
    "checkpoints": 15,
    "refuse": 2,
    "raise": 1,
    "exit": 2,
}
_OVERTAKEN = 300  # later messages after which a request that still waits is being starved
_HANG_UP = 0.1  # the chance, after each event
_WIDE = 300_000  # bytes; more than a narrow connection and the server's buffer take
_LARGE = 2_200_000  # bytes; it gets a commit of its own
_LARGE_ONES = [
    {"kind": "resume", "steps": 6, "large_event": _LARGE},
    {"kind": "replay", "steps": 4, "padding": padding(_LARGE)},
    {"kind": "pages", "steps": 2, "large_state": _LARGE},
]
_LARGE_EVERY = 50  # messages, after one of each at the start


@contextlib.contextmanager
def traffic(addresses, history, seed, crowd, *, large):
    """On the way out, each client finishes what it has begun."""
    enough = threading.Event()
    spaced = [extra for one in _LARGE_ONES for extra in [{}] * (_LARGE_EVERY - 1) + [one]]
    extras = (
        itertools.chain(_LARGE_ONES, itertools.cycle(spaced)) if large else itertools.repeat({})
    )
    clients = [
        sort(f"{seed}.{number}", addresses, history, enough, extras)
        for number, sort in enumerate(crowd)
    ]
    for client in clients:
        client.start()
    try:
        yield
    finally:
        enough.set()
    for client in clients:
        client.join()


class Client(threading.Thread):
    def __init__(self, name, addresses, history, enough, extras):
        super().__init__(name=name, daemon=True)
        self._random = Random(name)
        self._addresses = addresses
        self._calls = self._connect(addresses)
        self._history = history
        self._enough = enough
        self._extras = extras  # what to add to each message; the clients share it
        self._serials = itertools.count()
        self._cursors = {}  # the next id, in each session that it has followed
        self._calm_since = time.monotonic()

    def run(self):
        habits = self._habits()
        while not self._enough.wait(self._random.uniform(0, 0.02)):
            try:
                self._pick(habits)(self._session(self._random.choice(WORKERS)))
            except Exception as error:
                known = isinstance(error, Surprise)
                self._history.surprises.append(str(error) if known else f"a client: {error!r}")

    def _connect(self, addresses, **options):
        return Calls(addresses, self._random, clock=self._clock, **options)

    def _clock(self):
        """Counts the messages that are sent while faults come, and the seconds after that.

        A fault strikes nearly every attempt, so on a slow machine a fair queue can take minutes.
        """
        if not self._enough.is_set():
            self._calm_since = time.monotonic()
        calm = time.monotonic() - self._calm_since
        return len(self._history.sends) * PATIENCE / _OVERTAKEN + calm

    def _habits(self):
        return {self._stream: 10, self._ask: 3, self._tell: 2, self._follow: 3}

    def _stream(self, session):
        """Sends and reads in one request. It comes back by repeating that, or by the run's id."""
        send, reading = self._compose(session), Reading(session, run="")
        cancel_at = self._random.randrange(50)  # mostly never
        doubts = self._calls.doubts

        def attempt():
            headers = {"Accept": "text/event-stream", **resuming(reading)}
            if reading.run and self._chance(0.7):
                request = self._calls.open(
                    "GET", f"{session}/events", (200, 204), None, headers, run=reading.run
                )
            else:
                expected = (200, 204) if reading.run else (200, 429)
                request = self._calls.open(*_post(send, expected, headers), **_times(send))
            with request as response:
                if response.status == 429:
                    send.refused = self._calls.doubts == doubts
                    return False
                if run := response.getheader("X-Run-Id"):
                    reading.run = _acknowledge(send, run)
                for event in self._some_events(response, reading):
                    if len(reading.events) == cancel_at and event.name not in TERMINAL:
                        self._cancel(session, reading.run)
            return has_ended(reading, response) or None

        self._history.readings.append(reading)
        self._calls.until_done(attempt, f"the stream of {send}")

    def _ask(self, session):
        send = self._compose(session)
        status, body = self._submit(send, (200, 409, 422, 429, 500), wait=1, block="1s")
        if status == 200:
            send.result = body["result"]
        elif status != 429:
            if body["error"]["reason"] in ("internal", "idempotency_conflict"):
                raise Surprise(f"{send}: {status} {body}")
            send.acknowledged = time.monotonic()

    def _tell(self, session):
        """Sends a few without waiting, and now and then more than the mailbox holds."""
        for _ in range(MAILBOX + 3 if self._chance(0.1) else 2):
            status, body = self._submit(self._compose(session, kind="count", steps=0), (202, 429))
        if status == 202 and self._chance(0.3):
            self._cancel(session, body["run"])
        for name in session, self._session("tally"):
            status, body = self._calls.json("GET", name, (200, 404))
            if status == 200:
                self._history.depths.append((name, body["mailbox_len"]))

    def _follow(self, session):
        """Reads a session on from where this client left it, for a few connections."""
        reading = Reading(session, start=self._cursors.get(session, 0))
        self._history.readings.append(reading)

        def attempt():
            expected = (200, 204) if reading.start or reading.events else (200, 204, 404)
            headers, path = resuming(reading), f"{session}/events"
            with self._calls.open("GET", path, expected, None, headers) as response:
                for _ in self._some_events(response, reading):
                    pass
            return response.status != 200 or self._chance(0.3) or None

        self._calls.until_done(attempt, f"following {session}")
        self._cursors[session] = reading.start + len(reading.events)

    def _some_events(self, response, reading):
        for event in events_of(response) if response.status == 200 else ():
            reading.events.append(event)
            yield event
            if self._chance(_HANG_UP):
                return

    def _submit(self, send, expected, **params):
        doubts = self._calls.doubts
        status, body = self._calls.json(*_post(send, expected), **_times(send), **params)
        send.refused = status == 429 and self._calls.doubts == doubts
        if "run" in body:
            _acknowledge(send, body["run"])
        return status, body

    def _cancel(self, session, run):
        self._history.cancels_asked.add(run)
        if self._calls.json("POST", f"{session}/cancel", run=run)[1]["cancelled"]:
            self._history.cancels_acknowledged.add(run)
        return run in self._history.cancels_acknowledged

    def _compose(self, session, **fields):
        kind = self._pick(_KINDS)
        steps = {"count": 0, "exit": 1, "raise": 1}.get(kind, self._random.randint(2, 12))
        message = {"tag": f"{self.name}.{next(self._serials)}", "kind": kind, "steps": steps}
        message |= fields or next(self._extras)
        if self._chance(0.2):
            message["forward"] = self._session("tally")
            if self._chance(0.2):
                message["burst"] = 2 * MAILBOX  # so that deliveries have to wait for room
        if self._chance(0.05):
            message["timeout"] = f"{self._random.randint(10, 400)}ms"
        self._history.sends.append(send := Send(session, message, time.monotonic()))
        return send

    def _session(self, worker):
        generation = len(self._history.sends) // _GENERATION
        return f"{worker}/{generation}-{self._random.randrange(_SESSIONS)}"

    def _pick(self, weights):
        return self._random.choices(list(weights), list(weights.values()))[0]

    def _chance(self, probability):
        return self._random.random() < probability


class Laggard(Client):
    """A reader that leaves the server's write blocked while the run goes on."""

    def _habits(self):
        return {self._lag: 1}

    def _lag(self, session):
        """It stalls, hangs up and comes back to the same node, where a caller waits for the run."""
        session += "-quiet" * self._chance(0.5)  # so that at times it is the only reader
        kind = self._random.choice(("replay", "resume", "pages", "checkpoints"))
        send = self._compose(session, kind=kind, steps=14, large_event=_WIDE)
        status, body = self._submit(send, (202, 429))
        if status == 429:
            return
        self._history.readings.append(reading := Reading(session, body["run"]))
        calls = self._connect([self._random.choice(self._addresses)], narrow=True)
        hang_ups = self._random.choice((1, 2, 2, 2))

        def attempt():
            nonlocal hang_ups
            path, headers = f"{session}/events", resuming(reading)
            with calls.open("GET", path, (200, 204), None, headers, run=reading.run) as response:
                events = events_of(response) if response.status == 200 else iter(())
                small_ones = max(LARGE_STEPS[0] - len(reading.events), 0)
                reading.events += itertools.islice(events, small_ones)
                self._fall_behind(session)  # with a large event on its way
                if (hang_ups := hang_ups - 1) < 0:
                    reading.events.extend(events)
            if has_ended(reading, response):
                return True
            return self._fall_behind(session)

        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                method, path, _, *rest = _post(send, None)
                stack.enter_context(calls.request(method, path, *rest, wait=1))
            calls.until_done(attempt, f"lagging behind {send}")

    def _fall_behind(self, session):
        """By two events, unless they are long in coming."""
        first = None
        for _ in range(8):
            summary = self._calls.json("GET", session)[1]
            first = summary["next_id"] if first is None else first
            if summary["state"] == "idle" or summary["next_id"] >= first + 2:
                break
            time.sleep(STEP)


def has_ended(reading, response):
    ended = reading.events and reading.events[-1].name in TERMINAL
    reading.finished = bool(ended) or response.status == 204
    return reading.finished


def _post(send, expected, headers=None):
    headers = {"Idempotency-Key": send.message["tag"], **(headers or {})}
    return "POST", send.session, expected, send.message, headers


def _times(send):
    return {name: send.message.get(name) for name in ("timeout", "delay")}


def resuming(reading):
    last = reading.events[-1].id if reading.events else reading.start - 1
    return {"Last-Event-ID": str(last)} if last >= 0 else {}


def _acknowledge(send, run):
    send.acknowledged = send.acknowledged or time.monotonic()
    send.runs.add(run)
    return run
