"""What OpenCode's plugin sends, and what it gets back."""

from collections.abc import Sequence
from typing import Any, TypedDict

from better_compact.hosts.bridge.protocol import Event, PatchChanges
from better_compact.hosts.settings_dialog import Row


class Limit(Event):
    context: float | None = None
    input: float | None = None
    output: float | None = None


class ModelFacts(Event):
    provider: str | None = None
    id: str | None = None
    name: str | None = None
    sdk: str | None = None
    limit: Limit | None = None
    variant: str | None = None
    variants: list[str] | None = None
    cache_ttl: str | None = None
    speed: str | None = None


class Project(Event):
    project: str


class Facts(Project):
    """Every call about a session carries these."""

    version: int = 1
    parent: str | None = None
    model: ModelFacts | None = None
    reserved: int | None = None
    busy: bool = False
    repeated_at: float | None = None
    """When version 2 last sent the history outside a turn, as it does to keep the cache warm."""
    errors: list[str] = []  # noqa: RUF012
    """Those of this model's failed requests in version 2, which leaves their replies out of a request."""
    refusal: str | None = None
    """What the provider said of this model's last request, if that failed. Version 2 tells no plugin."""
    delta: Any = None


class Replay(Event):
    summarizing: bool = False


class Command(Event):
    arguments: str


class Messages(Event):
    messages: list[Any]


class Outline(Event):
    outline: list[Any]
    revert: dict[str, Any] | None = None


class Sessions(Event):
    sessions: list[dict[str, Any]]


class Save(Project):
    name: str
    text: str


class Answer(TypedDict, total=False):
    text: str
    """The answer to a command."""
    notice: str
    warnings: Sequence[str]
    log: dict[str, Any] | None
    patches: PatchChanges
    hide_recall: bool
    variants: dict[str, str | None]
    """The model's variant for each effort of a summary."""
    goes_first: bool
    """Whether OpenCode's own compaction is to wait until we have seen the request."""
    wait: float | None
    due: bool
    """Whether `idle` wants to be called again with the history."""
    messages: list[Any]


class Dialog(TypedDict):
    rows: list[Row]
    warnings: Sequence[str]
