"""A Pydantic AI agent that reads the files of the current folder, and never outgrows its window.

    pip install '.[pydantic-ai]' 'pydantic-ai-slim[anthropic]'
    ANTHROPIC_API_KEY=... python pydantic_agent.py "What does this project do?"

MODEL (such as openai:gpt-5.5) and WINDOW in the environment change the model and the size of its window.
"""

import os
import sys

from project_files import read_file
from pydantic_ai import Agent, UsageLimits

from better_compact.pydantic_ai import BetterCompactCapability

agent = Agent(
    os.environ.get("MODEL", "anthropic:claude-sonnet-4-5"),
    instructions="Answer from the files of this project.",
    tools=[read_file],
    model_settings={"cache": True},
    capabilities=[BetterCompactCapability(window=int(os.environ.get("WINDOW", 0)) or None)],
)

question = " ".join(sys.argv[1:]) or "What does this project do?"
print(agent.run_sync(question, usage_limits=UsageLimits(request_limit=200)).output)
