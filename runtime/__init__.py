"""What handlers import, and what runs inside a worker process."""

from .errors import Fail, Retry, RunCancelled, RunFailed
from .events import Event
lazy from .context import AsyncContext, Context  # so the command line need not import asyncio

__all__ = ["AsyncContext", "Context", "Event", "Fail", "Retry", "RunCancelled", "RunFailed"]
