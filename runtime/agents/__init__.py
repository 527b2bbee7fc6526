"""Turns an agent into a handler. Each framework has a module here, with one function: `durable`.

Each pass runs the agent from the start of the turn, with the framework's own loop. Each model
request and tool call is a step, so the finished ones return their stored results and the loop
quickly gets back to where it was. turn.py has the code that all frameworks share.
"""

from .running import context, idempotency_key

__all__ = ["context", "idempotency_key"]
