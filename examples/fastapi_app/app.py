"""A FastAPI application with a supervisor inside it.

It needs `pip install fastapi`. In this folder, run `uvicorn app:app`.
"""

import asyncio
import json
import re
from contextlib import aclosing, asynccontextmanager
from pathlib import Path
from typing import Annotated

from fastapi import FastAPI, Header, Query
from fastapi.responses import JSONResponse, Response, StreamingResponse

from supervisord_lite.supervisor import (
    BadRequest,
    Error,
    Expired,
    MailboxFull,
    NotFound,
    Supervisor,
    Unavailable,
)

STATUS = {BadRequest: 400, NotFound: 404, Expired: 410, MailboxFull: 429, Unavailable: 503}

node = Supervisor.from_file(Path(__file__).with_name("supervisord-lite.toml"))


@asynccontextmanager
async def lifespan(app):
    async with node:
        yield


app = FastAPI(lifespan=lifespan)


@app.exception_handler(Error)
async def refuse(request, error):
    body = {"error": {"reason": error.reason, "message": error.message}}
    return JSONResponse(body, STATUS.get(type(error), 500))


@app.post("/bump")
async def bump(session: str, n: int = 1):
    return {"session": session, "count": await node.session("counter", session).ask(n)}


@app.get("/count")
async def count(session: str):
    try:
        state = await node.session("counter", session).state()
    except NotFound:
        state = {}
    return {"session": session, "count": state.get("count", 0)}


@app.post("/chat")
async def chat(session: str, crash_at: int | None = None):
    run = await node.session("chat", session).send({"crash_at": crash_at})
    return {"session": session, "run": run}


@app.get("/stream")
async def stream(
    session: str,
    slow: Annotated[int, Query(ge=0, description="milliseconds to wait after each event")] = 0,
    last_event_id: Annotated[int | None, Header(ge=0)] = None,
):
    address = node.session("chat", session)
    events = address.events(after=last_event_id)
    try:
        first = await anext(events)  # while a refusal can still have a status of its own
    except StopAsyncIteration:
        return Response(status_code=204)  # which stops an EventSource
    except NotFound:
        first, events = None, first_answer(address)

    async def body():
        async with aclosing(events):
            event = first or await anext(events)
            while event:
                data = event.data if isinstance(event.data, str) else json.dumps(event.data)
                data = re.sub(r"\r\n?|\n", "\ndata: ", data)  # a line break ends an SSE field
                yield f"id: {event.id}\nevent: {event.name}\ndata: {data}\n\n"
                await asyncio.sleep(slow / 1000)  # the handler is held back too
                event = await anext(events, None)

    headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
    return StreamingResponse(body(), headers=headers, media_type="text/event-stream")


async def first_answer(address):
    """For a reader that came before the session's first message."""
    async with aclosing(address.events(follow=True)) as events:
        async for event in events:
            yield event
            if event.terminal:
                return


@app.get("/debug/actors")
async def actors():
    return await node.status()
