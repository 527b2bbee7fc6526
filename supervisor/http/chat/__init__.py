"""Serves runs in the formats of chat clients: OpenAI's two, and the Vercel AI SDK's.

Each format has a module of routes, and a subclass of `Answer` that translates a run's events (text,
and the parts in `runtime.chat`) into that format.
"""

from starlette.routing import Route

from ..sessions import SessionRoutes
from .ai_sdk import AiSdk
from .completions import Completions
from .gate import Gate
from .openai import Models
from .responses import Responses


def routes(sessions: SessionRoutes) -> list[Route]:
    gate = Gate(sessions)
    formats = Models(gate), Completions(gate), Responses(gate), AiSdk(gate)
    return [route for format in formats for route in format.routes()]
