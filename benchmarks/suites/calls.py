"""A counter in another process."""

import itertools
import statistics

import calling
import client
import stage
from figures import Figure, benchmark

from supervisord_lite.supervisor import Supervisor

COUNT = 10_000


async def embedded(config):
    names = map(str, itertools.count())
    async with Supervisor.from_file(config) as node:

        async def counter():
            return node.session("count", next(names)).ask

        await node.session("count", "warm").ask()
        return await calling.one_at_a_time(counter, COUNT // 5), await calling.pipelined(
            counter, COUNT
        )


@benchmark
def counter():
    with stage.ours(stage.worker("count", "count"), start=False, listen="off") as node:
        single, pipelined = client.run(embedded(node.folder / "supervisord-lite.toml"))
    their_single, their_pipelined = stage.peer_figures("xoscar_side.py", COUNT)
    dbos = statistics.median(stage.peer_figures("dbos_side.py", "calls", 500)[0] for _ in range(3))
    yield Figure("counter, pipelined", "calls/s", pipelined, "xoscar", their_pipelined, 2)
    yield Figure("counter, one call at a time", "calls/s", single, "DBOS workflow", dbos, 5)
    yield Figure("counter, one call at a time", "calls/s", single, "xoscar", their_single)
