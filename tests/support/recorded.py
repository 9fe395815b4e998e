"""A played session, saved as a request body whose messages carry their times."""

import json

from support.agent import Agent
from support.sandbox import invoke


def record(path, events, *, model="claude-sonnet-4-5", start=1.7e9):
    agent = Agent(path.parent / "unused", window=10**8, cache_ttl=None)
    agent.play(events)
    for turn in agent.turns[:-1]:
        agent.history[len(turn.history)]["timestamp"] = start + turn.time
    path.write_text(json.dumps({"model": model, "messages": agent.history}))
    return path


def run(*arguments, code=0, **options):
    """The command line, in this process."""
    result = invoke(*arguments, **options)
    assert result.exit_code == code, result.output
    return result.output


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
