"""Lines that the host builds from our plugin's text. They can carry no mark, but the host stamps them as a hook's."""

import re
from dataclasses import replace

from better_compact.formats.base import Message
from better_compact.history.parts import NOTICE_OPENING, NOTICE_TOPIC, RECORD_OPENING, Kind, Part

_CARRIED = re.compile(
    r"\[Claude Code's own (event|prompt|record|reminder|skill|system) text, not typed by the user\]\n"
)


def is_rebuilt(entry: Message) -> bool:
    is_made_up_reply = entry["type"] == "assistant" and entry.get("madeBy") == "other"
    return entry.get("rowSource") == "hook" or (is_made_up_reply and not entry.get("isApiErrorMessage"))


def carried(kind: Kind, text: str) -> str:
    """What was an attachment or a hidden line, as the text of a user line that still says what it is."""
    is_labelled = text.startswith(RECORD_OPENING) or _CARRIED.match(text)
    return text if is_labelled else f"[Claude Code's own {kind} text, not typed by the user]\n{text}"


def in_its_old_role(part: Part) -> Part:
    if part.text.startswith(NOTICE_OPENING):
        return replace(part, kind=Kind.REMINDER, name=NOTICE_TOPIC)
    if part.text.startswith(RECORD_OPENING):
        return replace(part, kind=Kind.RECORD)
    label = _CARRIED.match(part.text)
    return replace(part, kind=Kind(label[1])) if label else part
