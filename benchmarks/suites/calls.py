"""A counter in another process."""

import itertools

import calling
import client
import stage
from figures import Figure, benchmark, medians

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


def one_round():
    with stage.ours(stage.worker("count", "count"), start=False, listen="off") as node:
        ours = client.run(embedded(node.folder / "supervisord-lite.toml"))
    return *ours, *stage.peer_figures("dbos_side.py", "calls", 500)


@benchmark
def counter():
    single, pipelined, dbos = medians(5, one_round)
    yield Figure("counter, one call at a time", "calls/s", single, "DBOS workflow", dbos, 5)
    yield Figure("counter, pipelined", "calls/s", pipelined)
