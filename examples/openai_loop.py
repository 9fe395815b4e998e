"""A plain tool loop on the `openai` SDK that reads the files of the current folder, and never outgrows its window.

    OPENAI_API_KEY=... python openai_loop.py "What does this project do?"

MODEL and WINDOW in the environment change the model and the size of its window.
"""

import json
import os
import sys

import openai
from project_files import READ_FILE, read_file

from better_compact import Compactor, SummaryReply

MODEL = os.environ.get("MODEL", "gpt-5.5")
SYSTEM = "Answer from the files of this project."

client = openai.OpenAI()
compactor = Compactor(MODEL, window=int(os.environ.get("WINDOW", 0)) or None)
session = f"openai-loop-{os.urandom(4).hex()}"
tools = [{"type": "function", **READ_FILE}, compactor.recall_tool("openai-responses")]


def run_tool(call):
    arguments = json.loads(call.arguments)
    if call.name == "recall":
        return compactor.run_recall_tool(arguments, session=session)
    return read_file(arguments.get("path", "."))


def send(items):
    return client.responses.create(model=MODEL, instructions=SYSTEM, tools=tools, input=items, store=False)


def write_note(items):
    """Before a cut, the model writes itself a hand-over note. Sent like any request, it is read from the cache."""
    reply = send(items)
    return SummaryReply(reply.output_text, reply.status)


# The history stays whole. Only what is sent is compacted, so it is sent each time: no `previous_response_id`.
history = [{"role": "user", "content": " ".join(sys.argv[1:]) or "What does this project do?"}]
usage = None
while True:
    prepared = compactor.prepare(
        history, session, "openai-responses", system=SYSTEM, tools=tools, usage=usage, handover=write_note
    )
    reply = send(prepared.messages)
    usage = reply.usage
    history += reply.output
    calls = [item for item in reply.output if item.type == "function_call"]
    if not calls:
        break
    history += [{"type": "function_call_output", "call_id": call.call_id, "output": run_tool(call)} for call in calls]

print(reply.output_text)
