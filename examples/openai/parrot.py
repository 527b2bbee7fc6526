"""One handler for OpenAI clients and for the Vercel AI SDK. It repeats what it was told."""

import asyncio
import re

from supervisord_lite.runtime import Fail


def text_of(message):
    """OpenAI has `content`, as a string or as parts. The AI SDK has `parts`."""
    parts = message.get("parts") or message.get("content") or []
    if isinstance(parts, str):
        return parts
    return "".join(part["text"] for part in parts if part["type"] == "text")


async def reply(ctx, request):
    if not isinstance(request, dict) or not request.get("messages"):
        raise Fail('send at least one message: {"messages": [{"role": "user", "content": "hi"}]}')
    words = re.findall(r"\s*\S+", f"You said: {text_of(request['messages'][-1])}")
    for word in words[len(ctx.resume()) :]:  # after a crash, it goes on from the same word
        await asyncio.sleep(0.03)
        yield word
