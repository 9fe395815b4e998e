"""A LangChain agent that reads the files of the current folder, and never outgrows its window.

    pip install '.[langchain]' langchain-anthropic
    ANTHROPIC_API_KEY=... python langchain_agent.py "What does this project do?"

MODEL (such as openai:gpt-5.5) and WINDOW in the environment change the model and the size of its window.
"""

import os
import sys

from langchain.agents import create_agent
from langchain_anthropic.middleware import AnthropicPromptCachingMiddleware
from project_files import read_file

from better_compact.langchain import BetterCompactMiddleware

agent = create_agent(
    os.environ.get("MODEL", "anthropic:claude-sonnet-4-5"),
    tools=[read_file],
    system_prompt="Answer from the files of this project.",
    middleware=[
        BetterCompactMiddleware(window=int(os.environ.get("WINDOW", 0)) or None),
        AnthropicPromptCachingMiddleware(unsupported_model_behavior="ignore"),
    ],
)

question = " ".join(sys.argv[1:]) or "What does this project do?"
state = agent.invoke({"messages": [{"role": "user", "content": question}]})
print(state["messages"][-1].text)
