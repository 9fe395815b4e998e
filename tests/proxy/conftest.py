import pytest

from support.proxy import RunningProxy, ThreadedProxy


@pytest.fixture
def start(sandbox, server, monkeypatch):
    """Starts a proxy before the scripted server. Its window is 10,000 tokens unless the test says otherwise."""
    threaded = []

    def start(*flags, window=10_000, upstream=None, env=None, own_process=False):
        flags = upstream or server.url, *(["--window", window] if window else []), *flags
        if own_process:
            return RunningProxy(sandbox, *flags, env=env)
        for name, value in (env or {}).items():
            monkeypatch.setenv(name, value)
        threaded.append(ThreadedProxy(*flags))
        return threaded[-1]

    for name in ("HOME", "BETTER_COMPACT_HOME"):
        monkeypatch.setenv(name, sandbox.env[name])
    monkeypatch.chdir(sandbox.project)
    yield start
    for proxy in threaded:
        proxy.stop()
