"""The package and every plugin have one version."""

from importlib.metadata import version

import pytest

from better_compact import __version__
from support.sandbox import NO_HOSTS


@pytest.mark.parametrize(
    ("name", "manifest"),
    [
        ("claude-code", "plugin.json"),
        ("pi", "package.json"),
        ("omp", "package.json"),
        ("opencode", "installed.mjs"),
        ("hermes", "plugin.yaml"),
    ],
)
def test_an_installed_plugin_has_the_packages_version(sandbox, name, manifest):
    sandbox.ours("install", name, env=NO_HOSTS)
    [path] = sandbox.home.rglob(manifest)
    assert f"version: {__version__}" in path.read_text().replace('"', "")
    assert sandbox.ours("--version").stdout.split()[-1] == __version__ == version("better-compact")
