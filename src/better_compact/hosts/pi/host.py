"""pi and Oh My Pi load whatever lies in their `extensions` folder, so installing edits none of their settings."""

import json
import os
from abc import abstractmethod
from pathlib import Path
from typing import ClassVar

from better_compact import __version__
from better_compact.files.source import entry_of
from better_compact.hosts import Finding, Host, LoadTrial
from better_compact.hosts.bridge.installation import Shim
from better_compact.hosts.commands import COMMANDS
from better_compact.hosts.pi.entries import header_of
from better_compact.settings import SettingsSource
from better_compact.settings.files import pi_files
from better_compact.store.projects import is_same_folder

RECALL_TOOL = "better_compact_recall"
"""Oh My Pi's memory, and some of pi's extensions, have a `recall` of their own."""
_HEADER_BYTES = 1 << 16


def spelling(command: str) -> str:
    return {"compact": "/better-compact", "status": "/better-compact-report"}.get(command, f"/better-compact-{command}")


def shim_of(host: str, folder: Path) -> Shim:
    manifest = {
        "name": f"better-compact-{host}",
        "private": True,
        "version": __version__,
        "type": "module",
        host: {"extensions": ["./index.mjs"]},
    }
    commands = [
        {"name": name, "typed": spelling(name).removeprefix("/"), "about": command.about, "choices": command.choices}
        for name, command in COMMANDS.items()
    ]
    return Shim(
        f"better_compact.hosts.{host}.child",
        folder,
        constants={"recallName": RECALL_TOOL, "commands": commands},
        generated={"package.json": json.dumps(manifest, indent=2) + "\n"},
        shared=Path(__file__).with_name("shared_shim"),
    )


class PiFamilyHost(Host):
    shim: ClassVar[Shim]
    reads_project_settings: ClassVar[bool]

    @property
    @abstractmethod
    def usual_agent_dir(self) -> Path: ...

    @property
    def agent_dir(self) -> Path:
        moved = os.environ.get("PI_CODING_AGENT_DIR")
        return Path(moved).expanduser().absolute() if moved else self.usual_agent_dir

    @property
    def folder(self) -> Path:
        # The variable above can give both hosts one folder.
        return self.agent_dir / "extensions" / f"better-compact-{self.name}"

    def install(self) -> list[str]:
        if not self.shim.install(self.folder):
            return [f"Better Compact is already installed for {self.title}, in {self.folder}."]
        return [
            f"Installed Better Compact for {self.title} in {self.folder}.",
            f"It runs when {self.title} next starts.",
        ]

    def uninstall(self) -> list[str]:
        if not self.shim.uninstall(self.folder):
            return [f"Better Compact is not installed for {self.title}."]
        return [f"Removed Better Compact from {self.title}. Archives and settings stay."]

    def is_installed(self) -> bool:
        return self.shim.is_installed(self.folder)

    def check(self) -> list[Finding]:
        loaded = SettingsSource(pi_files(self.agent_dir, Path.cwd() if self.reads_project_settings else None)).load()
        return [
            *self.shim.check(self.folder, self.name),
            *(Finding(f"Settings come from {path}.") for path in loaded.files),
            *(Finding(problem, "Correct that file.") for problem in loaded.problems),
        ]

    def session_folders(self) -> list[Path]:
        moved = os.environ.get("PI_CODING_AGENT_SESSION_DIR")
        return [self.agent_dir / "sessions", *([Path(moved).expanduser()] if moved else [])]

    def load_trial(self, version: str, log: Path) -> LoadTrial:
        """The shim sets its status once Python has answered it."""
        refusal = r'"message": ?"Better Compact: (.*?)(?:, so it runs|")'
        return LoadTrial(["--mode", "rpc", "--no-session"], sign='"statusKey": ?"better-compact', refusal=refusal)

    def session_files(self, project: Path) -> list[Path]:
        """By the folder in each header, since the hosts have named their own folders in several ways."""
        files = (
            path for root in self.session_folders() for depth in ("*", "*/*") for path in root.glob(f"{depth}.jsonl")
        )
        found = (path for path in files if _is_of_project(path, project))
        return sorted(found, key=os.path.getmtime, reverse=True)


def _is_of_project(path: Path, project: Path) -> bool:
    try:
        with path.open("rb") as file:
            header = header_of([entry_of(file.readline(_HEADER_BYTES)) for _ in range(2)])
        return header is not None and is_same_folder(header["cwd"], project)
    except (OSError, KeyError, TypeError, ValueError, RecursionError):
        return False


class Pi(PiFamilyHost):
    name = title = program = "pi"
    tested_version = "1.10.0"
    shim = shim_of("pi", Path(__file__).with_name("shim"))
    reads_project_settings = True

    @property
    def usual_agent_dir(self) -> Path:
        return Path.home() / ".pi" / "agent"


HOST = Pi()
