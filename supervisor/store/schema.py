"""The tables, with their columns and types. A test checks that the migrations match."""

from importlib.resources import files

from ..core.errors import StartError
from ..core.records import (
    Ask,
    Batch,
    Checkpoint,
    Delivery,
    Node,
    Notice,
    Part,
    Refusal,
    Run,
    Session,
    Signal,
    Step,
    Tick,
    Timer,
    Tombstone,
)
from .sql import Dialect, Table

FORMAT = 2

# On PostgreSQL the name `sessions` belongs to a view that raises an error for nodes of format 1.
SESSIONS = Table("sessions_v2", Session)
STATES = Table("states", key=str, data=bytes)
TOMBSTONES = Table("tombstones", Tombstone)
RUNS = Table("runs", Run, parked=bool, message=bytes)
CHECKPOINTS = Table("checkpoints", Checkpoint)
CRASHES = Table("crashes", run=str, record=bytes)
RUN_LOGS = Table("run_logs", run=str, record=bytes)
STEPS = Table("steps", Step)
SIGNALS = Table("signals", Signal)
ASKS = Table("asks", Ask)
NOTICES = Table("notices", Notice)
TIMERS = Table("timers", Timer, message=bytes)
TICKS = Table("ticks", Tick)
BATCHES = Table("batches", Batch, pieces=bytes)
PARTS = Table("parts", Part)
DELIVERIES = Table("deliveries", Delivery, message=bytes)
REFUSALS = Table("refusals", Refusal, number=int)
TALLIES = Table("tallies", worker=str, refused=int)  # counts refusals, including dropped ones
NODES = Table("nodes", Node, format=int)
SECRET = Table("secret", value=bytes)

# SQLite only.
JOURNAL = Table("journal", number=int, record=bytes)
PROBES = Table("probes", count=int)
CLOCK = Table("clock", boot=str, epoch=float)

# PostgreSQL only.
COMMITS = Table("commits", writer=str, number=int, given_up=int)
VERSIONS = Table("versions", version=int)


def check_format(found: int, where: str) -> None:
    if found > FORMAT:
        raise StartError(
            f"{where} has format {found}, and this supervisord-lite knows up to {FORMAT}. "
            "It was left untouched; upgrade supervisord-lite."
        )


def migrations_after(dialect: Dialect, found: int, where: str) -> list[tuple[int, str]]:
    """Returns the scripts that upgrade a store of format `found`, each with its format's number."""
    check_format(found, where)
    folder = files(__package__) / "migrations" / dialect
    return [(n, (folder / f"{n:03}.sql").read_text()) for n in range(found + 1, FORMAT + 1)]
