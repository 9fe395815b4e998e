"""Looks across all hosts."""

from pathlib import Path

from better_compact.errors import InvalidInput
from better_compact.hosts import NAMES, host_named


def project_sessions(project: Path) -> list[Path]:
    """The files of this project's sessions on any host, newest first. Never empty."""
    hosts = map(host_named, NAMES)
    files = {file: host.last_written(file) for host in hosts for file in host.session_files(project)}
    if not files:
        raise InvalidInput(f"No session was found for {project}. Run this in a project's folder, or name a file.")
    return sorted(files, key=files.__getitem__, reverse=True)


def session_folders() -> list[Path]:
    return [folder for name in NAMES for folder in host_named(name).session_folders()]
