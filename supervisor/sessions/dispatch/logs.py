"""Gathers what the runs in one process log, and stores it a few times a second and as each ends.

Logs are stored on a best-effort basis. If the store fails they are lost, and no run is held up or
failed.
"""

import asyncio
from collections import defaultdict

from supervisord_lite.runtime import wire

from ...core.clocks import NodeTime
from ...core.run_logs import LogLine, RunLog
from ..commit.queue import CommitQueue
from ..rules.commands import KeepLog
from .claimed_run import ClaimedRun

_GATHER = 0.25  # seconds


class LogRecorder:
    def __init__(self, commits: CommitQueue) -> None:
        self._commits = commits
        self._logs: dict[ClaimedRun, RunLog] = defaultdict(RunLog)
        self._begun: dict[tuple[int, float], bytes] = {}  # incomplete lines, by slot and time
        self._timer: asyncio.TimerHandle | None = None

    def take(self, run: ClaimedRun, piece: wire.LogPiece) -> None:
        text = self._begun.pop((piece.slot, piece.at), b"") + piece.text
        if piece.has_more:
            self._begun[piece.slot, piece.at] = text
            return
        self._logs[run].add(LogLine(NodeTime(piece.at), piece.level, text))
        self._timer = self._timer or asyncio.get_running_loop().call_later(_GATHER, self.flush)

    def flush(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        for run in list(self._logs):
            self.flush_one(run)

    def flush_one(self, run: ClaimedRun) -> None:
        if log := self._logs.pop(run, None):
            self._commits.offer(KeepLog(run.claim.key, run.id, log), lambda _: None)
