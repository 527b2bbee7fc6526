"""Handlers that build a LangGraph graph as they load, and then wait to be killed."""

import agent_work
from langgraph.graph import START, MessagesState, StateGraph
from work import Victim

graph = StateGraph(MessagesState).add_node("echo", lambda state: state)
graph = graph.add_edge(START, "echo").compile()
victim = Victim()


class DurableVictim(Victim):
    """It loads a whole agent: LangChain's, with a tool and a client for OpenAI."""

    def __init__(self):
        self.agent = agent_work.Durable("langgraph")
