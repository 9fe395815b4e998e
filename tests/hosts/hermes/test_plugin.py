"""The installed plugin in this process, for what the real Hermes does only after asking a provider's own server."""

import runpy
import sys
from types import SimpleNamespace
from unittest import mock

from better_compact.hosts.hermes.host import HOST


def test_last_request_is_not_repeated_after_a_change_of_model(throwaway_home, monkeypatch):
    monkeypatch.delenv("HERMES_HOME", raising=False)
    HOST.install()
    for name in ("agent.context_compressor", "gateway.session_context", "hermes_cli.config", "hermes_constants"):
        monkeypatch.setitem(sys.modules, name, mock.Mock(ContextCompressor=object))
    plugin = SimpleNamespace(**runpy.run_path(throwaway_home / ".hermes/plugins/better-compact/__init__.py"))
    plugin.child.ask = lambda *_, **__: {}
    agent = mock.Mock(session_id="s", model="first", api_mode="chat_completions")
    plugin.on_request({"model": "first", "messages": []}, "s", agent.model, agent.api_mode)

    agent.model, agent.api_mode = "second", "codex_responses"

    answer = plugin._repeat({"session": "s", "patches": {}, "seconds": 1, "progress": ""})
    assert "the model has changed" in answer["error"] and agent.mock_calls == []
