"""What every host has in common."""

import os
import time
from abc import ABC, abstractmethod
from pathlib import Path
from subprocess import CompletedProcess
from typing import Any, ClassVar, Self

import pytest

from support.model_server import LongTask, ModelServer, Tools
from support.sandbox import HOSTS_BIN, Sandbox, Terminal

DEFAULT_WINDOW = 200_000
MAX_OUTPUT = 8_000


def require(is_present: object, reason: str) -> None:
    """Skip the test when a program is absent, or fail it where all of them are meant to be there."""
    if not is_present:
        (pytest.fail if os.environ.get("BETTER_COMPACT_REQUIRE_HOSTS") == "1" else pytest.skip)(reason)


class Host(ABC):
    program: ClassVar[str]
    tools: ClassVar[Tools]
    ready_text: ClassVar[str]
    """On the screen once the terminal UI takes input."""

    def __init__(self, sandbox: Sandbox, server: ModelServer):
        self.executable = HOSTS_BIN / self.program
        require(self.executable.exists(), f"{self.program} is not installed: run scripts/install-hosts")
        self.sandbox, self.server = sandbox, server
        # Hosts put the date in their prompts, so each test runs early in a day that it cannot outlast.
        sandbox.env.setdefault("TZ", f"Etc/GMT{(time.gmtime().tm_hour + 10) % 24 - 12:+}")
        self.configure()

    def configure(self, *, window: int = DEFAULT_WINDOW, url: str | None = None, **options: Any) -> Self:
        """Write the host's settings afresh, and give the server the same window. `url` is for a proxy in between."""
        self.server.window = window
        self._write_settings(url or self.server.url, window, **options)
        return self

    def run(self, *arguments: str | Path, **options: Any) -> CompletedProcess[str]:
        """Run the host with just these arguments. `options` go to `Sandbox.run`."""
        return self.sandbox.run(self.executable, *arguments, **options)

    def prompt(self, text: str, *flags: str | Path, resume: bool = False, **options: Any) -> CompletedProcess[str]:
        """Run one prompt without a terminal. `resume` continues the latest session."""
        return self.run(*self._prompt_arguments(text, flags, resume), **options)

    def terminal(self, *flags: str | Path, **options: Any) -> Terminal:
        """Open the terminal UI, and wait until it takes input."""
        require(self.sandbox.run("sh", "-c", "command -v tmux", check=False).stdout, "tmux is not installed")
        terminal = self.sandbox.terminal(self.executable, *flags, **options)
        terminal.wait_for(self.ready_text)
        return terminal

    def long_task(self, tokens: int, **options: Any) -> LongTask:
        """Make a `LongTask` in this host's tools the server's script."""
        self.server.script = task = LongTask(self.tools, self.sandbox.project, tokens, **options)
        return task

    def _sessions_under(self, folder: Path, pattern: str) -> list[Path]:
        return sorted(folder.glob(pattern), key=lambda path: path.stat().st_mtime_ns)

    @abstractmethod
    def _write_settings(self, url: str, window: int) -> None: ...

    @abstractmethod
    def _prompt_arguments(self, text: str, flags: tuple[str | Path, ...], resume: bool) -> list[str | Path]: ...
