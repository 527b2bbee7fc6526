from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain.agents.structured_output import ToolStrategy
from langchain.tools import ToolException, ToolRuntime, tool
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph

from supervisord_lite.runtime.agents.langgraph import durable

from . import OPTIONS, PROMPT, TOOLS, Receipt, by_session, deployed, pay


def whoami(runtime: ToolRuntime[str]) -> str:
    """Names the user."""
    return runtime.context


@tool
def broken() -> str:
    """Breaks."""
    raise ToolException("it broke")


broken.handle_tool_error = True


def chat_model(**options):
    return ChatOpenAI(model="scripted", max_retries=0, stream_usage=True, **options)


def make(model=None, mode="batched", middleware=(), **options):
    approvals = HumanInTheLoopMiddleware({"pay": True}, interrupt_mode=mode)
    return create_agent(
        model or chat_model(),
        [*TOOLS, whoami, broken, pay],
        system_prompt=PROMPT,
        middleware=[approvals, *middleware],
        **options,
    )


support = durable(make(), **OPTIONS)
structured = durable(make(response_format=ToolStrategy(Receipt)))
on_responses = durable(make(chat_model(use_responses_api=True)))
_team = StateGraph(MessagesState).add_node("shop", make()).add_edge(START, "shop")
team = durable(_team.compile(), **OPTIONS)
trusting = durable(create_agent(chat_model(), [pay], system_prompt=PROMPT))
all_of_them = by_session(
    support, deploy=deployed(support, trusting), structured=structured, team=team
)
HAND_OFF = []
RECEIPT = {"calls": [["Receipt", {"cents": 5}]]}
