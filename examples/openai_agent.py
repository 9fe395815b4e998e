"""An agent on the OpenAI Agents SDK that reads the files of the current folder, and never outgrows its window.

    pip install '.[openai-agents]'
    OPENAI_API_KEY=... python openai_agent.py "What does this project do?"

MODEL and WINDOW in the environment change the model and the size of its window.
"""

import os
import sys

from agents import Agent, function_tool
from project_files import read_file

from better_compact.openai_agents import BetterCompactRunner

agent = Agent(
    "reader",
    model=os.environ.get("MODEL", "gpt-5.5"),
    instructions="Answer from the files of this project.",
    tools=[function_tool(read_file)],
)
runner = BetterCompactRunner(window=int(os.environ.get("WINDOW", 0)) or None)

question = " ".join(sys.argv[1:]) or "What does this project do?"
print(runner.run_sync(agent, question, max_turns=200).final_output)
