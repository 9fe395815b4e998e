"""Tells what a person typed from what a host put in their mouth. In doubt, it was typed."""

import re
from typing import Any

from better_compact.history.parts import Kind, Part

_WRAPPED = re.compile(r"\s*<([\w-]+)[\s>]")
_TAGS = {
    "system-reminder": Kind.REMINDER,
    "environment_context": Kind.REMINDER,
    "local-command-caveat": Kind.REMINDER,
    "ide_opened_file": Kind.EVENT,
    "task-notification": Kind.EVENT,
    "subagent_notification": Kind.EVENT,
    "local-command-stdout": Kind.EVENT,
    "local-command-stderr": Kind.EVENT,
    "bash-stdout": Kind.EVENT,
}
_CLOSED_BY = {"bash-stdout": "bash-stderr"}
_SKILL_OPENINGS = ("Base directory for this skill: ", "<skill>\n<name>")
_TODO_REMINDER = re.compile(r"TodoWrite tool hasn't been used|task tools haven't been used")


def user_text_part(text: str, slot: Any) -> Part:
    if not text.strip():
        return Part(Kind.BLANK, slot)
    if text.startswith(_SKILL_OPENINGS) and "\nARGUMENTS:" not in text:
        return Part(Kind.SKILL, slot, text)
    opening = _WRAPPED.match(text)
    tag = opening[1] if opening else ""
    if tag not in _TAGS or not _is_one_element(text, tag):
        return Part(Kind.PROMPT, slot, text)
    return Part(_TAGS[tag], slot, text, name=_topic(tag, text))


def assistant_text_part(text: str, slot: Any) -> Part:
    return Part(Kind.SPEECH, slot, text) if text.strip() else Part(Kind.BLANK, slot)


def _is_one_element(text: str, tag: str) -> bool:
    """Typed words could stand after an element, or between two."""
    endings = (f"</{tag}>", f"</{_CLOSED_BY.get(tag, tag)}>")
    return text.rstrip().endswith(endings) and text.count(f"</{tag}>") == 1


def _topic(tag: str, text: str) -> str:
    """A reminder with no topic is superseded only by its own repetition."""
    return "todo" if tag == "system-reminder" and _TODO_REMINDER.search(text, 0, 200) else ""
