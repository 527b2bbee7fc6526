"""Which checkpoints commit at once while an exception is being handled, and which wait."""

import asyncio
import contextlib

import pytest

from supervisord_lite.runtime.recovery.unwinding import fate_of_current_exception


def fail():
    raise ValueError


def in_except(look):
    try:
        fail()
    except ValueError as error:
        for _ in range(1):
            with contextlib.nullcontext():
                look()
        return error


def in_except_that_may_raise(look):
    try:
        fail()
    except ValueError:
        if look():
            raise


def in_except_star(look):
    try:
        fail()
    except* ValueError:
        look()


def in_finally_inside_except(look):
    try:
        fail()
    except ValueError:
        try:
            pass
        finally:
            look()


def in_except_that_raises(look):
    try:
        fail()
    except ValueError:
        look()
        raise


def in_finally(look):
    try:
        fail()
    finally:
        for _ in range(1):
            look()


def in_a_context_manager(look):
    @contextlib.contextmanager
    def saving():
        try:
            yield
        finally:
            look()

    with saving():
        fail()


def in_an_exit(look):
    with contextlib.ExitStack() as stack:
        stack.callback(look)
        fail()


def in_an_async_exit(look):
    async def main():
        async with contextlib.AsyncExitStack() as stack:
            stack.callback(look)
            stack.push_async_callback(asyncio.sleep, 0)
            fail()

    asyncio.run(main())


@pytest.mark.parametrize(
    ("place", "fate"),
    [
        (lambda look: look(), "handled"),
        (in_except, "handled"),
        (in_except_that_may_raise, "handled"),
        (in_except_star, "handled"),
        (in_finally_inside_except, "handled"),
        (in_except_that_raises, "raised again"),
        (in_finally, "passing through"),
        (in_a_context_manager, "passing through"),
        (in_an_exit, "passing through"),
        (in_an_async_exit, "passing through"),
    ],
)
def test_the_fate_of_an_exception_is_known_before_its_block_ends(place, fate):
    seen = []
    for _ in range(100):  # the interpreter rewrites the bytecode of a function that is used often
        with contextlib.suppress(ValueError):
            place(lambda: seen.append(fate_of_current_exception()))
    assert seen == [fate] * 100
