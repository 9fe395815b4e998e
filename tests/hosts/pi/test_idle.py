"""Cuts once the cache has expired. The host's clock is moved, so that no test waits for a real cache."""

import json
import shutil

import pytest

from support.model_server import Fault, Reply, in_order
from support.pi_family import (
    TASK,
    Clock,
    Rpc,
    add_extension,
    entries,
    install,
    is_pruned,
    plans,
    reopened,
    worked,
    working,
)
from support.sandbox import wait_until

pytestmark = pytest.mark.host
both = pytest.mark.parametrize("host", ["pi", "omp"], indirect=True)
EXPIRED = "The prompt cache has expired. Compacted"
LIFETIME = 3_000
"""Long, so that the real seconds of a slow test do not matter."""
LARGE = 55_000
PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="


def set_up(host, settings=None, **model):
    lifetime = {"promptCache": {"short": LIFETIME, "long": 10 * LIFETIME}} if host.program == "pi" else {}
    host.configure(window=100_000, model_fields=lifetime | model)
    own = {"idle": {"cacheTtlSeconds": LIFETIME}} if host.program == "omp" else {}
    # Under `auto` a session of this size would be cut for its cost, whatever the cache's state.
    return Clock(install(host, preset="light", **own | (settings or {})))


def has_said_so(rpc):
    return any(EXPIRED in notice for notice in rpc.notices)


def break_store(sandbox):
    """Returns what mends it."""
    folder = sandbox.state / "transcripts"
    shutil.rmtree(folder, ignore_errors=True)
    return sandbox.write(folder, "a file in the folder's place").unlink


@both
def test_left_open_it_cuts_a_minute_after_expiry_and_a_message_is_held_if_its_cut_fails(host, server, sandbox):
    clock = set_up(host)
    rpc = working(host, LARGE)

    clock.advance(LIFETIME)
    clock.wait_for_checks()
    assert not plans(host)
    clock.advance(60)
    rpc.wait(lambda: has_said_so(rpc))

    assert "tokens sent" in rpc.status
    rpc.prompt("Back")
    assert is_pruned(server.agent_requests[-1])
    assert len(rpc.notices) == 1

    rpc.request("new_session")
    host.long_task(LARGE, step_tokens=6_000)
    rpc.prompt(f"{TASK} Once more.")
    rpc.close()
    clock.advance(LIFETIME + 1)
    mend, asked = break_store(sandbox), len(server.agent_requests)

    failed = host.prompt("Later", resume=True, check=False)

    assert failed.returncode == 1
    assert "Your message was not sent" in failed.stderr
    assert "Cannot use the store" in failed.stderr
    assert "Later" not in host.session_files()[-1].read_text()

    server.script = in_order(Reply("Received at last."))
    terminal = reopened(host)
    terminal.submit("Words worth keeping")
    terminal.wait_for("Your message was not sent")
    terminal.wait_for("Words worth keeping")
    assert len(server.agent_requests) == asked
    mend()
    terminal.press("Enter")

    terminal.wait_for("Received at last.")
    assert is_pruned(server.agent_requests[-1])
    assert server.agent_requests[-1].user_texts[-1] == "Words worth keeping"


def test_it_waits_until_the_last_refresh_has_expired(pi, server, sandbox):
    # pi refreshes a cache of 13 seconds every 3.
    clock = set_up(pi, promptCache={"short": 13}, reasoning=False)
    stop = sandbox.root / "stop"
    decide = f"({{ action: process.getBuiltinModule('fs').existsSync({json.dumps(str(stop))}) ? 'stop' : 'warm' }})"
    add_extension(pi, "warm", f"export default (api) => api.on('cache_warming_decision', () => {decide});")
    rpc = working(pi, LARGE)
    rpc.wait(lambda: len(entries(pi, "usage")) >= 4)
    stop.touch()
    clock.wait_for_checks()
    replied = max(entry["message"]["timestamp"] for entry in entries(pi, "message")) / 1000

    clock.set(replied + 13 + 60 + 1)
    clock.wait_for_checks()
    assert not plans(pi)
    clock.advance(60)

    rpc.wait(lambda: has_said_so(rpc))


def test_request_that_a_new_plan_has_replaced_is_not_kept_warm(pi):
    set_up(pi, promptCache={"short": 13}, reasoning=False)
    # The last handler to answer wins, so this one is loaded first.
    add_extension(pi, "a-warm", "export default (api) => api.on('cache_warming_decision', () => ({ action: 'warm' }));")
    rpc = working(pi, LARGE)
    rpc.wait(lambda: entries(pi, "usage"))

    rpc.command("/better-compact")

    rpc.wait(lambda: "expired" in rpc.command("/better-compact-report"))


def test_busy_it_waits_and_a_message_sent_during_the_run_is_not_held(pi, server, sandbox):
    clock = set_up(pi)
    rpc = working(pi, LARGE)
    mend = break_store(sandbox)
    server.script = in_order(Reply(calls=[pi.tools.shell("touch started; until [ -e go ]; do sleep 0.1; done")]))
    ended = len(rpc.of("agent_settled"))
    rpc.request("prompt", message="Run something slow")
    wait_until((sandbox.project / "started").exists)

    clock.advance(2 * LIFETIME)
    clock.wait_for_checks()
    rpc.request("prompt", message="Meanwhile", streamingBehavior="steer")
    (sandbox.project / "go").touch()
    rpc.wait(lambda: len(rpc.of("agent_settled")) > ended)

    assert "Meanwhile" in server.agent_requests[-1].user_texts
    # The request itself tried the cut, which an expired cache makes free, and went out without it.
    (told,) = rpc.notices
    assert "Requests go out with the last valid plan" in told and server.note_requests == []
    mend()
    clock.advance(2 * LIFETIME)
    rpc.wait(lambda: has_said_so(rpc))


def test_print_run_after_expiry_cuts_first_unless_there_is_too_little_to_cut(pi, server, sandbox):
    clock = set_up(pi)
    worked(pi, 10_000)
    clock.advance(2 * LIFETIME)
    mend = break_store(sandbox)
    pi.long_task(LARGE, step_tokens=6_000)

    assert pi.prompt("Later", resume=True).stderr == ""
    assert server.agent_requests[-1].user_texts == [TASK, "Later"]

    mend()
    clock.advance(2 * LIFETIME)
    server.script = in_order()

    assert EXPIRED in pi.prompt("Last", resume=True).stderr
    assert is_pruned(server.agent_requests[-1]) and server.agent_requests[-1].user_texts[-1] == "Last"


def test_cold_session_that_is_opened_waits_for_a_message_and_a_held_one_names_its_images(pi, server, sandbox):
    clock = set_up(pi)
    worked(pi, LARGE)
    clock.advance(2 * LIFETIME)
    rpc = Rpc(pi, "-c")

    for _ in range(3):
        assert "expired" in rpc.command("/better-compact-report")
    assert not plans(pi)
    mend, asked = break_store(sandbox), len(server.requests)
    rpc.request("prompt", message="See these", images=[{"type": "image", "mimeType": "image/png", "data": PIXEL}] * 2)

    assert [event["text"] for event in rpc.wait(lambda: rpc.ui("set_editor_text"))] == ["See these"]
    assert "Attach its 2 images again." in rpc.notices[-1] and len(server.requests) == asked
    mend()
    rpc.prompt("Now")

    assert has_said_so(rpc)
    assert is_pruned(server.agent_requests[-1])


def test_switch_to_a_cold_model_waits_for_a_message(pi, server, sandbox):
    clock = set_up(pi)
    models = json.loads((pi.config_dir / "models.json").read_text())
    offered = models["providers"]["fake"]["models"]
    offered.append({**offered[0], "id": "other"})
    sandbox.write(pi.config_dir / "models.json", models)
    rpc = working(pi, LARGE)

    rpc.request("set_model", provider="fake", modelId="other")
    clock.advance(2 * LIFETIME)
    for _ in range(10):
        assert "expired" in rpc.command("/better-compact-report")
    assert not plans(pi)
    clock.advance(-2 * LIFETIME)
    rpc.prompt("Now")

    assert server.agent_requests[-1].body["model"] == "other"
    assert is_pruned(server.agent_requests[-1])


def test_failed_request_keeps_no_cache_warm(pi, server):
    clock = set_up(pi)
    rpc = working(pi, LARGE)
    clock.advance(LIFETIME - 500)
    server.script = in_order(Fault(400))
    rpc.prompt("Unlucky")

    clock.advance(1_000)
    rpc.prompt("Again")

    assert is_pruned(server.agent_requests[-1]) and server.note_requests == []
