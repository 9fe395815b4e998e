"""A throwaway home and project in which to run programs, with an environment built from nothing."""

import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, chdir, suppress
from pathlib import Path
from typing import Any, Self, TypeVar
from unittest import mock

from click.testing import CliRunner, Result

from better_compact.cli import main

REPO = Path(__file__).resolve().parents[2]
HOSTS_BIN = REPO / os.environ.get("BETTER_COMPACT_TEST_HOSTS", ".hosts") / "bin"
NO_TELEMETRY = {"OPENAI_AGENTS_DISABLE_TRACING": "1", "PYDANTIC_AI_NO_BANNER": "1", "DO_NOT_TRACK": "1"}
COMPILED_CODE = {
    "BUN_RUNTIME_TRANSPILER_CACHE_PATH": str(REPO / ".hosts" / "cache" / "bun"),
    "NODE_COMPILE_CACHE": str(REPO / ".hosts" / "cache" / "node"),
}
"""Both check it against its source. In each new home they would compile the hosts afresh."""
IS_LATEST = "BETTER_COMPACT_TEST_HOSTS" in os.environ
"""Whether the hosts are the newest releases, as under `make hosts-latest`."""
NO_HOSTS = {"PATH": str(Path(sys.executable).parent)}
"""Spares `doctor` the time that each host takes to start."""
SYSTEM_PATH = ("/usr/local/bin", "/usr/bin", "/bin")

T = TypeVar("T")
Env = Mapping[str, str] | None


def wait_until(condition: Callable[[], T], timeout: float = 30, describe: Callable[[], str] = str) -> T:
    """Return the first true value of `condition`, or fail."""
    deadline = time.monotonic() + timeout
    pause = 0.02
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"Still waiting after {timeout} s. {describe()}")
        time.sleep(pause := min(pause * 1.5, 0.25))
    return value


def invoke(*arguments: object, **options: Any) -> Result:
    """Our command line, in this process."""
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False, **options)


class Sandbox:
    """Leaving the `with` block ends what it started and deletes its files."""

    def __enter__(self) -> Self:
        self._cleanup = ExitStack()
        # A short path, since hosts and tmux put Unix sockets under it.
        directory = tempfile.TemporaryDirectory(prefix="bc-", ignore_cleanup_errors=True)
        self.root = Path(self._cleanup.enter_context(directory)).resolve()
        self.home, self.project = self.root / "home", self.root / "project"
        self.state = self.home / ".better-compact"
        for folder in (self.home, self.project, self.root / "tmp"):
            folder.mkdir()
        self.env = {
            "HOME": str(self.home),
            "BETTER_COMPACT_HOME": str(self.state),
            "TMPDIR": str(self.root / "tmp"),
            "PATH": os.pathsep.join([str(HOSTS_BIN), str(Path(sys.executable).parent), *SYSTEM_PATH]),
            "SHELL": "/bin/bash",
            "LANG": "C.UTF-8",
            "TERM": "xterm-256color",
            **NO_TELEMETRY,
            **COMPILED_CODE,
        }
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def write(self, path: Path, content: str | Mapping[str, Any]) -> Path:
        """Write text, or a mapping as JSON, making any missing folders."""
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content, indent=2))
        return path

    def start(self, *command: str | Path, env: Env = None, cwd: Path | None = None, **options: Any) -> subprocess.Popen:
        """Start a program in a process group of its own. `options` go to Popen."""
        process = self._spawn(command, env, cwd, **options)
        self._cleanup.callback(_end_group, process)
        return process

    def run(
        self,
        *command: str | Path,
        stdin: str = "",
        env: Env = None,
        cwd: Path | None = None,
        timeout: float = 120,
        check: bool = True,
    ) -> subprocess.CompletedProcess[str]:
        """Run a program to its end. A timeout, or with `check` a failure, fails the test and shows the output."""
        # Files rather than pipes, which a child left running would hold open.
        with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
            given.write(stdin.encode())
            given.seek(0)
            process = self._spawn(
                command, env, cwd, stdin=given if stdin else subprocess.DEVNULL, stdout=out, stderr=err
            )
            problem = None
            try:
                if process.wait(timeout) and check:
                    problem = f"exited with {process.returncode}"
            except subprocess.TimeoutExpired:
                problem = f"timed out after {timeout} s"
            finally:
                _end_group(process)
            out.seek(0)
            err.seek(0)
            stdout, stderr = out.read().decode(errors="replace"), err.read().decode(errors="replace")
        if problem:
            shown = shlex.join(map(str, command))[:500]
            raise AssertionError(f"{shown} {problem}\nstdout: {stdout[-4000:]}\nstderr: {stderr[-4000:]}")
        return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)

    def ours(self, *arguments: str | Path, env: Env = None, check: bool = True) -> subprocess.CompletedProcess[str]:
        """Our command as `run` would run it, but in this process. For tests that are not about its start."""
        full_env = {**self.env, "PWD": str(self.project), **(env or {})}
        # The C library would keep the zone for later tests.
        full_env.pop("TZ", None)
        with mock.patch.dict(os.environ, full_env, clear=True), chdir(self.project):
            result = invoke(*arguments)
        assert not (check and result.exit_code), result.output
        return subprocess.CompletedProcess(arguments, result.exit_code, result.stdout, result.stderr)

    def terminal(self, *command: str | Path, env: Env = None, columns: int = 160, rows: int = 50) -> "Terminal":
        """Start a program in a terminal, on a tmux server of its own."""
        socket = Path(tempfile.mkdtemp(dir=self.root)) / "tmux"
        # The screen outlives the program, so that a failure can show its last words.
        config = self.write(socket.with_suffix(".conf"), "set -g remain-on-exit on\nset -g status off\n")
        self.start("tmux", "-S", socket, "-f", config, "-u", "-D", env=env)
        wait_until(socket.exists)
        terminal = Terminal(self, socket)
        terminal.tmux("new-session", "-d", "-x", str(columns), "-y", str(rows), "env", *command, env=env)
        self._cleanup.callback(terminal.close)
        return terminal

    def _spawn(self, command: tuple[str | Path, ...], env: Env, cwd: Path | None, **options: Any) -> subprocess.Popen:
        cwd = cwd or self.project
        options.setdefault("stdin", subprocess.DEVNULL)
        full_env = {**self.env, "PWD": str(cwd), **(env or {})}
        return subprocess.Popen(command, cwd=cwd, env=full_env, start_new_session=True, **options)


def _kill_group(leader: int) -> None:
    # macOS gives PermissionError for a group of only zombies.
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def _end_group(process: subprocess.Popen) -> None:
    _kill_group(process.pid)
    process.wait()


class Terminal:
    def __init__(self, sandbox: Sandbox, socket: Path):
        self._sandbox, self._socket = sandbox, socket

    def tmux(self, *arguments: str | Path, env: Env = None) -> str:
        return self._sandbox.run("tmux", "-S", self._socket, "-u", *arguments, env=env, timeout=20).stdout

    def type(self, text: str) -> None:
        # tmux takes a final semicolon for the end of its own command.
        self.tmux("send-keys", "-l", "--", text[:-1] + r"\;" if text.endswith(";") else text)

    def press(self, *keys: str) -> None:
        """Keys by their tmux names, such as Enter, Escape, Down and C-c."""
        self.tmux("send-keys", *keys)

    def submit(self, text: str) -> None:
        self.type(text)
        # Hosts take an Enter that arrives with the text for part of a paste.
        time.sleep(0.5)
        self.press("Enter")

    def capture(self) -> str:
        """The screen and what has scrolled off it."""
        return self.tmux("capture-pane", "-p", "-J", "-S", "-")

    def wait_for(self, text: str, timeout: float = 60) -> str:
        def screen_with_text() -> str:
            screen = self.capture()
            return screen if text in screen else ""

        return wait_until(screen_with_text, timeout, lambda: f"No {text!r} on the screen:\n{self.capture()}")

    @property
    def has_exited(self) -> bool:
        return self.tmux("display-message", "-p", "#{pane_dead}").strip() == "1"

    def close(self) -> None:
        if not self.has_exited:
            _kill_group(int(self.tmux("display-message", "-p", "#{pane_pid}")))
