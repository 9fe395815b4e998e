"""What the shim of pi and Oh My Pi sends, and what it gets back."""

from collections.abc import Sequence
from typing import Any, Literal, TypedDict

from msgspec import field

from better_compact.hosts.bridge.protocol import Event, PatchChanges
from better_compact.hosts.settings_dialog import Row


class Model(Event):
    api: str | None = None
    provider: str | None = None
    id: str | None = None
    context_window: int | None = None
    prompt_cache: dict[str, float | None] | None = None
    """Seconds that the `short` and the `long` cache last."""

    @property
    def key(self) -> str:
        return f"{self.provider or ''}/{self.id or ''}"

    @property
    def window(self) -> int | None:
        return self.context_window if (self.context_window or 0) > 0 else None


class Reserve(Event):
    reserve_tokens: float | None = None


class NativeCompaction(Reserve):
    """The host's own settings. Only pi has overrides, and only Oh My Pi has thresholds."""

    enabled: bool | None = None
    model_overrides: dict[str, Reserve] | None = None
    threshold_tokens: float | None = None
    threshold_percent: float | None = None


class CacheEntry(Event):
    """A reply, or pi's record of a refresh of the cache, without its content."""

    timestamp: float | str | None = None
    role: str | None = None
    kind: str | None = None
    provider: str | None = None
    model: str | None = None
    stop_reason: str | None = None


class Facts(Event):
    """Every call carries these."""

    session: str
    project: str
    agent_dir: str
    now: float
    """Milliseconds on the host's clock, which also stamps its messages."""
    model: Model = field(default_factory=Model)
    trusted: bool = False
    printing: bool = False
    compaction: NativeCompaction | None = None
    retention: str | None = None
    entries: list[CacheEntry] = []  # noqa: RUF012
    instructions: str | None = None
    oauth: bool = False
    """Whether the model is reached through a login, and not with a key."""
    speed: str | None = None
    """The service tier that the last request asked for."""
    server: str | None = None
    fixed: list[Any] = []  # noqa: RUF012
    """Oh My Pi's system prompt and tools, which are not among its messages."""
    private: bool = False
    """Whether Oh My Pi masks secrets, which a call of ours would bypass."""
    repeats: bool = True
    """Whether the shim can send the last request again."""
    expanded: bool = False
    """Whether the shim has put back the messages that one of our entries covers."""
    refusal: str | None = None
    """What the provider said of this model's last request, if that failed."""
    reason: str | None = None
    """Why the host compacts, if it does."""


class Idle(Event):
    moment: Literal["message", "opened", "waiting"]
    busy: bool = False


class Command(Event):
    name: str
    arguments: str = ""
    busy: bool = False


class Save(Event):
    name: str
    value: str


class HostCompaction(Event):
    reason: str
    will_retry: bool = False
    unchanged: dict[str, Any] = {}  # noqa: RUF012
    """pi's entry for a compaction that keeps every message."""
    earlier: dict[str, Any] = {}  # noqa: RUF012
    """Oh My Pi's latest compaction of its own."""


class Hooks(Event):
    owner: str | None = None


class Answer(TypedDict, total=False):
    status: str | None
    """The status line while a plan is active."""
    meter: str | None
    """The status line while none is."""
    redraw: float | None
    warnings: Sequence[str]
    text: str
    queued: bool
    """Whether a cut waits for the next request."""
    patches: PatchChanges
    answer: dict[str, Any]
    """What the shim returns from the host's `session_before_compact`."""
    entry: dict[str, object] | None
    """What Oh My Pi is to append to its session."""


class IdleAnswer(TypedDict):
    compact: bool
    wait: float | None


class SettingsAnswer(TypedDict):
    rows: list[Row]
    text: str


class HooksAnswer(TypedDict):
    owner: str
    answers: bool
    prunes: bool
