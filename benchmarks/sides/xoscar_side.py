"""An xoscar actor in another process. Prints calls a second: one at a time, then pipelined."""

import asyncio
import sys

import uvloop
import xoscar
from calling import one_at_a_time, pipelined


class Counter(xoscar.Actor):
    n = 0

    def bump(self):
        self.n += 1
        return self.n


async def main(count):
    pool = await xoscar.create_actor_pool("127.0.0.1", n_process=1)
    async with pool:
        [address] = pool.sub_processes

        async def counter():
            return (await xoscar.create_actor(counter_class, address=address)).bump

        print(await one_at_a_time(counter, count // 5), await pipelined(counter, count))


if __name__ == "__main__":
    from xoscar_side import Counter as counter_class  # by a name that the other process can import

    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        runner.run(main(int(sys.argv[1])))
