"""A conversation as immutable items, whatever format it came in.

A format finds parts in each native message. `assembly` joins them into items and steps, which form a `History`.
They are `Struct`s since a long history makes tens of thousands, and a frozen dataclass takes ten times as long to make.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from enum import Flag, StrEnum, auto
from hashlib import blake2b
from typing import Any, NamedTuple, Self

from msgspec import Struct
from msgspec.structs import replace

from better_compact.core.text import (
    ATTACHMENT_TOKENS,
    BLOCK_TOKENS,
    estimate_tokens,
    lazy,
    readable,
    ref_of,
    to_bytes,
    words_in,
)

WHOLE_FILE = range(1, sys.maxsize)

NOTICE_TOPIC = "better-compact"
"""The topic of a reminder that is our own archive notice, left in a file by an earlier compaction."""
RECORD_OPENING = "[Archive record"
NOTICE_OPENING = f"{RECORD_OPENING} from Better Compact"
"""How our own notes start. Stored sessions are recognized by these words, so they may not change."""


# What a tool call did, in terms that hold for every host.


class Verb(StrEnum):
    READ = "read"
    EDIT = "edit"
    SEARCH = "search"
    RUN = "run"
    TEST = "test"
    TODO = "todo"
    PLAN = "plan"
    SKILL = "skill"
    DELEGATE = "delegate"
    """Its result is a subagent's report."""
    REPLY = "reply"
    """Some agents end a turn with a call that holds their answer."""
    OTHER = "other"


class Read(NamedTuple):
    path: str
    lines: range | None
    """Lines the tool returned, which may be fewer than were asked for. None where that is not known."""

    def covers(self, older: Self) -> bool:
        if self.path != older.path or self.lines is None:
            return False
        wanted = older.lines or WHOLE_FILE
        return self.lines.start <= wanted.start and wanted.stop <= self.lines.stop


class FileEdit(NamedTuple):
    """A change to a file. With neither text, it is not known what the file became."""

    path: str
    old: str | None = None
    """None where the whole file was written."""
    new: str | None = None
    everywhere: bool = False
    lines: range | None = None
    """Where it names lines by number, those that the whole lines of `new` replace."""


class Action(Struct, frozen=True):
    verb: Verb = Verb.OTHER
    subject: str = ""
    """The path, command or pattern. For a todo, the task that it concerns, or nothing for the whole list."""
    reads: tuple[Read, ...] = ()
    changes: tuple[str, ...] = ()
    """Paths of the files written."""
    edits: tuple[FileEdit, ...] = ()
    """What was written, where that is known."""
    closes: bool = False
    """Whether it ends the task that `subject` names."""
    failed: bool = False
    """Whether its output says so, whatever the host's flag."""
    quotes_person: bool = False
    """Whether its result is the person's words: an answer to a question, or why they refused the call."""
    riders: tuple[str, ...] = ()
    """What a host tucked into the result: a message typed during the turn, or a folder's rules."""
    in_shell: bool = False
    """Whether its relative paths start from the folder in which earlier commands left the shell."""
    moves_to: str | None = None
    """Where it leaves that shell, if elsewhere."""

    @property
    def paths(self) -> tuple[str, ...]:
        """The files changed, then the files read."""
        return (*self.changes, *(read.path for read in self.reads))


_NO_ACTION = Action()


# The pieces that a format finds in one native message.


class Kind(StrEnum):
    SYSTEM = "system"
    """Instructions, tool declarations and anything not understood. Never touched."""
    PROMPT = "prompt"
    """What the person typed."""
    RECORD = "record"
    """The summary that an earlier compaction left."""
    REMINDER = "reminder"
    """Standing context from the host. Stays until a later one on its topic supersedes it."""
    SKILL = "skill"
    EVENT = "event"
    """Passing user-role content that nobody typed: a notification, a command's output, a picture."""
    SPEECH = "speech"
    REASONING = "reasoning"
    CALL = "call"
    RESULT = "result"
    BLANK = "blank"
    """A text block with no text, which providers refuse."""


ASSISTANT_KINDS = frozenset({Kind.SPEECH, Kind.REASONING, Kind.CALL})


class Attachment(NamedTuple):
    """Content that is not text: a picture, a document, encrypted reasoning."""

    media_type: str
    data: str
    """Base64, as it came."""
    tokens: int = ATTACHMENT_TOKENS
    pages: int = 1

    @property
    def ref(self) -> str:
        return ref_of(to_bytes(f"{self.media_type};{self.data}"))


class Part(Struct, frozen=True, eq=False, dict=True):
    kind: Kind
    slot: Any = None
    """Where it sits in its native message. Only the format looks inside."""
    text: str = ""
    attachments: tuple[Attachment, ...] = ()
    call_id: str = ""
    name: str = ""
    """A call's tool, a reminder's topic, a skill's name, or the name of a file that the person attached."""
    arguments: Mapping[str, Any] = {}
    failed: bool = False
    pinned: bool = False
    """Stays as it is, and so does the presence of its step."""
    bound: bool = False
    """May leave only together with its whole step."""
    served: bool = False
    """Traffic of a tool that the provider runs itself. It lies in a reply, and is not the assistant's words."""
    tie: str = ""
    """Parts with the same tie are one step, even across replies. The next one served closes it."""
    awaits: bool = False
    """Its result may come turns later, or out of our sight. Until then it stays, and no result is invented."""
    leads_reply: bool = False
    """Its message must be followed by a reply, or end the request."""
    checkpoint: bool = False
    """The provider's own compaction, which stands for all before it."""
    ignored: bool = False
    """It lies before a checkpoint, so it counts for nothing."""
    hashed_text: str | None = None
    """The content that version 1 found in it, where that differs."""
    hashed_as: Kind | None = None
    """The kind that version 1 took it for, where that differs. Stored plans are found by a hash that covers it."""

    @lazy
    def content(self) -> str:
        """All of it as plain text: what the archive holds and `recall` returns."""
        if self.kind is Kind.CALL:
            return f"{self.name}\n{readable(self.arguments)}"
        marks = [f"[{attachment.media_type} {attachment.ref}]" for attachment in self.attachments]
        return "\n".join([self.text, *marks] if self.text else marks)

    @lazy
    def ref(self) -> str:
        return ref_of(to_bytes(self.content))

    @lazy
    def tokens(self) -> int:
        if self.ignored:
            return 0
        if self.kind is Kind.CALL:
            # One more for each key's punctuation.
            arguments = estimate_tokens("\n".join(words_in(list(self.arguments.values())))) + len(self.arguments)
            return BLOCK_TOKENS + 1 + len(self.name) // 5 + arguments
        return BLOCK_TOKENS + estimate_tokens(self.text) + sum(attachment.tokens for attachment in self.attachments)


# Items, steps and the history that they form.


Interpreter = Callable[[Part, Part | None], Action]
"""Says what a call, with its result if any, did."""


class Place(NamedTuple):
    """A native message, and one of the parts that its format found in it."""

    message: int
    part: int


class Item(Struct, frozen=True, eq=False, dict=True, weakref=True):
    """One block of the conversation. A tool call and its result are one item."""

    part: Part
    place: Place
    step: int | None
    """The index of the first of the model's items that stay or leave with this one. None on the user's side."""
    interpret: Interpreter
    result: Part | None = None
    result_place: Place | None = None
    reply: int | None = None
    """The index of the first item of its model reply. It differs from `step` only around a provider's own tools."""

    @lazy
    def kind(self) -> Kind:
        return self.part.kind

    @property
    def failed(self) -> bool:
        return self.result is not None and (self.result.failed or self.action.failed)

    @property
    def is_tool_traffic(self) -> bool:
        return self.kind is Kind.CALL or self.part.served

    @property
    def body(self) -> Part:
        """The part whose text a stub replaces."""
        return self.result or self.part

    @lazy
    def action(self) -> Action:
        return self.interpret(self.part, self.result) if self.kind is Kind.CALL else _NO_ACTION

    @lazy
    def tokens(self) -> int:
        return self.part.tokens + (self.result.tokens if self.result else 0)

    @property
    def content(self) -> str:
        """The whole item as plain text. It always ends with the content of `body`."""
        if self.result is None:
            return self.part.content
        return f"{self.part.content}\n--- {'error' if self.result.failed else 'result'} ---\n{self.result.content}"

    @lazy
    def ref(self) -> str:
        return ref_of(to_bytes(self.content)) if self.result else self.part.ref

    @lazy
    def fingerprint(self) -> bytes:
        """Content and position within a reply, but no id or cache marker."""
        ref = self.ref if self.part.hashed_text is None else ref_of(to_bytes(self.part.hashed_text))
        return f"{self.part.hashed_as or self.kind} {self.reply} {ref}\n".encode()

    @lazy
    def loose_fingerprint(self) -> bytes:
        """No plan touches instructions, so one holds when their date changes."""
        return b"system\n" if self.kind is Kind.SYSTEM else self.fingerprint


class Flaws(NamedTuple):
    """What would make a provider refuse the history as it stands."""

    blanks: tuple[Place, ...] = ()
    orphans: tuple[int, ...] = ()
    """Items that are results whose call is gone."""
    unanswered: tuple[int, ...] = ()
    """Calls that the conversation went past without a result."""
    displaced: tuple[int, ...] = ()
    """Calls whose result does not directly follow their step."""
    repeated: tuple[int, ...] = ()
    """Calls whose id was used before."""
    stranded: tuple[int, ...] = ()
    """Items that must lead a reply, and do not."""
    late: tuple[tuple[int, int], ...] = ()
    """Calls that were left open, each with the item that is its result. A flaw only once one of the two is cut."""


class History(Struct, frozen=True, eq=False, dict=True):
    items: tuple[Item, ...]
    flaws: Flaws
    tokens: int
    known_digests: dict[tuple[int, bool], str]
    """A history that has only grown takes them over, so that a replay need not hash it again."""
    checkpoint: int = 0
    """The items before this index count for nothing."""
    thoughts: tuple[int, ...] = ()
    """The items from there on that are reasoning."""

    @lazy
    def steps(self) -> dict[int, list[int]]:
        """The items of each model reply, in order, under the index of the first."""
        steps: dict[int, list[int]] = {}
        for index, item in enumerate(self.items):
            if item.step is not None:
                steps.setdefault(item.step, []).append(index)
        return steps

    def digest(self, stop: int, *, exact: bool = False) -> str:
        """The content hash of the first `stop` items. An `exact` one, as version 1 stored, covers instructions too."""
        if (stop, exact) not in self.known_digests:
            marks = [item.fingerprint if exact else item.loose_fingerprint for item in self.items[:stop]]
            self.known_digests[stop, exact] = blake2b(b"".join(marks), digest_size=16).hexdigest()
        return self.known_digests[stop, exact]

    def digests(self) -> Iterator[str]:
        """Both hashes of every prefix, shortest first."""
        loose, exact = blake2b(digest_size=16), blake2b(digest_size=16)
        for item in self.items:
            loose.update(item.loose_fingerprint)
            exact.update(item.fingerprint)
            yield from (loose.hexdigest(), exact.hexdigest())


# What a request must obey beyond its format's shape. Rules that concern single parts are flags on `Part`.


class Rule(Flag):
    NONE = 0

    UNIQUE_CALL_IDS = auto()
    """A call id appears once in a request, and not just once in a reply."""
    RESULTS_FOLLOW_CALLS = auto()
    """Nothing stands between a reply and its results."""
    CALLS_ARE_ANSWERED = auto()
    """Each call that the conversation has gone past has a result."""

    REASONING_BINDS_PREFIX = auto()
    """Reasoning is refused once anything before it has changed. So it can always leave alone, in any dialect."""
    REASONING_STAYS_WITH_REPLY = auto()
    """Each reply that is sent needs its reasoning, even one with no call."""
    ROLES_ALTERNATE = auto()
    """No user message follows a tool's result, or another user message."""

    def applied_to(self, part: Part) -> Part:
        if part.kind is not Kind.REASONING or not self & _ON_REASONING:
            return part
        bound = Rule.REASONING_STAYS_WITH_REPLY in self
        return part if part.bound == bound else replace(part, bound=bound)


PAIRED_CALLS = Rule.RESULTS_FOLLOW_CALLS | Rule.CALLS_ARE_ANSWERED
_ON_REASONING = Rule.REASONING_BINDS_PREFIX | Rule.REASONING_STAYS_WITH_REPLY


class Payload(NamedTuple):
    """A limit on pictures and documents that a request has broken. Bytes are of base64."""

    media: str = ""
    """How the media types start that it concerns."""
    most: int | None = None
    """Pictures, or pages."""
    largest: int | None = None
    """The bytes of any one."""
    surplus: int = 0
    """Bytes that must go."""
    margin: int = 0
    """Bytes that should go beyond those."""
