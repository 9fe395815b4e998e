"""The real Claude Code in a terminal: what happens between turns."""

import time
from pathlib import Path

import pytest

from support.claude_plugin import (
    LIGHT,
    PRUNED,
    asides,
    boundaries,
    install,
    is_pruned,
    leave,
    leave_for_ages,
    quoted,
    rewind_list,
    shell,
    side_plugin,
    then,
    use_settings,
    work,
    writing,
)
from support.closed import contents
from support.hosts.base import require
from support.model_server import Reply, in_order, prefix_changes
from support.sandbox import wait_until

pytestmark = pytest.mark.host

# The host's cache lasts five minutes. This plugin moves its expiry, as time would, and makes every long timer short.
AGEING = """
export function register(on) {
  on("clock.after", ($, e, next) => next({ ...e, ms: Math.min(e.ms, 300) }));
  on("session.usage", async ($, e, next) => {
    const usage = await next(e);
    const figures = usage.value ?? usage;
    if (!figures.promptCache) return usage;
    const aged = { ...figures, promptCache: { ...figures.promptCache, expiresAt: figures.promptCache.expiresAt - MS } };
    return usage.value ? { value: aged } : aged;
  });
}
"""
STALLING = """#!/bin/sh
[ "$1" = mcp ] && exec better-compact mcp
call=$(cat)
printf '%s\\n' "$call" | cut -c 1-40 >> MARK.calls
case $call in *'"method":"compact"'*) [ -e MARK ] || { touch MARK; exec sleep 120; };; esac
printf %s "$call" | "${0%/*}/warm-hook" "$@"
"""


def ageing(sandbox, seconds):
    return side_plugin(sandbox, AGEING.replace("MS", str(seconds * 1000)))


def stalling(host):
    """Makes the first compaction hang. The file appears when it does."""
    sandbox, mark = host.sandbox, host.sandbox.root / "stalled"
    program = sandbox.write(sandbox.root / "stalling", STALLING.replace("MARK", str(mark)))
    program.chmod(0o700)
    servers = {"mcpServers": {"archive": {"command": str(program), "args": ["mcp"]}}}
    sandbox.write(host.config_dir / "skills/better-compact/.mcp.json", servers)
    return mark


def say(terminal, server, text):
    """Returns the request that the message is sent in."""
    earlier = len(server.agent_requests)
    terminal.submit(text)
    return wait_until(lambda: server.agent_requests[earlier:], 90, terminal.capture)[0]


def test_words_typed_during_a_turn_survive_its_cuts_and_rewind_lists_its_prompt_once(claude_code, server, sandbox):
    host = install(claude_code)
    use_settings(host, preset="custom", custom={"triggerPercent": 30, "targetPercent": 18})
    gate = sandbox.project / "gate"
    waiting = Reply(calls=[shell("until [ -e gate ]; do sleep 0.1; done; seq 3000")])
    task = then(host, [writing(sandbox.project / "new.txt", "line\n"), waiting], 115_000)
    terminal = host.terminal()
    terminal.submit("Read all the parts.")
    terminal.wait_for("until [ -e gate ]")
    terminal.submit("Never touch main.")
    wait_until(lambda: "Never touch main." in host.session_files()[-1].read_text())
    gate.touch()
    terminal.wait_for(f"at the trigger, {PRUNED}", 90)
    terminal.wait_for("Done.", 120)
    assert (
        len(prefix_changes(server.agent_requests)) >= 2 and max(each.tokens for each in server.agent_requests) <= 60_000
    )
    assert all(each.text.count("Never touch main.") == 1 for each in server.agent_requests[2:])
    request = server.agent_requests[-1]
    assert quoted(request, "user") == ["Read all the parts.", "Never touch main."] and "\n1500\n" not in request.text
    # The host keeps no checkpoint for what is typed during a turn, with the plugin or without.
    assert rewind_list(terminal) == [("Read all the parts.", "new.txt +1"), ("Never touch main.", "⚠ No code restore")]

    terminal.press("Escape")
    wait_until(lambda: "the point before…" not in terminal.capture())
    terminal.submit("/better-compact:show")
    terminal.wait_for("Moved to the archive")
    terminal.submit("/better-compact:undo")
    terminal.wait_for("The last cut is taken back")
    assert rewind_list(terminal, "/better-compact:rewind")[0] == ("Read all the parts.", "new.txt +1")
    assert all(fact in "".join(contents(host.session_files()[-1])) for fact in task.facts)
    assert not asides(server) and not server.refusals


def test_an_idle_session_is_compacted_once_the_hosts_cache_has_expired(claude_code, server, sandbox):
    host = install(claude_code, LIGHT)
    host.long_task(85_000, step_tokens=6_000)
    (mark := stalling(host)).touch()
    terminal = host.terminal(*ageing(sandbox, 300 + 60 - 12))
    terminal.submit("Read all the parts.")
    wait_until(lambda: server.agent_requests and getattr(server.agent_requests[-1].answer, "text", "") == "Done.", 120)
    last_sent = server.agent_requests[-1].received_at
    terminal.type("/half a draft")
    terminal.wait_for(f"since the prompt cache had expired, {PRUNED}", 90)
    assert time.monotonic() - last_sent > 11
    assert "/half a draft" in terminal.wait_for("Compacted")
    # Python ran as the session opened, as the turn ended, and when the cut was due.
    assert mark.with_suffix(".calls").read_text().count('"watch"') == 3

    terminal.press("C-u")
    server.script = in_order()
    assert is_pruned(say(terminal, server, "And now?"))
    assert len(boundaries(host.session_files()[-1])) == 1
    assert not asides(server)


def test_a_cold_session_waits_for_a_message_which_keeps_its_mention_even_if_interrupted(claude_code, server, sandbox):
    host = install(claude_code, LIGHT)
    work(host, 85_000)
    path = host.session_files()[-1]
    leave_for_ages(path)
    sandbox.write(sandbox.project / "notes.txt", "The mentioned fact.")
    log, stall = sandbox.root / "debug.log", stalling(host)

    server.script = in_order()
    terminal = host.terminal("--resume", path.stem, "--debug-file", log)
    wait_until(lambda: "quietUntil" in log.read_text(), 60)
    assert not boundaries(path)
    terminal.submit("Look at @notes.txt please")
    wait_until(stall.exists, 60, terminal.capture)
    watches = log.read_text().count("between turns")
    terminal.press("Escape")
    wait_until(lambda: log.read_text().count("between turns") > watches, 60, terminal.capture)
    assert not boundaries(path)
    server.script = in_order(writing(sandbox.project / "new.txt", "line\n"), Reply("Written."))
    request = say(terminal, server, "")
    assert is_pruned(request) and "The mentioned fact." in request.text
    assert request.text.count("Look at @notes.txt please") == 1
    terminal.wait_for("Written.")
    live = rewind_list(terminal)
    leave(terminal)
    assert (
        live[-1:] == rewind_list(host.terminal("--resume", path.stem)) == [("Look at @notes.txt please", "new.txt +1")]
    )
    assert not asides(server)


def test_the_hosts_own_idle_compaction_prunes_and_ours_does_not_follow_it(claude_code, server, sandbox):
    library = next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"), None)
    require(library, "libfaketime is not installed")
    host = install(claude_code, window=1_000_000, model="claude-opus-5-6")
    clock, log = sandbox.write(sandbox.root / "clock", "+0"), sandbox.root / "debug.log"
    env = {"LD_PRELOAD": library, "FAKETIME_TIMESTAMP_FILE": clock, "FAKETIME_CACHE_DURATION": 1}
    env |= {"ENABLE_PROMPT_CACHING_1H": 1, "CLAUDE_CODE_IDLE_COMPACT_MIN_TOKENS": 100_000}
    # Above the target, so that our own timer is set too.
    use_settings(host, preset="custom", custom={"triggerPercent": 20, "targetPercent": 5})
    host.long_task(110_000, step_tokens=6_500)
    terminal = sandbox.terminal(
        *(f"{name}={value}" for name, value in env.items()), host.executable, "--debug-file", log
    )
    terminal.wait_for(host.ready_text)
    terminal.submit("Read all the parts.")
    wait_until(lambda: "askAt" in log.read_text(), 120, terminal.capture)

    def wake(minutes):
        clock.write_text(f"+{minutes * 60}")
        # libfaketime counts its cache's age in whole seconds, so it can take two to read the file again.
        time.sleep(2.5)
        terminal.press("x", "BSpace")

    # The host passes over a timer that is late.
    wake(54)
    terminal.wait_for(f"since the prompt cache was about to expire, {PRUNED}")
    terminal.wait_for("Compacted while idle")
    wake(65)
    time.sleep(2)
    server.script = in_order()
    assert is_pruned(say(terminal, server, "And now?"))
    assert len(boundaries(host.session_files()[-1])) == 1 and not asides(server)
