import pytest


@pytest.fixture
def installed(opencode, sandbox):
    """The real OpenCode with a 70k window, and the plugin."""
    opencode.configure(window=70_000)
    sandbox.ours("install", "opencode")
    return opencode


@pytest.fixture
def use_settings(opencode, sandbox):
    return lambda **settings: sandbox.write(opencode.config_dir / "better-compact.json", settings)
