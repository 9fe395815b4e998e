import os
import re
import signal
import subprocess

import psutil
import pytest

from better_compact import InvalidInput
from better_compact.hosts.codex.cli import Route, route_of
from support.model_server import Hang, Reply, in_order
from support.reading_task import assert_stayed_within_window
from support.sandbox import wait_until

RUN = ("better-compact", "codex", "--run")
CONFIG = """\
\ufeff# Mine.\r
model_provider = "work"\r
model_providers.work.base_url = "https://work.example/v1"\r
[model_providers.home]\r
base_url = "http://home.example"\r
"""
WORK = Route("model_providers.work.base_url", "https://work.example/v1", None)
HOME = Route("model_providers.home.base_url", "http://home.example", None)


@pytest.fixture
def route(throwaway_home):
    folder = throwaway_home / ".codex"
    folder.mkdir()
    (folder / "config.toml").write_text(CONFIG)
    (folder / "small.config.toml").write_text('model_provider = "home"\nmodel_context_window = 100000')
    (folder / "torn.config.toml").write_text("model = ")
    return lambda line: route_of(line.split(), lambda: "https://usual.example")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("exec hello", WORK),
        ("exec -- -cmodel_provider=home --oss", WORK),
        ("exec -c model_provider=home", HOME),
        ('--config=model_provider="home"', HOME),
        ("-p small", HOME._replace(window=90_000)),
        ("-cmodel_provider=work --profile=small", WORK._replace(window=90_000)),
        ("-p small -c model_auto_compact_token_limit=70000", HOME._replace(window=70_000)),
        ("-c model_context_window=1000000", WORK),
        ("-c model_provider=openai", Route("openai_base_url", "https://usual.example", None)),
        (
            "-c model_provider=openai -c openai_base_url=http://a.example",
            Route("openai_base_url", "http://a.example", None),
        ),
    ],
)
def test_upstream_is_where_codex_would_have_gone(route, line, expected):
    assert route(line) == expected


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--oss", "--oss"),
        ("--remote=ws://a", "--remote"),
        ("-c model_provider=none", "no address"),
        ("-p torn", "TOML"),
    ],
)
def test_what_cannot_go_through_the_proxy_is_refused(route, line, cause):
    with pytest.raises(InvalidInput, match=cause):
        route(line)


def test_flags_of_a_closed_session_are_refused(sandbox):
    assert "Only --preset" in sandbox.run("better-compact", "codex", "--dry-run", "--run", check=False).stderr


@pytest.mark.host
def test_built_in_provider_stays_within_its_window(codex, server):
    codex.configure(window=50_000)
    task = codex.long_task(100_000, step_tokens=5_000)
    provider = ["-c", "model_provider=openai", "-c", f"openai_base_url={server.url}/v1"]

    result = codex.sandbox.run(*RUN, "exec", *provider, "Read every part.", env={"CODEX_API_KEY": "dummy"})

    assert result.stdout == "Done.\n"
    assert re.search(r"^Better Compact: Saved about", result.stderr, re.MULTILINE)
    assert_stayed_within_window(server, task)


@pytest.mark.host
@pytest.mark.parametrize("stop", [lambda pid: os.killpg(pid, signal.SIGINT), lambda pid: os.kill(pid, signal.SIGTERM)])
def test_interruption_leaves_nothing_running(codex, server, stop):
    server.script = in_order(Hang())
    wrapper = codex.sandbox.start(*RUN, "exec", "Hold on.", stderr=subprocess.PIPE)
    wait_until(lambda: server.requests, 90)
    children = psutil.Process(wrapper.pid).children()

    stop(wrapper.pid)

    assert b"Traceback" not in wrapper.communicate(timeout=60)[1]
    assert wrapper.returncode != 0
    assert [child.is_running() for child in children] == [False, False]


@pytest.mark.host
def test_terminal_goes_through_the_proxy(codex, server):
    server.script = in_order(Reply("Through it."), Reply("Twice."))
    terminal = codex.sandbox.terminal(*RUN)
    terminal.wait_for(codex.ready_text)

    for answer in ("Through it.", "Twice."):
        terminal.submit("Hello.")
        terminal.wait_for(answer)
    terminal.submit("/quit")

    terminal.wait_for("Better Compact: Saved about")
