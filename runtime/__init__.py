"""What handlers import, and what runs inside a worker process."""

from .context import Context
from .signals import Event, Fail

__all__ = ["Context", "Event", "Fail"]
