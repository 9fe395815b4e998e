"""The list of hosts. All of a host lies in its folder, and each part of it is imported on use."""

from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec
from typing import Any

HOSTS = {
    "claude-code": "better_compact.hosts.claude_code",
    "pi": "better_compact.hosts.pi",
    "omp": "better_compact.hosts.omp",
    "opencode": "better_compact.hosts.opencode",
    "codex": "better_compact.hosts.codex",
    "hermes": "better_compact.hosts.hermes",
}

_MODULES = {"HOST": "host", "USAGE": "usage", "FORMAT": "format", "FILE_TYPE": "files", "command": "cli"}
"""What a host may offer, and in which module of its folder. Only `HOST` is required."""


def hosts_offering(part: str) -> Iterator[str]:
    return (name for name, folder in HOSTS.items() if find_spec(f"{folder}.{_MODULES[part]}"))


def part_of(host: str, part: str) -> Any:
    return getattr(import_module(f"{HOSTS[host]}.{_MODULES[part]}"), part)
