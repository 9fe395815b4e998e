import json
import re
import sqlite3
import sys
from contextlib import closing

import pytest

from support.hosts.hermes import Hermes
from support.model_server import Reply, ToolCall, in_order, prefix_changes
from support.steps import log

pytestmark = pytest.mark.host
WINDOW = 64_000
"""The least that Hermes accepts."""
RECALL = "better_compact_recall"


@pytest.fixture
def installed(sandbox, server):
    def installed(window=WINDOW, **options):
        hermes = Hermes(sandbox, server).configure(window=window, **options)
        sandbox.ours("install", "hermes")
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


def test_refusal_that_names_a_smaller_window_is_answered_by_a_cut(installed, server):
    hermes = installed(window=1_000_000)
    server.window, task = 70_000, hermes.long_task(80_000, step_tokens=6_000)

    hermes.prompt("Read every part.")

    assert task.raw_tokens >= 80_000
    assert len(server.refusals) == 1
    assert "Archive record" in server.agent_requests[-1].text
    assert all(fact in stored(hermes) for fact in task.facts)


def test_commands_in_the_terminal(installed, server):
    hermes = installed()
    notes = hermes.sandbox.write(hermes.sandbox.project / "notes.txt", 'Ship on Monday.\nTell "Ann".\n' + log(0, 40))
    edit = ToolCall("patch", {"path": str(notes), "old_string": "Monday", "new_string": "Friday"})
    task = hermes.long_task(45_000, step_tokens=5_000)
    opening = [Reply(calls=[hermes.tools.read(notes)]), Reply(calls=[edit])]
    server.script = lambda request: opening.pop(0) if request.is_agent and opening else task(request)
    terminal = hermes.terminal("--cli")

    def ask(words, answer):
        terminal.submit(words)
        return terminal.wait_for(answer)

    ask("Read every part.", "Done.")
    ask("/better-compact pin @notes.txt", "Pinned: notes.txt")
    ask("/better-compact compact", "Nothing was lost")
    ask("/better-compact preset max", "Preset: max. Saved")
    ask("/better-compact max-tokens 50k", "000. Saved")
    assert "max: compacts at 38,400" in ask("/better-compact", "out of each request")
    server.script = in_order(Reply("Went on."))
    ask("Go on.", "Went on.")

    sent = server.agent_requests[-1]
    assert sent.tokens < server.agent_requests[-2].tokens - 20_000
    assert '\nShip on Friday.\nTell "Ann".\n' in sent.text
    assert json.loads((hermes.config_dir / "better-compact.json").read_text()) == {"preset": "max", "maxTokens": 50_000}

    # Hermes's own summary, asked for by name, replaces its history.
    ask("/compress", "Compressed")
    found = hermes.sandbox.ours("search", "Went on.").stdout
    assert "bc:" in found


def test_hermes_goes_on_when_python_is_gone(installed, server):
    hermes = installed()
    pin = hermes.config_dir / "plugins/better-compact/installed.mjs"
    pin.write_text(pin.read_text().replace(sys.executable, "/gone/python").replace('"better-compact"', '"gone"'))
    hermes.long_task(70_000, step_tokens=6_000)

    result = hermes.prompt("Read every part.")

    assert result.stderr.count("Requests go out unchanged") == 1
    assert server.refusals == []
    assert any(not request.is_agent and "part 1" in request.text for request in server.requests)
