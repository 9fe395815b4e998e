"""A plain tool loop on the `anthropic` SDK that reads the files of the current folder, and never outgrows its window.

    ANTHROPIC_API_KEY=... python anthropic_loop.py "What does this project do?"

MODEL and WINDOW in the environment change the model and the size of its window.
"""

import os
import sys

import anthropic
from project_files import READ_FILE, read_file

from better_compact import Compactor, SummaryReply

MODEL = os.environ.get("MODEL", "claude-sonnet-4-5")
SYSTEM = "Answer from the files of this project."

client = anthropic.Anthropic()
compactor = Compactor(MODEL, window=int(os.environ.get("WINDOW", 0)) or None, cache_ttl=300)
session = f"anthropic-loop-{os.urandom(4).hex()}"
tools = [
    {"name": READ_FILE["name"], "description": READ_FILE["description"], "input_schema": READ_FILE["parameters"]},
    compactor.recall_tool("anthropic"),
]


def run_tool(call):
    if call.name == "recall":
        return compactor.run_recall_tool(call.input, session=session)
    return read_file(call.input.get("path", "."))


def send(messages):
    return client.messages.create(
        model=MODEL,
        max_tokens=4_000,
        system=SYSTEM,
        tools=tools,
        messages=messages,
        cache_control={"type": "ephemeral"},
    )


def text_of(reply):
    return "".join(block.text for block in reply.content if block.type == "text")


def write_note(messages):
    """Before a cut, the model writes itself a hand-over note. Sent like any request, it is read from the cache."""
    reply = send(messages)
    return SummaryReply(text_of(reply), reply.stop_reason)


# The history stays whole. Only what is sent is compacted.
history = [{"role": "user", "content": " ".join(sys.argv[1:]) or "What does this project do?"}]
usage = None
while True:
    prepared = compactor.prepare(
        history, session, "anthropic", system=SYSTEM, tools=tools, usage=usage, handover=write_note
    )
    reply = send(prepared.messages)
    usage = reply.usage
    history.append({"role": "assistant", "content": reply.content})
    calls = [block for block in reply.content if block.type == "tool_use"]
    if not calls:
        break
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": run_tool(call)} for call in calls]
    history.append({"role": "user", "content": results})

print(text_of(reply))
