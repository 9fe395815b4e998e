"""The installed plugin in this process, for what the real Hermes does only after asking a provider's own server."""

import io
import runpy
import sys
from types import SimpleNamespace
from unittest import mock

import pytest

from better_compact.hosts.bridge.child import Mirrors
from better_compact.hosts.bridge.peer import Peer
from better_compact.hosts.bridge.protocol import Request
from better_compact.hosts.hermes.child import Service
from better_compact.hosts.hermes.format import hermes_format
from better_compact.hosts.hermes.host import HOST
from better_compact.store.folder import FolderStore


@pytest.fixture
def plugin(throwaway_home, monkeypatch):
    monkeypatch.delenv("HERMES_HOME", raising=False)
    HOST.install()
    for name in ("agent.context_compressor", "gateway.session_context", "hermes_cli.config", "hermes_constants"):
        monkeypatch.setitem(sys.modules, name, mock.Mock(ContextCompressor=object))
    return SimpleNamespace(**runpy.run_path(throwaway_home / ".hermes/plugins/better-compact/__init__.py"))


def test_last_request_is_not_repeated_after_a_change_of_model(plugin):
    plugin.child.ask = lambda *_, **__: {}
    agent = mock.Mock(session_id="s", model="first", api_mode="chat_completions")
    plugin.on_request({"model": "first", "messages": []}, "s", agent.model, agent.api_mode)

    agent.model, agent.api_mode = "second", "codex_responses"

    answer = plugin._repeat({"session": "s", "patches": {}, "seconds": 1, "progress": ""})
    assert "the model has changed" in answer["error"] and agent.mock_calls == []


@pytest.mark.parametrize("has_login", [True, False])
def test_claude_login_is_weighed_as_a_subscription(plugin, tmp_path, has_login):
    methods = Service(Mirrors(FolderStore(), hermes_format("anthropic"), Peer(io.BytesIO()))).methods()
    plugin.child.ask = lambda method, session, **params: methods[method](
        Request({"session": session, "home": str(tmp_path), **params})
    )
    agent = mock.Mock(session_id="s", provider="anthropic", api_mode="anthropic_messages")
    agent._is_anthropic_oauth = has_login

    plugin.on_request({"messages": [{"role": "user", "content": "Hi"}]}, "s", "claude-opus-4-6", agent.api_mode)

    assert ("(a subscription)" in plugin.child.ask("command", "s", words="status")["text"]) == has_login
