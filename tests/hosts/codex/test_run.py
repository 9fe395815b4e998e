import json
import os
import re
import signal
import subprocess
from base64 import urlsafe_b64encode
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import psutil
import pytest

from better_compact import Compactor, InvalidInput
from better_compact.hosts.codex.run import Route, Routing, route_of
from support.model_server import Hang, Reply, in_order
from support.proxy import reachable_from
from support.reading_task import assert_stayed_within_window
from support.repeats import assert_handed_over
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
    return lambda line: route_of(line.split(), lambda: "https://usual.example", pytest.fail)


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


CHATGPT = "https://chatgpt.com/backend-api/codex"


@pytest.mark.parametrize(
    "arguments", [[], ["-c", "model_provider=own", "-c", f"model_providers.own.base_url={CHATGPT}"]]
)
def test_workspace_is_sent_to_its_own_origin(arguments):
    route = route_of(arguments, lambda: CHATGPT, lambda _: Routing("https://eu.example", "NO_CONSTRAINT"))
    assert route.upstream == "https://eu.example/backend-api/codex"


@pytest.mark.host
@pytest.mark.parametrize(
    ("override", "said", "tunnels"),
    [
        ("NO_CONSTRAINT", "No answer from https://eu.example/backend-api/codex", ["eu.example:443"]),
        ("us", "residency (us)", []),
        ("unheard of", "did not say", []),
    ],
)
def test_workspace_with_data_residency_goes_to_its_origin_or_nowhere(codex, override, said, tunnels):
    asked = []
    account = {"id": "a", "workspace_backend_origin": "https://eu.example", "account_routing_override": override}

    class Backend(BaseHTTPRequestHandler):
        """ChatGPT's account service, and a network proxy that lets nothing through."""

        def do_CONNECT(self):
            asked.append(self.path)
            self.send_error(403)

        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"accounts": [account]} if "accounts/check" in self.path else {}).encode())

        def log_message(self, *_):
            pass

    claims = {"email": "a@example.com", "https://api.openai.com/auth": {"chatgpt_account_id": "a"}}
    token = f"e30.{urlsafe_b64encode(json.dumps(claims).encode()).decode().rstrip('=')}.dummy"
    tokens = {"id_token": token, "access_token": token, "refresh_token": "dummy", "account_id": "a"}
    login = {"tokens": tokens, "last_refresh": datetime.now(UTC).isoformat()}
    codex.sandbox.write(codex.config_dir / "auth.json", login)
    with ThreadingHTTPServer(("127.0.0.1", 0), Backend) as backend:
        Thread(target=backend.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{backend.server_port}"
        flags = ["-c", "model_provider=openai", "-c", f"chatgpt_base_url={url}/backend-api"]
        network = {"HTTPS_PROXY": url, "NO_PROXY": "127.0.0.1"}
        wrapper = codex.sandbox.start(*RUN, "exec", *flags, "Hello.", env=network, stderr=subprocess.PIPE)
        wait_until(lambda: wrapper.poll() is not None or asked.count("eu.example:443") > 1, 90)
        wrapper.terminate()
        words = wrapper.communicate(timeout=60)[1].decode()
        backend.shutdown()

    assert said in words
    assert sorted(set(asked) - {"chatgpt.com:443"}) == tunnels


def test_flags_of_a_closed_session_are_refused(sandbox):
    assert "Only --preset" in sandbox.ours("codex", "--dry-run", "--run", check=False).stderr


@pytest.mark.host
@pytest.mark.essential
def test_built_in_provider_stays_within_its_window(codex, server):
    codex.configure(window=45_000)
    task = codex.long_task(90_000, step_tokens=5_000)
    provider = ["-c", "model_provider=openai", "-c", f"openai_base_url={server.url}/v1"]

    result = codex.sandbox.run(*RUN, "exec", *provider, "Read every part.", env={"CODEX_API_KEY": "dummy"})

    assert result.stdout == "Done.\n"
    assert re.search(r"^Better Compact: Saved about", result.stderr, re.MULTILINE)
    assert_stayed_within_window(server, task)
    assert_handed_over(server)
    assert result.stderr.count("Better Compact: the model is writing") == len(server.note_requests)
    assert "Scripted hand-over" not in result.stderr + codex.session_files()[0].read_text()
    last, home = server.agent_requests[-1], codex.sandbox.state
    assert "Read every part." in last.user_texts and task.facts[0] not in last.text
    assert all(fact in reachable_from(last.text, home) for fact in task.facts)
    assert Compactor(home=home).search(task.facts[0], session=last.headers["thread-id"])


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
