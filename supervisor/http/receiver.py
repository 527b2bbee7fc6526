"""What the node's own server can say about a request, beyond what ASGI does.

It spares each request a timer for its body, and a task that listens for a hang-up. The routes must
also work without it, as an application can mount them on a server of its own.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import NamedTuple, TypeGuard

from starlette.types import Message, Receive


class Receiver(NamedTuple):
    """A request's `receive`, if the whole request arrived before the application was called."""

    receive: Receive
    #: Gives a future that is done once the connection is lost.
    loss: Callable[[], asyncio.Future[None]]

    def __call__(self) -> Awaitable[Message]:
        return self.receive()


def has_all_arrived(receive: Receive) -> TypeGuard[Receiver]:
    return type(receive) is Receiver
