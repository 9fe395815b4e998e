"""Driving the real Claude Code with the plugin."""

import base64
import json
import re

from better_compact.formats.claude_code.rebuilt import NOTICE_OPENING
from better_compact.history.text import REF
from support.model_server import Reply, ToolCall, in_order

PICTURE = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
STUB = "[archived"
PRUNED = "and archived the rest"


def install(host, **options):
    host.configure(**options)
    host.sandbox.run("better-compact", "install", "claude-code")
    return host


def use_settings(host, **settings):
    host.sandbox.write(host.sandbox.state / "settings.json", {"claudeCode": settings})


def work(host, tokens, prompt="Read all the parts.", *flags, **options):
    """One headless turn that grows the history to `tokens`."""
    task = host.long_task(tokens, step_tokens=6_000)
    host.prompt(prompt, *flags, **options)
    return task


def next_request(host, prompt="What now?", *flags):
    """What the newest session sends when it is resumed."""
    host.server.script = in_order()
    host.prompt(prompt, *flags, resume=True)
    return host.server.agent_requests[-1]


def notices(request):
    return [text for text in request.user_texts if text.startswith(NOTICE_OPENING)]


def is_pruned(request):
    return len(notices(request)) == 1 and any(result.text.startswith(STUB) for result in request.results)


def refs_in(request):
    return [ref for result in request.results if result.text.startswith(STUB) for ref in REF.findall(result.text)]


def asides(server):
    """Requests for a summary, the host's own and ours. A title is neither."""
    return [request for request in server.requests if request.is_summary or "Files and symbols" in request.text]


def boundaries(path):
    return [entry for entry in map(json.loads, path.read_bytes().splitlines()) if "compactMetadata" in entry]


def leave_for_ages(path):
    path.write_text(re.sub(r'"timestamp":"\d{4}', '"timestamp":"2025', path.read_text()))


def picture(host):
    path = host.sandbox.project / "dot.png"
    path.write_bytes(base64.b64decode(PICTURE))
    return path


def then(host, first, tokens):
    """These replies, and after them a long task."""
    task, waiting = host.long_task(tokens, step_tokens=6_000), list(first)
    host.server.script = lambda request: waiting.pop(0) if waiting and request.is_agent else task(request)
    return task


def shell(command):
    return ToolCall("Bash", {"command": command})


def calling(name, **arguments):
    return Reply(calls=[ToolCall(name, arguments)])
