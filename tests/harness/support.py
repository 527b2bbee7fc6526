"""Waiting, ports and outside tools."""

import contextlib
import os
import random
import socket
import time

import psutil
import pytest

_reservations = []


def wait_for(condition, timeout=30, what=None, longest_pause=0.05):
    """Returns the condition's first true value."""
    give_up_at, pause = time.monotonic() + timeout, 0.002
    while not (value := condition()):
        if time.monotonic() > give_up_at:
            pytest.fail(f"timed out waiting for {what or condition.__qualname__}")
        time.sleep(pause := min(pause * 1.5, longest_pause))
    return value


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def signal_all(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def free_port():
    """One that no other test takes, even while its server is down: it is not an ephemeral port."""
    while True:
        port = random.SystemRandom().randrange(15_000, 30_000)
        reservation = socket.socket(socket.AF_UNIX)
        try:
            reservation.bind(f"\0supervisord-lite-test-port-{port}")
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            reservation.close()
            continue
        _reservations.append(reservation)
        return port


def need(found, what):
    """Skips the test if an outside tool is missing, unless skips are forbidden, as in CI."""
    if not found:
        (pytest.fail if os.environ.get("NO_SKIPS") else pytest.skip)(f"needs {what}")
    return found
