"""A conversation as immutable items, whatever format it came in.

A format finds parts in each native message. `assembly` joins them into items and steps, which form a `History`.
They are `Struct`s since a long history makes tens of thousands, and a frozen dataclass takes ten times as long to make.
"""

from collections.abc import Callable, Iterator, Mapping
from enum import StrEnum
from hashlib import blake2b
from typing import Any, NamedTuple

from msgspec import Struct

from better_compact.core.actions import Action
from better_compact.core.markup import NOTICE_TOPIC, attachment_mark
from better_compact.core.refs import ref_of
from better_compact.core.text import lazy, readable, to_bytes, words_in
from better_compact.core.tokens import ATTACHMENT_TOKENS, BLOCK_TOKENS, estimate_tokens

_NO_ACTION = Action()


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


OWN_COMMAND = "the output of the user's own command"
"""The name of such an event. As a part's subject, it says that the person made the call that follows."""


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
    subject: str = ""
    """The skill or the attached file that its own text names. Such a file's content is the next part."""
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
    is_ours: bool = False
    """A field of the host's marks it as a record or a notice of ours. Its wording never does."""
    our_share: str = ""
    """What we wrote of a text that stands in the place of the host's summary."""
    is_report: bool = False
    """It is a subagent's report that came as an event."""
    instructs: bool = False
    """It is a reminder that holds rules or the person's words."""
    typed: str = ""
    """What the person typed of a result, by the host's own mark."""
    added: tuple[str, ...] = ()
    """Pieces of a prompt that read like a host's. They leave only when the window leaves no other way."""
    remark: str = ""
    """What the agent says to the person in it, where a provider sends that as reasoning."""
    signature: str = ""
    """The provider's, on reasoning. Claude's names the model, whatever a gateway calls that."""
    stable_text: str | None = None
    """What plans are matched by, where a host gives the same message with more text at some times than at others."""

    @lazy
    def content(self) -> str:
        """All of it as plain text: what the archive holds and `recall` returns."""
        if self.kind is Kind.CALL:
            return f"{self.name}\n{readable(self.arguments)}"
        marks = [attachment_mark(attachment.media_type, attachment.ref) for attachment in self.attachments]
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
        if self.kind is Kind.SYSTEM:
            # No plan touches instructions, so one holds when their date changes.
            return b"system\n"
        ref = self.ref if self.part.stable_text is None else ref_of(to_bytes(self.part.stable_text))
        return f"{self.kind} {self.reply} {ref}\n".encode()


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
    known_digests: dict[int, str]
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

    @lazy
    def notice(self) -> str:
        """What the last cut has left in a history that was rewritten. Empty in any other."""
        return next((item.part.text for item in reversed(self.items) if item.part.name == NOTICE_TOPIC), "")

    def digest(self, stop: int) -> str:
        """The content hash of the first `stop` items."""
        if stop not in self.known_digests:
            fingerprints = b"".join(item.fingerprint for item in self.items[:stop])
            self.known_digests[stop] = blake2b(fingerprints, digest_size=16).hexdigest()
        return self.known_digests[stop]

    def digests(self) -> Iterator[str]:
        """The hash of every prefix, shortest first."""
        prefix = blake2b(digest_size=16)
        for item in self.items:
            prefix.update(item.fingerprint)
            yield prefix.hexdigest()
