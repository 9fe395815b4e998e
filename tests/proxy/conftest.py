import pytest

from support.proxy import RunningProxy


@pytest.fixture
def start(sandbox, server):
    """Starts a proxy before the scripted server. Its window is 10,000 tokens unless the test says otherwise."""

    def start(*flags, window=10_000, upstream=None, **options):
        sized = ["--window", window] if window else []
        return RunningProxy(sandbox, upstream or server.url, *sized, *flags, **options)

    return start
