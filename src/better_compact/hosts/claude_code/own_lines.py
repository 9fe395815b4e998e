"""Makes the lines that we add to a session, and knows them again. Text is never trusted to say that it is ours."""

import re
from hashlib import blake2b
from typing import Any

from better_compact.core.history import Kind, Part
from better_compact.core.markup import NOTICE_OPENING, RECORD_OPENING
from better_compact.core.text import to_bytes
from better_compact.errors import InvalidInput
from better_compact.formats import Message, authorship

_SETTING = ("isSidechain", "agentId", "timestamp", "userType", "entrypoint", "cwd", "sessionId", "version", "gitBranch")
MARK = "betterCompact"
MARK_VERSION = 1
NOTICE, RECORD, STUB, BOUNDARY, SUMMARY = "notice", "record", "stub", "boundary", "summary"
_CARRIED = re.compile(rf"\[Claude Code's own ({'|'.join(Kind)}) text, not typed by the user\]\n")


def entry_beside(beside: Message, kind: str, seed: str) -> Message:
    """The fields that every line has, for a new one in the place of `beside`."""
    return {
        "parentUuid": beside.get("parentUuid"),
        "type": kind,
        "uuid": uuid_from(f"{beside.get('uuid')} {seed}"),
        **{key: beside[key] for key in _SETTING if key in beside},
    }


def uuid_from(seed: str) -> str:
    """The same for the same seed, so that a replayed plan gives the same lines."""
    digits = blake2b(to_bytes(seed), digest_size=15).hexdigest()
    return f"{digits[:8]}-{digits[8:12]}-4{digits[12:15]}-8{digits[15:18]}-{digits[18:]}"


def mark_of(entry: Message) -> dict[str, Any]:
    """`role` says what the line is, and `usage` what the provider reported before we corrected the meter."""
    if MARK not in entry:
        return {}
    mark: dict[str, Any] = entry[MARK]
    if mark["version"] > MARK_VERSION:
        raise InvalidInput("This session was compacted by a later release. Upgrade Better Compact.")
    return mark


def marked(entry: Message, **facts: Any) -> Message:
    return {**entry, MARK: {**mark_of(entry), "version": MARK_VERSION, **facts}}


def is_rebuilt(entry: Message) -> bool:
    """Whether the host built the line from our plugin's text. It can carry no mark, but is stamped as a hook's."""
    is_made_up_reply = entry["type"] == "assistant" and entry.get("madeBy") == "other"
    return entry.get("rowSource") == "hook" or (is_made_up_reply and not entry.get("isApiErrorMessage"))


def carried(kind: Kind, text: str) -> str:
    """What was an attachment or a hidden line, as the text of a user line that still says what it is."""
    is_labelled = text.startswith(RECORD_OPENING) or _CARRIED.match(text)
    return text if is_labelled else f"[Claude Code's own {kind} text, not typed by the user]\n{text}"


def unlabelled(text: str) -> str:
    label = _CARRIED.match(text)
    return text[label.end() :] if label else text


def in_its_old_role(part: Part) -> Part:
    if part.text.startswith(RECORD_OPENING):
        return authorship.ours(part, is_notice=part.text.startswith(NOTICE_OPENING))
    label = _CARRIED.match(part.text)
    return authorship.from_host(part, Kind(label[1])) if label else part
