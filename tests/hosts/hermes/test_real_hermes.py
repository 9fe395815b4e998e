import json
import re
import sqlite3
from contextlib import closing

import pytest

from support.hosts.hermes import Hermes
from support.model_server import Reply, ToolCall, in_order, prefix_changes

pytestmark = pytest.mark.host
WINDOW = 64_000
"""The least that Hermes accepts."""
RECALL = "better_compact_recall"


@pytest.fixture
def installed(sandbox, server):
    def installed(**options):
        hermes = Hermes(sandbox, server).configure(window=WINDOW, **options)
        sandbox.run("better-compact", "install", "hermes")
        sandbox.write(hermes.config_dir / "better-compact.json", {"preset": "light"})
        return hermes

    return installed


def stored(hermes):
    with closing(sqlite3.connect(hermes.config_dir / "state.db")) as database:
        return "\n".join(row[0] or "" for row in database.execute("SELECT content FROM messages WHERE active"))


def recalling(query):
    def by_ref(request):
        return Reply(calls=[ToolCall(RECALL, {"ref": re.search(r"bc:\d+", request.results[-1].text)[0]})])

    return in_order(Reply(calls=[ToolCall(RECALL, {"query": query})]), by_ref, Reply("Recalled it."))


@pytest.mark.parametrize(
    ("api", "model"),
    [("chat_completions", "scripted"), ("anthropic_messages", "claude-sonnet-4-5"), ("codex_responses", "gpt-5.5")],
)
def test_long_task_stays_in_the_window_and_is_recalled_after_a_restart(installed, server, api, model):
    hermes = installed(api=api, model=model)
    task = hermes.long_task(2 * WINDOW, step_tokens=6_000)

    result = hermes.prompt("Read every part.")

    requests = server.agent_requests
    assert task.raw_tokens >= 2 * WINDOW
    assert 1 <= len(prefix_changes(requests)) <= len(requests) // 4
    assert "Better Compact" not in result.stderr
    assert all(fact in stored(hermes) for fact in task.facts)
    assert "Archive record" not in stored(hermes)
    assert task.facts[0] not in requests[-1].text
    if api == "chat_completions":
        server.script = recalling("checksum of part 0")
        hermes.prompt("What was the first checksum?", resume=True)
        assert task.facts[0] in json.loads(server.agent_requests[-1].results[-1].text)["text"]
        # By text, since Hermes forgets the `name` of each result when it reopens a session.
        assert server.agent_requests[len(requests)].text.startswith(requests[-1].text)
    assert server.refusals == []
    assert [request for request in server.requests if "part 0" in request.text and not request.is_agent] == []
