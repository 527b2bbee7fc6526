"""The routes under /debug, which show an operator the whole node.

All but `actors` and `dead-letters` are made for the dashboard's pages. Those give users' values as
JSON text, because a browser would round a long number, and they cost the same however much is
stored. A session is named in the query, as a browser drops "." and ".." from a path.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable
from typing import Any

from msgspec import json
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from .. import status
from ..core.clocks import rfc3339
from ..core.errors import NotFound
from ..ids import node_time
from ..node import Node
from ..processes.output import Screen, read_end
from .access import SIGNED_IN, Access
from .requests import flag, page_size, parameter, whole_number
from .responses import answer

_COUNTED = 1000  # dead letters and parked runs are counted up to this; pages show "1,000+"
_DEAD_LETTERS_SHOWN = 50
_USUAL_OUTPUT, _MOST_OUTPUT = 2**16, 2**20  # bytes
_USUAL_EVENTS, _MOST_EVENTS = 100, 5000

type _Endpoint = Callable[[Request], Awaitable[Any]]


class DebugRoutes:
    def __init__(self, node: Node, access: Access) -> None:
        self._node = node
        self._access = access

    def routes(self) -> list[Route]:
        table: dict[str, _Endpoint] = {
            "actors": self._actors,
            "dead-letters": self._dead_letters,
            "node": self._describe_node,
            "tree": self._tree,
            "failures": self._failures,
            "services/{name}": self._service,
            "services/{name}/output": self._output,
            "runs/{run}": self._run,
            "session": self._session,
            "session/events": self._events,
        }
        private = [Route(f"/debug/{path}", self._checked(one)) for path, one in table.items()]
        return [Route("/debug/access", self._rights), *private]

    def _checked(self, endpoint: _Endpoint) -> Callable[[Request], Awaitable[Response]]:
        async def checked(request: Request) -> Response:
            self._access.check_all_workers(request, "read")
            return answer(await endpoint(request))

        return checked

    async def _rights(self, request: Request) -> Response:
        """Tells the caller what its token allows. Any valid token may ask."""
        grant = self._access.grant(request)
        rights = {"allow": list(grant.rights), "workers": grant.workers}
        return answer(rights | {"by_cookie": grant is SIGNED_IN})

    async def _actors(self, request: Request) -> Any:
        history = bool(parameter(request, "history", flag))
        return _with_outputs(await status.rows(self._node, history=history), 0)

    async def _dead_letters(self, request: Request) -> Any:
        look = self._node.sessions.dead_letters.of_worker
        return [await look(name, _DEAD_LETTERS_SHOWN) for name in self._node.config.workers]

    async def _describe_node(self, request: Request) -> Any:
        """Describes the node without reading the store.

        So the dashboard can tell whether the node is down, or only its store.
        """
        config = self._node.config
        return {
            "name": config.settings.node,
            "workers": list(config.workers),
            "allow": list(self._access.grant(request).rights),
            "counted_to": _COUNTED,
        }

    async def _tree(self, request: Request) -> Any:
        rows = await status.rows(self._node, history=True, count_to=_COUNTED)
        return _with_outputs(rows, 1)

    async def _failures(self, request: Request) -> Any:
        sessions, limit = self._node.sessions, page_size(request)
        workers = list(self._node.config.workers)
        if worker := request.query_params.get("worker"):
            sessions.check_worker(worker)
            workers = [worker]
        letters = sessions.dead_letters
        failed, before = await letters.failed(workers, request.query_params.get("before"), limit)
        return {
            "counts": [await letters.counts(name, _COUNTED) for name in workers],
            "failed": failed,
            "before": before,
            "refused": await letters.refused(workers, limit),
        }

    async def _service(self, request: Request) -> Any:
        name = request.path_params["name"]
        rows = await status.rows(self._node, name, history=True, count_to=_COUNTED)
        return _with_outputs(rows, math.inf)

    async def _output(self, request: Request) -> Any:
        if (name := request.path_params["name"]) not in self._node.config.services:
            raise NotFound("unknown_name", f"there is no worker or program {name!r}")
        size = min(parameter(request, "bytes", whole_number) or _USUAL_OUTPUT, _MOST_OUTPUT)
        text, is_whole = await asyncio.to_thread(read_end, self._node.folder.log(name), size)
        return {"text": text, "is_whole": is_whole}

    async def _run(self, request: Request) -> Any:
        start = parameter(request, "steps_from", whole_number) or 0
        run = await self._node.sessions.queries.inspect_run(request.path_params["run"], start)
        service = self._node.tree.services.get(run["worker"])
        return _as_text(run, "message", "result") | {
            "steps": [_as_text(step, "result") for step in run["steps"]],
            "exits": service.history.exits_charged_to(run["run"]) if service else [],
            "now": rfc3339(node_time()) if run["last_id"] is None else None,
        }

    async def _session(self, request: Request) -> Any:
        queries, key = self._node.sessions.queries, self._key(request)
        number = parameter(request, "before", whole_number)
        runs, before = await queries.runs_before(key, number, page_size(request))
        view = await queries.describe(key) | {"data": await queries.state(key)}
        return _as_text(view, "data") | {"runs": runs, "before": before}

    async def _events(self, request: Request) -> Any:
        return await self._node.sessions.transcripts.page(
            self._key(request),
            request.query_params.get("run"),
            parameter(request, "from", whole_number),
            parameter(request, "before", whole_number),
            min(parameter(request, "limit", whole_number) or _USUAL_EVENTS, _MOST_EVENTS),
        )

    def _key(self, request: Request) -> str:
        given = request.query_params
        return self._node.sessions.key(given.get("worker", ""), given.get("session", ""))


def _as_text(view: dict[str, Any], *fields: str) -> dict[str, Any]:
    return view | {field: json.encode(view[field]).decode() for field in fields}


def _with_outputs(rows: list[status.Row], most: float) -> list[status.Row]:
    """Keeps the output of only each process's last `most` exits, rendered as on a terminal."""
    for row in rows:
        for age, exit in enumerate(reversed(row.get("exits", []))):
            output = exit.pop("output")
            if age < most:
                exit["output"] = Screen().show(output)
    return rows
