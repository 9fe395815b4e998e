"""A person's past in Claude Code: their sessions, skills and agents, as the host keeps them."""

import json
import os
import random
import time
from datetime import UTC, datetime
from uuid import uuid4

from better_compact.core.unused import DAY

_TRADES = ("invoices", "schemas", "releases", "dashboards", "contracts", "queries", "backups", "translations")


def description(word):
    """As long as the usual one in recorded sessions. `word` is past its first sentence."""
    first, second = random.Random(word).sample(_TRADES, 2)
    return (
        f"Prepares and reviews the team's {first}. Use this whenever the user asks about {first} or {second}, wants "
        f"them audited against the house rules, or mentions {word}. It walks through the checklist, gathers what is "
        f"missing from the repository, and ends with a short report of what was changed and what is still open."
    )


def write_old(path, text, days=60):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    os.utime(path, (time.time() - days * DAY,) * 2)
    return path


def add_skill(folder, name, word, days=60):
    text = f"---\nname: {name}\ndescription: {description(word)}\n---\nThe steps of {name}.\n"
    return write_old(folder / "skills" / name / "SKILL.md", text, days)


def add_agent(folder, name, word, days=60):
    text = f"---\nname: {name}\ndescription: {description(word)}\n---\nYou are {name}.\n"
    return write_old(folder / "agents" / f"{name}.md", text, days)


def stamped(entry, days):
    return {
        **entry,
        "uuid": str(uuid4()),
        "timestamp": datetime.fromtimestamp(time.time() - days * DAY, UTC).isoformat(),
    }


def reply(*calls, days=10):
    content = [{"type": "tool_use", "id": uuid4().hex, "name": name, "input": arguments} for name, arguments in calls]
    usage = {"input_tokens": 10, "cache_read_input_tokens": 20_000, "output_tokens": 5}
    message = {"id": uuid4().hex, "role": "assistant", "model": "claude-sonnet-4-5", "usage": usage}
    message["content"] = content or [{"type": "text", "text": "Done."}]
    return stamped({"type": "assistant", "message": message}, days)


def prompt(text, days=10):
    return stamped({"type": "user", "message": {"role": "user", "content": text}}, days)


def attachment(kind, days=10, **payload):
    return stamped({"type": "attachment", "attachment": {"type": kind, **payload}}, days)


def skill_list(words, days=10):
    content = "\n".join(f"- {name}: {description(word)}" for name, word in words.items())
    return attachment("skill_listing", days, content=content, isInitial=True)


def add_session(config, *entries, requests=20, days=10, folder="-elsewhere"):
    """These lines, between a prompt and so many plain replies."""
    id, lines, parent = str(uuid4()), [], None
    for entry in (prompt("Go on.", days), *entries, *(reply(days=days) for _ in range(requests))):
        lines.append(json.dumps({**entry, "sessionId": id, "parentUuid": parent}) + "\n")
        parent = entry.get("uuid", parent)
    return write_old(config / "projects" / folder / f"{id}.jsonl", "".join(lines), days)


def add_past(config, *entries, sessions=10, **options):
    """Just enough evidence."""
    return [add_session(config, *entries, **options) for _ in range(sessions)]
