import gc
import os
import re
import shutil
import tempfile

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis.internal.conjecture import providers

from support.hosts import ClaudeCode, Codex, Omp, OpenCode, OpenCode2, Pi
from support.model_server import ModelServer
from support.sandbox import NO_TELEMETRY, Sandbox

# Hypothesis mixes in constants from the modules imported so far, which would tie the examples to the order of tests.
providers.is_local_module_file = lambda path: False
settings.register_profile(
    "quick",
    max_examples=50,
    derandomize=True,
    deadline=None,
    database=None,
    # Shrinking a failed session takes minutes.
    phases=[Phase.explicit, Phase.generate],
    suppress_health_check=[HealthCheck.too_slow],
)
settings.register_profile("thorough", settings.get_profile("quick"), max_examples=2_000, phases=list(Phase))
settings.load_profile("quick")

HOSTS = {"claude_code": ClaudeCode, "pi": Pi, "omp": Omp, "opencode": OpenCode, "codex": Codex}
OUTSIDE_SETTINGS = re.compile(
    r"^(CLAUDE|ANTHROPIC_|OPENAI_|GEMINI_|CODEX_|OPENCODE|PI_|OMP_|XDG_|AWS_|TMUX|BETTER_COMPACT_(?!REQUIRE_HOSTS))"
    r"|_(API_KEY|TOKEN|SECRET|PROXY)$",
    re.IGNORECASE,
)


IN_MEMORY, ROOM_NEEDED = "/dev/shm", 4 << 30


def pytest_configure():
    # Each worker imports every framework, and the collector would walk them again and again.
    gc.set_threshold(100_000)
    # The store flushes every write, and on a journaled disk that takes a third of a test's time.
    is_usable = os.access(IN_MEMORY, os.W_OK) and not os.statvfs(IN_MEMORY).f_flag & os.ST_NOEXEC
    if is_usable and shutil.disk_usage(IN_MEMORY).free > ROOM_NEEDED and "TMPDIR" not in os.environ:
        tempfile.tempdir = IN_MEMORY


def pytest_xdist_auto_num_workers():
    """Tests of hosts spend part of their time waiting."""
    return os.cpu_count() + 2


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("host") and not item.get_closest_marker("essential"):
            item.add_marker("extended")


def pytest_collection_finish():
    # What was imported lives to the end, so no collection need walk it.
    gc.freeze()


def pytest_addoption(parser):
    parser.addoption("--update-snapshots", action="store_true", help="write tests/snapshots/stored afresh")


def pytest_terminal_summary(terminalreporter):
    skipped = terminalreporter.stats.get("skipped", [])
    hosts = sum("host" in report.keywords for report in skipped)
    others = {report.longrepr[2].removeprefix("Skipped: ") for report in skipped if "host" not in report.keywords}
    if hosts:
        terminalreporter.line(f"{hosts} tests of real hosts were skipped: `make hosts` installs them.")
    if others:
        terminalreporter.line(f"Also skipped: {'; '.join(sorted(others))}")


@pytest.fixture(autouse=True)
def throwaway_home(tmp_path_factory):
    """Keeps every test away from the real home, its agents' folders and their keys."""
    home = tmp_path_factory.mktemp("home")
    # Not the monkeypatch fixture, which a test could undo.
    with pytest.MonkeyPatch.context() as patch:
        for name in list(filter(OUTSIDE_SETTINGS.search, os.environ)):
            patch.delenv(name)
        for name, value in NO_TELEMETRY.items():
            patch.setenv(name, value)
        patch.setenv("HOME", str(home))
        patch.setenv("USERPROFILE", str(home))
        patch.setenv("BETTER_COMPACT_HOME", str(home / ".better-compact"))
        yield home


@pytest.fixture
def server():
    with ModelServer() as server:
        yield server


@pytest.fixture
def sandbox():
    with Sandbox() as sandbox:
        yield sandbox


@pytest.fixture(params=HOSTS)
def host(request, server, sandbox):
    """Each host in turn. Narrow it with `parametrize("host", [...], indirect=True)`."""
    return HOSTS[request.param](sandbox, server)


@pytest.fixture
def claude_code(server, sandbox):
    return ClaudeCode(sandbox, server)


@pytest.fixture
def pi(server, sandbox):
    return Pi(sandbox, server)


@pytest.fixture
def omp(server, sandbox):
    return Omp(sandbox, server)


@pytest.fixture
def opencode(server, sandbox):
    return OpenCode(sandbox, server)


@pytest.fixture
def opencode2(server, sandbox):
    return OpenCode2(sandbox, server)


@pytest.fixture
def codex(server, sandbox):
    return Codex(sandbox, server)
