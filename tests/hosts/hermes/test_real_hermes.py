import json
import os
import re
import signal
import sqlite3
import sys
from contextlib import closing

import pytest

from support.hosts.hermes import Hermes
from support.model_server import NOTE, Hang, Reply, ToolCall, in_order, prefix_changes
from support.notes import assert_handed_over, failures
from support.sandbox import wait_until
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


@pytest.mark.parametrize(("api", "model"), [("chat_completions", "scripted"), ("codex_responses", "gpt-5.5")])
@pytest.mark.essential
def test_long_task_stays_in_the_window_is_recalled_after_a_restart_and_opens_without_us(installed, server, api, model):
    hermes = installed(api=api, model=model)
    task = hermes.long_task(2 * WINDOW, step_tokens=6_000)

    result = hermes.prompt("Read every part.")

    requests = server.agent_requests
    assert task.raw_tokens >= 2 * WINDOW
    assert 1 <= len(prefix_changes(requests)) <= len(requests) // 4
    assert "Better Compact" not in result.stderr and "hand-over" not in result.stdout
    assert_handed_over(server)
    assert "Hand-over request" not in stored(hermes) and NOTE not in stored(hermes)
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
    assert all(request.is_agent or request.is_handover for request in server.requests if "part 0" in request.text)
    if api == "chat_completions":
        opens_after_uninstall(hermes, result.stderr.split()[-1])


def opens_after_uninstall(hermes, session):
    hermes.sandbox.ours("uninstall", "hermes")
    hermes.server.script = in_order()

    hermes.prompt("And now?", resume=True)

    assert hermes.server.refusals == [] and " in use " in hermes.sandbox.ours("gc").stdout
    hermes.run("sessions", "delete", session, "--yes")
    assert " gone " in hermes.sandbox.ours("gc").stdout.partition("What is gone")[0]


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
    # Hermes cannot hang up on a request that goes through a proxy.
    terminal = hermes.terminal("--cli", env={"NO_PROXY": "127.0.0.1"})

    def ask(words, answer):
        terminal.submit(words)
        return terminal.wait_for(answer)

    ask("Read every part.", "Done.")
    ask("/better-compact pin @notes.txt", "Pinned: notes.txt")
    assert "writing its hand-over note" in ask("/better-compact compact", "The agent left itself a note.")
    assert server.note_requests[0].usage.cache_read > 35_000
    ask("/better-compact show", NOTE)
    ask("/better-compact search checksum of part 0", task.facts[0])
    ask("/better-compact undo", "taken back")
    ask("/better-compact pause", "Paused.")
    ask("/better-compact resume", "Resumed.")
    terminal.submit("/better-compact compact")
    wait_until(lambda: terminal.capture().count("The agent left itself a note.") == 2, describe=terminal.capture)
    assert len(server.note_requests) == 1
    ask("/better-compact preset max", "Preset: max. Saved")
    ask("/better-compact max-tokens 50k", "000. Saved")
    assert "max: compacts at 38,400" in ask("/better-compact", "out of each request")
    server.script = in_order(Reply("Went on."))
    ask("Go on.", "Went on.")

    sent = server.agent_requests[-1]
    assert sent.tokens < server.agent_requests[-2].tokens - 20_000
    assert '\nShip on Friday.\nTell "Ann".\n' in sent.text
    assert json.loads((hermes.config_dir / "better-compact.json").read_text()) == {"preset": "max", "maxTokens": 50_000}

    ask("/better-compact pause", "Paused.")
    server.script = task
    for turn, (words, server.note) in enumerate(failures(hermes.tools.shell("touch ran")).items()):
        task.tokens += 10_000
        terminal.submit("More.")
        wait_until(lambda: terminal.capture().count("Done.") == turn + 2, 60, terminal.capture)  # noqa: B023
        terminal.submit("/better-compact compact")
        wait_until(lambda: terminal.capture().count("(manual). Nothing") == turn + 3, 60, terminal.capture)  # noqa: B023
        ask("/better-compact show", words)
    assert terminal.capture().count("The cut was made without a hand-over note") == 1
    assert not (hermes.sandbox.project / "ran").exists() and len(server.note_requests) == 5

    server.note, task.tokens = Hang(), task.tokens + 60_000
    ask("/better-compact resume", "Resumed.")
    terminal.submit("Once more.")
    wait_until(lambda: len(server.note_requests) == 6, 60, terminal.capture)
    terminal.press("C-c")
    wait_until(lambda: server.note_requests[-1].hung_up, describe=terminal.capture)
    terminal.wait_for("nterrupted")
    ask("/better-compact show", "of its own: it was cancelled")

    # Hermes's own summary, asked for by name, replaces its history.
    ask("/compress", "Compressed")
    found = hermes.sandbox.ours("search", "Went on.").stdout
    assert "bc:" in found


def test_a_cut_on_anthropics_api_has_its_note_and_stays_in_force_when_python_goes_down(installed, server, sandbox):
    hermes = installed(api="anthropic_messages", model="claude-opus-5-5")
    starter, pid_file = sandbox.root / "python", sandbox.root / "pid"
    sandbox.write(
        starter, f'#!/bin/sh\n[ -e {pid_file} ] && exit 1\necho $$ > {pid_file}\nexec {sys.executable} "$@"\n'
    )
    starter.chmod(0o700)
    pin = hermes.config_dir / "plugins/better-compact/installed.mjs"
    pin.write_text(pin.read_text().replace(sys.executable, str(starter)))
    task, went_down = hermes.long_task(10**6, step_tokens=6_000), []

    def script(request):
        if not went_down and "Archive record" in request.text:
            went_down.append(request)
            os.kill(int(pid_file.read_text()), signal.SIGKILL)
            return Reply(calls=[hermes.tools.shell("echo one")])
        if went_down:
            went_down.append(request)
            return Reply(calls=[hermes.tools.shell(f"echo {len(went_down)}")]) if len(went_down) < 4 else Reply("Done.")
        return task(request)

    server.script = lambda request: script(request) if request.is_agent else task(request)
    result = hermes.prompt("Read every part.")

    assert_handed_over(server)
    assert "Hand-over request" not in stored(hermes) and NOTE not in stored(hermes)
    assert len(went_down) == 4 and all(request.text.startswith(went_down[0].text) for request in went_down)
    assert (result.stderr.count("does not answer"), server.refusals) == (1, [])
    assert all(fact in stored(hermes) for fact in task.facts)


def test_hermes_goes_on_when_python_is_gone(installed, server):
    hermes = installed()
    pin = hermes.config_dir / "plugins/better-compact/installed.mjs"
    pin.write_text(pin.read_text().replace(sys.executable, "/gone/python").replace('"better-compact"', '"gone"'))
    hermes.long_task(70_000, step_tokens=6_000)

    result = hermes.prompt("Read every part.")

    assert result.stderr.count("Requests go out unchanged") == 1
    assert server.refusals == []
    assert any(not request.is_agent and "part 1" in request.text for request in server.requests)
