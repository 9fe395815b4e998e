"""The pieces that a format finds in one native message."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

from better_compact.history.lazy import lazy
from better_compact.history.names import names_in
from better_compact.history.text import readable, ref_of, strings_in, to_bytes, words_in
from better_compact.history.tokens import ATTACHMENT_TOKENS, BLOCK_TOKENS, estimate_tokens

NOTICE_TOPIC = "better-compact"
"""The topic of a reminder that is our own archive notice, left in a file by an earlier compaction."""
RECORD_OPENING = "[Archive record"
NOTICE_OPENING = f"{RECORD_OPENING} from Better Compact"
"""How our own notes start. Stored sessions are recognized by these words, so they may not change."""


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

    @property
    def ref(self) -> str:
        return ref_of(to_bytes(f"{self.media_type};{self.data}"))


@dataclass(frozen=True, eq=False)
class Part:
    kind: Kind
    slot: Any = None
    """Where it sits in its native message. Only the format looks inside."""
    text: str = ""
    attachments: tuple[Attachment, ...] = ()
    call_id: str = ""
    name: str = ""
    """A call's tool, or a reminder's topic."""
    arguments: Mapping[str, Any] = field(default_factory=dict)
    failed: bool = False
    pinned: bool = False
    """Stays as it is, and so does the presence of its step."""
    bound: bool = False
    """May leave only together with its whole step."""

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
    def names(self) -> frozenset[str]:
        return names_in("\n".join(strings_in(self.arguments)) if self.kind is Kind.CALL else self.text)

    @lazy
    def argument_tokens(self) -> Mapping[str, int]:
        # One more for the key and its punctuation.
        return {key: estimate_tokens("\n".join(words_in(value))) + 1 for key, value in self.arguments.items()}

    @lazy
    def tokens(self) -> int:
        if self.kind is Kind.CALL:
            return BLOCK_TOKENS + 1 + len(self.name) // 5 + sum(self.argument_tokens.values())
        return BLOCK_TOKENS + estimate_tokens(self.text) + sum(attachment.tokens for attachment in self.attachments)
