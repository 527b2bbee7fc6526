"""What handlers import, and what runs inside a worker process."""

from .context import Context
from .errors import Fail
from .events import Event

__all__ = ["Context", "Event", "Fail"]
