"""Events, commands and installation for each program that we serve."""

from importlib import import_module
from typing import TYPE_CHECKING

from better_compact.errors import InvalidInput

if TYPE_CHECKING:
    from better_compact.hosts.base import Host

NAMES = ("claude-code", "pi", "omp", "opencode", "codex")


def host_named(name: str) -> "Host":
    if name not in NAMES:
        raise InvalidInput(f"Unknown host {name!r}. Use one of: {', '.join(NAMES)}.")
    host: Host = import_module(f"{__name__}.{name.replace('-', '_')}.host").HOST
    return host
