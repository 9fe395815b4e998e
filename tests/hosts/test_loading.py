"""`doctor` on each real host. `make hosts-latest` runs these on the newest releases too."""

import os
from unittest import mock

import pytest

from better_compact.hosts import host_named
from better_compact.hosts.doctor import diagnose, try_loading
from support.hosts import ClaudeCode, Codex, Omp, OpenCode, OpenCode2, Pi
from support.hosts.hermes import Hermes
from support.sandbox import IS_LATEST

pytestmark = pytest.mark.host
KINDS = {
    ClaudeCode: ("claude-code", ".claude/skills/better-compact/hooks/index.mjs"),
    Pi: ("pi", ".pi/agent/extensions/better-compact-pi/index.mjs"),
    Omp: ("omp", None),
    OpenCode: ("opencode", ".config/opencode/better-compact/server.mjs"),
    OpenCode2: ("opencode", ".config/opencode/better-compact/server.mjs"),
    Codex: ("codex", ".codex/config.toml"),
    Hermes: ("hermes", ".hermes/plugins/better-compact/__init__.py"),
}
"""Each host's name, and a file without which it loads nothing. Oh My Pi would say nothing until the time is up."""


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.program)
def test_the_plugin_is_seen_to_load_with_no_request_and_a_broken_one_is_not(kind, sandbox, server, monkeypatch):
    name, needed = KINDS[kind]
    host, program = host_named(name), str(kind(sandbox, server).executable)
    version = "1.0.0" if kind is OpenCode else "99.0.0"
    sandbox.ours("install", name)
    monkeypatch.chdir(sandbox.project)

    with mock.patch.dict(os.environ, {**sandbox.env, "PWD": str(sandbox.project)}, clear=True):
        findings = [*diagnose(host), try_loading(host, program, version)]
        assert not [finding for finding in findings if finding.remedy]
        assert host.is_installed() and ("the tested version" in findings[0].text or IS_LATEST)
        assert not host.session_files(sandbox.project) and not server.requests
        if needed:
            (sandbox.home / needed).write_text("")
            assert "could not be shown" in try_loading(host, program, version).text
