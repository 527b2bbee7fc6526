"""HTTP to whichever node answers. It uses http.client, which leaves the most CPU to the nodes."""

import contextlib
import http.client
import json
import socket
import sys
import time
from urllib.parse import urlencode

from harness.node import TOKEN

from .history import Event

PATIENCE = 60  # seconds for which anything is tried


class Surprise(Exception):
    """An answer that no fault explains, or none at all."""


class _Narrow(http.client.HTTPConnection):
    """The kernel buffers some 70 KB on the way to it, where loopback would take megabytes."""

    def connect(self):
        self.sock = socket.socket()
        self.sock.settimeout(self.timeout)
        self.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1400)
        self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        self.sock.connect((self.host, self.port))


class Calls:
    def __init__(self, addresses, random, silence=3, narrow=False, clock=time.monotonic):
        """It gives up once PATIENCE has run out both in real time and by `clock`."""
        self.doubts = 0  # requests so far that may or may not have taken effect
        self._addresses = addresses
        self._random = random
        self._silence = silence
        self._clock = clock
        self._connection = _Narrow if narrow else http.client.HTTPConnection

    def until_done(self, attempt, what):
        """Calls `attempt` again, through faults, until it returns something other than None."""
        began, began_by_the_clock = time.monotonic(), self._clock()
        while min(time.monotonic() - began, self._clock() - began_by_the_clock) < PATIENCE:
            try:
                if (outcome := attempt()) is not None:
                    return outcome
            except (OSError, http.client.HTTPException) as error:
                self.doubts += not isinstance(error, ConnectionRefusedError)
                time.sleep(self._random.uniform(0.02, 0.1))
        raise Surprise(f"{what} got nowhere in {time.monotonic() - began:.0f} s")

    @contextlib.contextmanager
    def request(self, method, path, message=None, headers=None, **params):
        """Sends one to /sessions/PATH, and gives its connection."""
        address = self._random.choice(self._addresses)
        query = urlencode({name: value for name, value in params.items() if value is not None})
        headers = {"Authorization": f"Bearer {TOKEN}", **(headers or {})}
        with contextlib.closing(self._connection(address, timeout=self._silence)) as link:
            body = message and json.dumps(message).encode()
            link.request(method, f"/sessions/{path}?{query}", body, headers)
            yield link

    @contextlib.contextmanager
    def open(self, method, path, expected, message=None, headers=None, **params):
        """The response to one request."""
        with (
            self.request(method, path, message, headers, **params) as link,
            link.getresponse() as response,
        ):
            if response.status == 503:
                raise http.client.HTTPException("unavailable")
            if response.status not in expected:
                answer = f"{response.status} {response.read()}"
                raise Surprise(f"{method} {path} {params} {headers}: {answer}")
            yield response

    def json(self, method, path, expected=(200,), *args, **params):
        """The status and the body."""

        def attempt():
            with self.open(method, path, expected, *args, **params) as response:
                return response.status, json.load(response)

        return self.until_done(attempt, f"{method} {path}")


def event(number, name, data):
    """All copies of one padding share their memory."""
    if isinstance(data, list):
        data = [sys.intern(item) if isinstance(item, str) else item for item in data]
    return Event(number, name, data)


def events_of(response):
    """Drops an event that was cut short, as the SSE standard says."""
    fields = {}
    for line in response:
        if line != b"\n":
            name, _, value = line.decode().partition(": ")
            fields[name] = value.removesuffix("\n")
        elif "data" in fields:
            yield event(int(fields["id"]), fields["event"], json.loads(fields["data"]))
            fields = {}
