"""What the plugin tells Python, and what it gets back. Times on the wire are milliseconds."""

from typing import Any, Literal, TypedDict

from msgspec import Struct

from better_compact.hosts.claude_code.rows import Row

PROTOCOL = 3

Cause = Literal["trigger", "cold", "pays", "mode", "undo"]
"""Why the plugin starts a compaction. It hands that name back as the compaction's trigger."""


class Category(Struct):
    name: str
    tokens: int


class LastRequest(Struct, rename="camel"):
    """The one that this process sent last for a conversation, and can repeat for a hand-over note."""

    reply: str
    """The uuid of its answer's last line."""
    sent_at: float


class Event(Struct, tag_field="method", rename="camel", kw_only=True):
    """How the session stands. The window and the threshold are the main conversation's, even for a subagent."""

    session: str
    project: str
    model: str
    window: int
    file: str = ""
    agent_id: str | None = None
    """The subagent whose conversation is meant."""
    tokens: int | None = None
    """What the last request held. The host has no count from a compaction until the next reply."""
    threshold: int | None = None
    categories: tuple[Category, ...] = ()
    cache_expires_at: float | None = None
    """The host's own reckoning, which starts with this process's first reply."""
    ran_on: str | None = None
    """The model of this process's latest answered turn in this session."""
    last_request: LastRequest | None = None
    is_subscription: bool = False
    is_classified: bool = False
    """Whether auto permission mode's classifier reads the conversation."""


class Watch(Event, tag="watch", kw_only=True):
    """The session waits for the person."""

    status: str = "idle"


class BeforeMessage(Event, tag="message", kw_only=True):
    busy: bool = False
    """Whether subagents are at work."""


class BeforeStep(Event, tag="step", kw_only=True):
    pause_ms: float = 0
    """How long ago the last request went out."""
    calls: tuple[str, ...] = ()
    """The ids of the calls that have just been answered."""


class Compact(Event, tag="compact", kw_only=True):
    rows: list[Row]
    trigger: str
    """The host's own word, or a `Cause`."""
    instructions: str = ""
    is_idle: bool = False
    """Whether no turn is running."""
    is_alone: bool = False
    """Whether the host's own compaction is left out, and so restores nothing."""
    answers: dict[str, Any] = {}
    """What the host's model said to the requests of earlier rounds."""


class Archive(Event, tag="archive", kw_only=True):
    """The host's own summary is about to run."""

    rows: list[Row]


class Command(Event, tag="command", kw_only=True):
    name: str
    args: str = ""
    is_guarded: bool = False


class Offer(Event, tag="offer", kw_only=True):
    prompt: str


class Rewind(Event, tag="rewind", kw_only=True):
    """The person wants the prompts back that our cuts keep out of /rewind."""


class RefusedEdit(Event, tag="refused-edit", kw_only=True):
    """The host has refused an edit, since it takes the file for unread."""

    path: str


class End(Event, tag="end", kw_only=True):
    """A session that the host does not save is over."""


class CheckFiles(Event, tag="files", kw_only=True):
    """A file that the model saw before a cut may have changed."""

    cut_after: float = 0
    """When this process's last cut began."""


AnyEvent = (
    CheckFiles | End | Watch | BeforeMessage | BeforeStep | Compact | Archive | Command | Offer | Rewind | RefusedEdit
)


class Answer(TypedDict, total=False):
    warnings: list[str]
    """The person is told each of these once."""
    error: str
    offers: bool
    """Whether the settings ask for offers after prompts."""
    protocol: int
    isUnsaved: bool
    """Whether the plugin must tell of the session's end, so that its archive is erased."""


class Due(Answer, total=False):
    """Either a compaction to start, or how long the plugin need not ask again."""

    compact: Cause
    askAt: float
    """When a timer asks again."""
    quietUntil: float
    """A message that comes earlier needs no question. Without this field, no message does."""
    limit: int
    pauseMs: float
    """Above `limit` tokens, or after such a pause, the next request waits for a new answer."""
    askAbove: int
    askAfter: int
    """Above that size, or after that many steps, a new answer is asked for beside the next request."""
    rewindHint: str


class Compacted(Answer, total=False):
    """What stands in the conversation's place, or a reason to skip, or requests for the host's model."""

    record: str
    """What takes the place of the host's summary."""
    rows: list[Row]
    isSheltered: bool
    """Whether the rows hold the conversation, so that they can stand without `record`."""
    standing: list[str]
    pointer: str
    """It stands in for each text of `standing` that the host restores a second time."""
    lists: list[str]
    """The plugin stores each in a row that the model never reads."""
    tokensAfter: int
    text: str
    skip: str
    requests: list[dict[str, Any]]
    atOnce: int


class Text(Answer, total=False):
    text: str
    note: str
    """The model reads this, and the person does not."""
    compact: Cause
    """The compaction that carries the command out."""


class FileNews(Answer, total=False):
    notes: list[str]
    """The model reads these."""
    stamps: dict[str, int]
    """For each file to watch, when it was saved."""


class Verdict(Answer):
    isSo: bool
