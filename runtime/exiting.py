"""Ends a worker process that can't go on."""

import contextlib
import os
import sys
import traceback
from collections.abc import Iterator
from typing import NoReturn


def exit_at_once(error: BaseException) -> NoReturn:
    """Exits with `os._exit`, since an orderly exit would wait for the handler's threads."""
    status = error.code or 0 if isinstance(error, SystemExit) else None
    try:
        if not isinstance(status, int):
            traceback.print_exception(error)
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status & 255 if isinstance(status, int) else 1)


@contextlib.contextmanager
def or_exit() -> Iterator[None]:
    """Ends the process at once if the block raises."""
    try:
        yield
    except BaseException as error:
        exit_at_once(error)
