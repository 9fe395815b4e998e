"""Compaction on exit, where Claude Code runs no in-process hooks."""

import re

import pytest

from better_compact.hosts.claude_code.arguments import LISTS, SWITCHES, lasting
from better_compact.hosts.claude_code.running import open_in
from better_compact.hosts.claude_code.wrapper import instructions_in
from support.claude_plugin import install, is_pruned, next_request, shell, work
from support.model_server import Reply, in_order
from support.sandbox import wait_until

ONE, TWO = "11111111-1111-4111-8111-111111111111", "22222222-2222-4222-8222-222222222222"
NOTICE = "Archive record from Better Compact"


@pytest.fixture
def hookless(claude_code):
    return install(claude_code, settings={"disableAllHooks": True})


def file_of(host, session):
    return next(path for path in host.session_files() if path.stem == session)


def sent_with(server, text, terminal):
    return wait_until(lambda: [each for each in server.agent_requests if text in each.text], 90, terminal.capture)[0]


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ("--resume abc --model opus", "--model opus"),
        ("-c --verbose hello", "--verbose"),
        ("hello --add-dir a b --fork-session -r abc", "--add-dir a b"),
        ("--model=opus hello --session-id=abc", "--model=opus"),
        ("--resume --debug", "--debug"),
        ("-rabc -nname", "-nname"),
        ("-cp hello", "-p"),
        ("--append-system-prompt -terse- hello", "--append-system-prompt -terse-"),
        ("--max-turns 3 -w tree -- --model", "--max-turns 3"),
    ],
)
def test_reopening_keeps_the_other_flags_and_sends_no_prompt_twice(given, kept):
    assert lasting(given.split()) == kept.split()


@pytest.mark.host
def test_the_table_of_flags_matches_the_hosts_help(claude_code):
    lines = re.findall(r"^  (-[\w-]+(?:, -[\w-]+)*)( [<\[]\S+)?", claude_code.run("--help").stdout, re.MULTILINE)
    assert {flag for names, value in lines if not value for flag in names.split(", ")} == SWITCHES
    assert {flag for names, value in lines if "..." in value for flag in names.split(", ")} == LISTS


def test_without_claude_the_wrapper_says_so(sandbox):
    path = sandbox.env["PATH"].split(":")[1]
    done = sandbox.run("better-compact", "claude", "--run", env={"PATH": path}, check=False)
    assert done.returncode == 1 and "not on the PATH" in done.stderr


@pytest.mark.host
def test_two_wrappers_each_compact_and_reopen_their_own_session(hookless, server, sandbox):
    terminals = {}
    for session in (ONE, TWO):
        work(hookless, 65_000, f"Task {session}.", "--session-id", session)
    server.script = in_order()
    for session in (ONE, TWO):
        flags = ("--resume", session, "--model", "claude-haiku-4-5" if session == ONE else "claude-sonnet-4-5")
        terminals[session] = sandbox.terminal("better-compact", "claude", "--run", *flags, f"Opening {session}.")
    first, second = terminals.values()
    for session, terminal in terminals.items():
        sent_with(server, f"Opening {session}.", terminal)
        terminal.wait_for(hookless.ready_text)

    first.submit("/better-compact:compact keep part-000.txt; $(touch pwned)")
    sent_with(server, "compacted and reopened", first)
    first.wait_for(hookless.ready_text)
    second.submit("/exit")
    wait_until(lambda: second.has_exited, 60, second.capture)
    assert NOTICE not in file_of(hookless, ONE).read_text() + file_of(hookless, TWO).read_text()

    before = open_in(ONE, [hookless.config_dir])
    first.submit("/exit")
    wait_until(lambda: open_in(ONE, [hookless.config_dir]) not in (None, before), 90, first.capture)
    first.wait_for(hookless.ready_text)
    first.submit("Reopened?")
    request = sent_with(server, "Reopened?", first)
    assert is_pruned(request) and request.body["model"] == "claude-haiku-4-5"
    assert instructions_in(file_of(hookless, ONE)) == "keep part-000.txt; $(touch pwned)"
    assert request.text.count(f"Opening {ONE}.") == 1 and TWO not in request.text
    assert not (sandbox.project / "pwned").exists()

    first.wait_for(hookless.ready_text)
    first.submit("/exit")
    wait_until(lambda: first.has_exited, 60, first.capture)


@pytest.mark.host
def test_a_session_started_from_within_another_is_not_the_wrappers(hookless, server, sandbox):
    work(hookless, 60_000, "Inner task.", "--session-id", TWO)
    server.script = in_order(Reply(calls=[shell(f"claude -p /better-compact:compact --resume {TWO} </dev/null")]))
    done = sandbox.run("better-compact", "claude", "--run", "-p", "Start another.")
    assert done.stdout.strip() == "Done."
    assert any(f"claude --resume {TWO}" in request.text for request in server.agent_requests)
    wait_until(lambda: NOTICE in file_of(hookless, TWO).read_text(), 60)


@pytest.mark.host
def test_with_no_wrapper_the_session_is_compacted_once_it_has_closed(hookless, sandbox):
    work(hookless, 60_000)
    hookless.server.script = in_order()
    # The plugin brings its own way to Python.
    hookless.prompt("/better-compact:compact", resume=True, env={"PATH": "/usr/bin:/bin"})
    wait_until(lambda: NOTICE in hookless.session_files()[-1].read_text(), 60)
    assert is_pruned(next_request(hookless))
