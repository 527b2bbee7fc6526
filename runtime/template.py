"""A template: a process that imports modules once for one worker, and is then its forkserver.

The template switches to the worker's directory and environment, imports the modules, and answers
with one line of JSON. Unless the answer is `Imported`, it then waits to be killed.
supervisor/workers/templates.py is the other end.
"""

import os
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct, json

from . import forkserver, kernel, loading, run_logs, worker
from .attempt import describe
from .exiting import or_exit
from .fork_hazards import Hazards
from .sources import Stamp, is_application_file, is_installed, stamp_of
from .wire import Setup

_EDITED = (-1, -1)  # a stamp that no file has


class Imported(Struct, tag=True):
    """The template is ready to fork. The fields are for detecting changes to the code on disk."""

    stamps: dict[str, Stamp]
    links: dict[str, str]  # the real path of each entry of the import path

    def is_current(self) -> bool:
        return all(stamp_of(path) == stamp for path, stamp in self.stamps.items()) and all(
            os.path.realpath(link) == target for link, target in self.links.items()
        )


class Unforkable(Struct, tag=True):
    why: str


class ImportFailed(Struct, tag=True):
    summary: str
    traceback: str


type Answer = Imported | Unforkable | ImportFailed


def main(setup: Setup, batches: list[list[str]], tag: int, output: int, requests: int) -> None:
    """Imports the batches of modules in order, and checks after each that it can still fork."""
    with or_exit():
        kernel.set_tag(tag)
        worker.send_output_to(output)
        # Before the imports, since a module may keep a reference to `sys.stderr`.
        run_logs.install(as_json=setup.logs_as_json)
        answer = _import(setup, batches)
        sys.stdout.flush()  # or each fork would write the buffered output again
        sys.stderr.flush()
        with open(requests, "wb", closefd=False) as supervisor:
            supervisor.write(json.encode(answer) + b"\n")
        while not isinstance(answer, Imported):
            signal.pause()
    forkserver.serve(requests)


def _import(setup: Setup, batches: list[list[str]]) -> Answer:
    began, hazards = time.time_ns(), Hazards()
    try:
        links = loading.enter(setup)
        for batch in batches:
            loading.import_modules(batch, setup.directory)
            if hazard := hazards.find():
                packages = dict.fromkeys(name.partition(".")[0] for name in batch)
                culprit = ", ".join(packages if batch[1:] else batch)
                return Unforkable(f"importing {culprit} {hazard}")
    except (Exception, SystemExit) as error:
        return ImportFailed(*describe(error))
    return Imported(dict(_stamps(began)), links)


def _stamps(began: int) -> Iterator[tuple[str, Stamp]]:
    """Yields the stamps of the application's files, and of each site-packages folder.

    Such a folder's stamp changes whenever a package is installed.
    """
    for folder in sys.path:
        if is_installed(f"{folder}/"):
            yield folder, stamp_of(folder)
    for name in list(sys.modules):
        path = loading.namespace_of(name).get("__file__")
        if isinstance(path, str) and is_application_file(path) and (stamp := stamp_of(path)):
            yield path, _EDITED if Path(path).stat().st_ctime_ns > began else stamp
