"""The port's repositories, in the SQL that SQLite and PostgreSQL have in common."""

from ..database import Database
from .artifacts import Artifacts
from .dead_letters import DeadLetters
from .deliveries import Deliveries
from .log import Log
from .runs import Runs
from .sessions import Sessions


class Repositories:
    def __init__(self, database: Database) -> None:
        self.sessions = Sessions(database)
        self.runs = Runs(database)
        self.log = Log(database)
        self.artifacts = Artifacts(database)
        self.deliveries = Deliveries(database)
        self.dead_letters = DeadLetters(database)
