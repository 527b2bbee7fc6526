from pydantic_ai import Agent, FunctionToolset, ModelRetry, RunContext, Tool

from supervisord_lite.runtime.agents.pydantic_ai import durable

from . import OPTIONS, PROMPT, TOOLS, Receipt, by_session, deployed, pay


def whoami(run: RunContext[str]) -> str:
    return run.deps


def broken() -> str:
    raise ModelRetry("it broke")


async def clerk(run: RunContext[str]) -> str:
    agent = make("openai-responses:scripted")
    return (await agent.run("Who is in?", deps=run.deps, usage=run.usage)).output


def make(model="openai-chat:scripted", **options):
    tools = [*TOOLS, whoami, broken, Tool(pay, requires_approval=True)]
    return Agent(model, system_prompt=PROMPT, tools=tools, deps_type=str, **options)


support = durable(make(), **OPTIONS)
structured = durable(make(output_type=Receipt))
on_responses = durable(make("openai-responses:scripted"))
team = durable(make(toolsets=[FunctionToolset([clerk])]), **OPTIONS)
trusting = durable(Agent("openai-chat:scripted", system_prompt=PROMPT, tools=[pay]))
all_of_them = by_session(
    support, deploy=deployed(support, trusting), structured=structured, team=team
)
HAND_OFF = [("clerk", {})]
RECEIPT = {"calls": [["final_result", {"cents": 5}]]}
