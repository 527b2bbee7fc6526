from agents import Agent, OpenAIChatCompletionsModel, RunContextWrapper, function_tool
from openai import AsyncOpenAI

from supervisord_lite.runtime.agents.openai_agents import durable

from . import OPTIONS, PROMPT, TOOLS, Receipt, by_session, deployed, pay


def whoami(run: RunContextWrapper[str]) -> str:
    return run.context


def broken() -> str:
    raise ValueError("it broke")


def make(model=None, name="shop", **options):
    tools = [*map(function_tool, [*TOOLS, whoami, broken]), function_tool(pay, needs_approval=True)]
    model = model or OpenAIChatCompletionsModel("scripted", AsyncOpenAI())
    return Agent(name, instructions=PROMPT, model=model, tools=tools, **options)


support = durable(make(), **OPTIONS)
structured = durable(make(output_type=Receipt))
on_responses = durable(make("scripted"))
team = durable(Agent("desk", model="scripted", handoffs=[make()]), **OPTIONS)
trusting = durable(
    Agent("shop", instructions=PROMPT, model=make().model, tools=[function_tool(pay)])
)
all_of_them = by_session(
    support, deploy=deployed(support, trusting), structured=structured, team=team
)
HAND_OFF = [("transfer_to_shop", {})]
RECEIPT = {"text": '{"cents": 5}'}
