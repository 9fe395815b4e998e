"""The demo, in the checkout and as people install it."""

import shutil
import sys
import sysconfig
from itertools import pairwise

import pytest

from better_compact.demo import write_session
from better_compact.files.reading import read_session
from support.closed import cli
from support.sandbox import REPO


def assert_it_ran(output):
    before, after = output.split("2. After a cut")
    assert "Read invoices.py" in before and "Read invoices.py" not in after
    assert all("Tax is now rounded half up" in part for part in (before, after))
    assert "[Archive record of" in after and "better-compact recall bc:" in after and output.count(": yes") == 3


def test_it_compacts_recalls_and_restores_and_leaves_nothing(throwaway_home):
    assert_it_ran(cli("demo").output)
    assert not list(throwaway_home.iterdir())


def test_its_session_is_always_the_same_and_has_idle_gaps(tmp_path):
    first, second = (write_session(tmp_path / name) for name in ("first", "second"))
    assert first.read_bytes() == second.read_bytes()
    file = read_session(first)
    times = list(map(file.time_of, file.messages))
    assert times == sorted(times) and sum(late - early > 300 for early, late in pairwise(times)) == 3


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_it_runs_when_installed_outside_the_checkout(sandbox, route):
    """With no network: the package is built and installed afresh, and its dependencies are this interpreter's."""
    pytest.importorskip("hatchling")
    source, target = sandbox.root / "source", sandbox.root / "installed"
    shutil.copytree(REPO / "src", source / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(REPO / name, source)
    pip = (sys.executable, "-m", "pip", "--disable-pip-version-check")
    offline = ("--no-index", "--no-deps", "--no-build-isolation")
    if route == "wheel":
        sandbox.run(*pip, "wheel", *offline, "--wheel-dir", sandbox.root, source)
        (package,) = sandbox.root.glob("*.whl")
    else:
        git = ("git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid")
        for step in (("init", "-q"), ("add", "."), ("commit", "-qm", "All")):
            sandbox.run(*git, *step, cwd=source)
        package = f"git+{source.as_uri()}"
    sandbox.run(*pip, "install", *offline, "--target", target, package)
    shutil.rmtree(source)
    # Without `site`, the checkout that the environment points to cannot be imported.
    env = {"PYTHONPATH": f"{target}:{sysconfig.get_path('purelib')}"}
    assert_it_ran(sandbox.run(sys.executable, "-S", target / "bin" / "better-compact", "demo", env=env).stdout)
