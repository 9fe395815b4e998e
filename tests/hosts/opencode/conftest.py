import pytest

from support.hosts import OpenCode, OpenCode2


@pytest.fixture(params=[OpenCode, OpenCode2], ids=lambda kind: kind.program)
def installed(request, sandbox, server):
    """Each real OpenCode with a 70k window, and the plugin."""
    opencode = request.param(sandbox, server).configure(window=70_000)
    sandbox.ours("install", "opencode")
    return opencode
