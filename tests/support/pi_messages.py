"""Messages and session files of pi, made to order."""

import json

from support.closed import output_of

STAMP = "2026-01-01T00:00:00.000Z"


def text(words):
    return {"type": "text", "text": words}


def user(words):
    return {"role": "user", "content": [text(words)], "timestamp": 1}


def assistant(*content, **fields):
    counts = dict.fromkeys(("input", "output", "cacheRead", "cacheWrite"), 0)
    usage = {**counts, "totalTokens": 0, "cost": {**counts, "total": 0}}
    origin = {"api": "anthropic-messages", "provider": "fake", "model": "scripted", "stopReason": "stop"}
    return {"role": "assistant", "content": list(content), **origin, "usage": usage, "timestamp": 1, **fields}


def call(id, name="bash", **arguments):
    return {"type": "toolCall", "id": id, "name": name, "arguments": arguments}


def result(id, output, **fields):
    named = {"role": "toolResult", "toolCallId": id, "toolName": "bash"}
    return {**named, "content": [text(output)], "isError": False, "timestamp": 1, **fields}


def steps(name, count=8, lines=200):
    """One prompt and its steps, of about 2,400 tokens each."""
    messages = [user(f"Please do {name}")]
    for step in (f"{name}-{n}" for n in range(count)):
        asking = assistant(text(f"Now {step}"), call(step, command=f"make {step}"), stopReason="toolUse")
        messages += [asking, result(step, output_of(step, lines))]
    return [*messages, assistant(text(f"Finished {name}"))]


def session(*things, version=3, cwd="/home/dev/project"):
    """A header, then one branch of these messages and entries. The entry on line N has the id "eN"."""
    entries = [{"type": "session", "id": "0a1b2c3d-1111-4222-8333-444455556666", "timestamp": STAMP, "cwd": str(cwd)}]
    if version > 1:
        entries[0]["version"] = version
    for at, thing in enumerate(things, 1):
        links = {"id": f"e{at}", "parentId": f"e{at - 1}" if at > 1 else None} if version > 1 else {}
        entry = thing if "type" in thing else {"type": "message", "message": thing}
        entries.append({**links, "timestamp": STAMP, **entry})
    return entries


def compaction(first_kept, version=3):
    """`first_kept` is a line's index."""
    start = {"firstKeptEntryId": f"e{first_kept}"} if version > 1 else {"firstKeptEntryIndex": first_kept}
    return {"type": "compaction", "summary": "What pi remembered", "tokensBefore": 1, **start}


def written(entries, path):
    path.write_text("".join(json.dumps(entry) + "\n" for entry in entries))
    return path
