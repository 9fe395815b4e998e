"""What the command line and the proxy need to know of each host, and the commands that all hosts share."""

import re
import shutil
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any, ClassVar, NamedTuple

from better_compact.core.policy import LEAST_MAX_TOKENS, HostState
from better_compact.core.text import one_line
from better_compact.engine.session import Session
from better_compact.errors import BetterCompactError, InvalidInput
from better_compact.registry import HOSTS, part_of
from better_compact.settings import SettingsSource

_VERSION = re.compile(r"\d+\.\d+\.\d+")
_ANSWER_SECONDS = 30


class Finding(NamedTuple):
    """One thing that `doctor` looked at."""

    text: str
    remedy: str = ""
    """What to do about it. Empty where nothing is wrong."""


class ProxyClient(NamedTuple):
    """All that the proxy takes from a request's headers. No credential is."""

    format: str
    session: str = ""
    """What it calls its session, if anything. Subagents may share their parent's name."""
    way_back: str = HostState.way_back
    threshold: Callable[[str | None, int], int | None] = lambda model, window: None
    """Where it would start its own compaction, given the model and a stated window, or 0."""


class Host(ABC):
    name: ClassVar[str]
    title: ClassVar[str]
    program: ClassVar[str]
    """Its command, which answers `--version`."""
    tested_version: ClassVar[str]

    @abstractmethod
    def install(self) -> list[str]:
        """Idempotent, and leaves other settings alone. Returns lines for the person."""

    @abstractmethod
    def uninstall(self) -> list[str]:
        """Idempotent, and leaves archives and other settings alone. Returns lines for the person."""

    @abstractmethod
    def is_installed(self) -> bool:
        """Whether `install` has been run."""

    @abstractmethod
    def check(self) -> list[Finding]:
        """Whether the installed plugin loads and reaches Python, and which settings files apply here."""

    @abstractmethod
    def session_files(self, project: Path) -> list[Path]:
        """The files of this project's sessions, newest first. Empty for a host that keeps none."""

    def last_written(self, session_file: Path) -> float:
        return session_file.stat().st_mtime

    def session_folders(self) -> list[Path]:
        """Where every project's session files lie, at any depth. `gc` looks there for refs that are still in use."""
        return []

    def proxy_client(self, format: str, headers: Mapping[str, str]) -> ProxyClient | None:
        """If this host sent the request, which is in that provider's format."""
        return None

    def mcp_session(self, meta: Mapping[str, Any]) -> str | None:
        """If this host made the call of an MCP tool, and names its session."""
        return None


# Events, commands and installation for each program that we serve.


def host_named(name: str) -> Host:
    if name not in HOSTS:
        raise InvalidInput(f"Unknown host {name!r}. Use one of: {', '.join(HOSTS)}.")
    host: Host = part_of(name, "HOST")
    return host


def all_hosts() -> list[Host]:
    return list(map(host_named, HOSTS))


# Looks across all hosts.


def project_sessions(project: Path) -> list[Path]:
    """The files of this project's sessions on any host, newest first. Never empty."""
    files = {file: host.last_written(file) for host in all_hosts() for file in host.session_files(project)}
    if not files:
        raise InvalidInput(f"No session was found for {project}. Run this in a project's folder, or name a file.")
    return sorted(files, key=files.__getitem__, reverse=True)


def session_folders() -> list[Path]:
    return [folder for host in all_hosts() for folder in host.session_folders()]


# What `doctor` can tell of any host.


def diagnose(host: Host) -> list[Finding]:
    program = shutil.which(host.program)
    findings = [_version(host, program) if program else Finding(f"`{host.program}` is not on PATH")]
    try:
        if host.is_installed():
            findings += host.check()
        elif program:
            findings.append(Finding(f"Better Compact is not added; `better-compact install {host.name}` adds it"))
    except (BetterCompactError, OSError) as error:
        findings.append(Finding(str(error), f"Correct that, then run `better-compact install {host.name}`."))
    return findings


def _version(host: Host, program: str) -> Finding:
    answer = ask([program, "--version"], seconds=_ANSWER_SECONDS)
    found = None if answer.failed else _VERSION.search(answer.output)
    if not found:
        return Finding(f"{program} does not answer --version", f"Check that {host.title} starts, or install it again.")
    if found[0] == host.tested_version:
        return Finding(f"{program} is {found[0]}, the tested version")
    if _numbers(found[0]) > _numbers(host.tested_version):
        return Finding(f"{program} is {found[0]}, newer than the tested {host.tested_version}")
    return Finding(f"{program} is {found[0]}, older than the tested {host.tested_version}", f"Upgrade {host.title}.")


def _numbers(version: str) -> list[int]:
    return [int(part) for part in version.split(".")]


# How hosts start us, and how we ask a program a question.


class Answer(NamedTuple):
    output: str
    last_words: str
    """The end of what it complained of, or why it did not run."""
    failed: bool


def own_command(*arguments: str, module: str = "better_compact") -> list[str]:
    # Without -E and -P, a file in the person's project could stand in for one of our modules.
    return [sys.executable, "-E", "-P", "-m", module, *arguments]


def ask(command: list[str], question: str = "", seconds: float = 60) -> Answer:
    try:
        done = subprocess.run(
            command, input=question, capture_output=True, encoding="utf-8", errors="replace", timeout=seconds
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return Answer("", str(error), failed=True)
    return Answer(done.stdout.strip(), done.stderr.strip().rpartition("\n")[2], failed=done.returncode != 0)


# The commands that read the same in every host: the cap on the context, and pins.

_SIZE = re.compile(r"([0-9]{1,9}(?:\.[0-9]{1,3})?)([km]?)")
_UNITS = {"": 1, "k": 1_000, "m": 1_000_000}


def cap_in(text: str) -> int | None:
    """As people type it: 150000, 150,000, 150k or off."""
    given = re.sub(r"[,_\s]", "", text.lower())
    if given == "off":
        return None
    if size := _SIZE.fullmatch(given):
        return round(float(size[1]) * _UNITS[size[2]])
    raise InvalidInput(f"Give a number of tokens from {LEAST_MAX_TOKENS:,}, such as 150k, or off. Nothing was changed.")


def cap_text(cap: int | None) -> str:
    return f"{cap:,}" if cap else "off"


def max_tokens(source: SettingsSource, text: str) -> str:
    """With no `text`, says what the cap is."""
    done = "To change it, give a number of tokens, such as 150k, or off."
    if text.strip():
        cap = cap_in(text)
        done = f"Saved in {source.save('max_tokens', cap)}."
        if cap is None and (other := source.load().origins.get("max_tokens")):
            done += f" That cap is from {other.path}."
    return f"maxTokens is {cap_text(source.load().settings.max_tokens)}. {done}"


def pin(session: Session, text: str, *, keep: bool) -> str:
    """With no `text`, says what is pinned."""
    if not (name := name_in(text, session.record.project)):
        return f"{pins_text(session.record.pins)} Name a ref or a file to {'pin' if keep else 'unpin'} it."
    pinned = pins_text(session.pin(name, keep=keep))
    if not keep:
        return pinned
    if name.startswith("bc:"):
        return f"{pinned} Its text is in view from the next request on."
    return f"{pinned} What the agent has read or written of that file is kept at each cut from now on."


def name_in(text: str, project: str | None) -> str:
    """Hosts complete a file's name after an @, and quote one with spaces. Calls may name it from the project on."""
    name = text.strip().removeprefix("@").strip("\"'").removeprefix("./")
    with suppress(ValueError):
        return PurePath(name).relative_to(project).as_posix() if project else name
    return name


def pins_text(pins: tuple[str, ...]) -> str:
    return f"Pinned: {one_line(', '.join(pins), 1_000)}." if pins else "Nothing is pinned."
