"""The Redis stack's web side: a job goes on a list, and its stream comes back by XREAD."""

import json
import os

from fastapi import FastAPI, Request
from fastapi.responses import StreamingResponse
from redis.asyncio import Redis

app = FastAPI()
redis = Redis(host="127.0.0.1", port=int(os.environ["REDIS_PORT"]), max_connections=10_000)
CHUNK = (
    b'data: {"id":"chatcmpl-0123456789abcdef0123456789ab","object":"chat.completion.chunk",'
    b'"created":1700000000,"model":"sync","choices":[{"index":0,"delta":{"content":%b},'
    b'"finish_reason":null}]}\n\n'
)


async def entries(key):
    last = b"0"
    while True:
        for _, found in await redis.xread({key: last}, count=1000, block=4000):
            last = found[-1][0]
            yield found
            if found[-1][1][b"event"] == b"done":
                return


async def sse(key):
    async for found in entries(key):
        yield b"".join(
            b"id: %b\nevent: %b\ndata: %b\n\n" % (id, f[b"event"], f[b"data"]) for id, f in found
        )


async def chunks(key):
    async for found in entries(key):
        yield b"".join(CHUNK % f[b"data"] for _, f in found if f[b"event"] == b"token")
    yield b"data: [DONE]\n\n"


async def enqueue(key, request):
    await redis.lpush("jobs", json.dumps({"key": key, **await request.json()}))


@app.post("/sessions/{worker}/{session}")
async def send(worker: str, session: str, request: Request):
    await enqueue(session, request)
    return StreamingResponse(sse(session), media_type="text/event-stream")


@app.get("/sessions/{worker}/{session}/events")
async def events(worker: str, session: str):
    return StreamingResponse(sse(session), media_type="text/event-stream")


@app.post("/v1/chat/completions")
async def complete(request: Request):
    await enqueue(key := os.urandom(8).hex(), request)
    return StreamingResponse(chunks(key), media_type="text/event-stream")
