"""What the command line and the proxy need to know of each host."""

import glob
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from better_compact.core.host_state import HostState
from better_compact.errors import InvalidInput
from better_compact.registry import HOSTS, part_of
from better_compact.store.leases import Lease

if TYPE_CHECKING:
    from better_compact.files.rewriting import FileOptions
    from better_compact.store.folder import FolderStore


class Finding(NamedTuple):
    """One thing that `doctor` looked at."""

    text: str
    remedy: str = ""
    """What to do about it. Empty where nothing is wrong."""


class LoadTrial(NamedTuple):
    """A run of a host that loads its plugins, calls no model and stores no session. Its input stays open."""

    arguments: list[str]
    sign: str
    """A pattern that its output or its log matches only once our plugin has loaded."""
    refusal: str = ""
    """One that shows that the sign will not come. Its group, if it has one, says why."""
    question: str = ""
    environment: Mapping[str, str] = {}


class ProxyClient(NamedTuple):
    """All that the proxy takes from a request's headers. No credential is."""

    format: str
    session: str = ""
    """What it calls its session, if anything. Subagents may share their parent's name."""
    recall_hint: str = HostState.recall_hint
    threshold: Callable[[str | None, int], int | None] = lambda model, window: None
    """Where it would start its own compaction, given the model and a stated window, or 0."""
    lease: Callable[[str], Lease | None] = lambda conversation: None
    """Where it runs on this machine, this ties a conversation's archive to what it keeps of the session itself."""


class Host(ABC):
    name: ClassVar[str]
    title: ClassVar[str]
    program: ClassVar[str]
    """Its command, which answers `--version`."""
    tested_version: ClassVar[str]
    older_tested_versions: ClassVar[tuple[str, ...]] = ()
    """One for each earlier major version that is still served."""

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

    def load_trial(self, version: str, log: Path) -> LoadTrial | None:
        """How to see that an untested version loads the plugin. The host may be told to write to `log`."""
        return None

    def last_written(self, session_file: Path) -> float:
        return session_file.stat().st_mtime

    def session_folders(self) -> list[Path]:
        """Where every project's session files lie, at any depth. `gc` looks there for refs that are still in use."""
        return []

    def session_named(self, session: str) -> Path | None:
        """Where it keeps the session with this whole id."""
        if "/" in session:
            return None
        files = (path for folder in self.session_folders() for path in folder.rglob(f"*{glob.escape(session)}*.jsonl"))
        return max(files, key=self.last_written, default=None)

    def compact_closed(self, store: "FolderStore", path: Path, options: "FileOptions") -> None:
        """Compact what `session_named` gave, so that the host resumes it without us."""
        from better_compact.files.rewriting import compact_file

        compact_file(store, path, options)

    def has_deleted(self, path: Path) -> bool:
        """For `DATABASE/SESSION-ID`: whether that is its database, and surely no longer has the session."""
        return False

    def proxy_client(self, format: str, headers: Mapping[str, str]) -> ProxyClient | None:
        """If this host sent the request, which is in that provider's format."""
        return None

    def mcp_session(self, meta: Mapping[str, Any]) -> str | None:
        """If this host made the call of an MCP tool, and names its session."""
        return None


def host_named(name: str) -> Host:
    if name not in HOSTS:
        raise InvalidInput(f"Unknown host {name!r}. Use one of: {', '.join(HOSTS)}.")
    host: Host = part_of(name, "HOST")
    return host


def all_hosts() -> list[Host]:
    return list(map(host_named, HOSTS))


def project_sessions(project: Path) -> list[Path]:
    """The files of this project's sessions on any host, newest first. Never empty."""
    files = {file: host.last_written(file) for host in all_hosts() for file in host.session_files(project)}
    if not files:
        raise InvalidInput(f"No session was found for {project}. Run this in a project's folder, or name a file.")
    return sorted(files, key=files.__getitem__, reverse=True)


def session_folders() -> list[Path]:
    return [folder for host in all_hosts() for folder in host.session_folders()]
