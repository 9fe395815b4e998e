"""What Codex adds to the Responses API: context in the user's role, subagents' reports, and code mode."""

from collections.abc import Sequence
from dataclasses import replace

from better_compact.formats import blocks
from better_compact.formats.base import Format, Message
from better_compact.formats.codex import code_mode
from better_compact.formats.openai_responses import FORMAT as RESPONSES
from better_compact.history.actions import Action
from better_compact.history.parts import NOTICE_TOPIC, Kind, Part
from better_compact.plan.layout import Change, Note

ITEM_LINE = "response_item"
OWN_NOTE = "better_compact"
"""A key of a line as we read it, never of a stored one. Its value is `NOTICE` or `RECORD`."""
NOTICE, RECORD = "notice", "record"
WAY_BACK = (
    "call `recall` in the mcp__better_compact tool namespace if you have it, else run `better-compact recall REF` or "
    "`better-compact search TEXT`"
)
"""Codex shows the model only the namespace of an MCP server, and not its tools."""

_ORIGINS = "internal_chat_message_metadata_passthrough"
_PER_BLOCK = ("content_item_kinds", "content_item_metadata")
_KIND_OF_ORIGIN = {
    "user.text": Kind.PROMPT,
    "compaction.summary": Kind.RECORD,
    "skills.selected_skill_instructions": Kind.SKILL,
}
_KIND_OF_OPENING = {
    "# AGENTS.md instructions": Kind.REMINDER,
    "<user_instructions>": Kind.REMINDER,
    "<recommended_plugins>": Kind.REMINDER,
    "<turn_aborted>": Kind.EVENT,
    "Another language model started to solve this problem": Kind.RECORD,
}
_REPORT_OPENING = "Message Type: FINAL_ANSWER\n"


class CodexFormat(Format):
    name = "codex"
    joins_replies = True

    def parts(self, message: Message) -> Sequence[Part]:
        if "payload" in message and message["type"] != ITEM_LINE:
            return ()
        item = message.get("payload", message)
        if item.get("type") == "agent_message" and (report := _report_parts(item)):
            return report
        parts = RESPONSES.parts(item)
        if own := message.get(OWN_NOTE):
            kind, topic = (Kind.REMINDER, NOTICE_TOPIC) if own == NOTICE else (Kind.RECORD, "")
            return [replace(part, kind=kind, name=topic) for part in parts]
        if item.get("role") == "user":
            return [_by_origin(part, item) for part in parts]
        if parts[0].kind is Kind.RESULT and code_mode.has_failed(parts[0].text):
            return [replace(parts[0], failed=True)]
        return parts

    def rewrite(self, message: Message, changes: Sequence[tuple[Part, Change]]) -> Message:
        item = RESPONSES.rewrite(message.get("payload", message), changes)
        gone = {part.slot for part, change in changes if change.remove}
        if gone and (origins := item.get(_ORIGINS)):
            lists = {key: origins[key] for key in _PER_BLOCK if origins.get(key)}
            kept = {key: [each for at, each in enumerate(old) if at not in gone] for key, old in lists.items()}
            item[_ORIGINS] = origins | kept
        return {**message, "payload": item} if "payload" in message else item

    def note(self, note: Note, beside: Message) -> Message:
        item = RESPONSES.note(note, beside)
        line = {"type": ITEM_LINE, "payload": item, OWN_NOTE: NOTICE if note.is_notice else RECORD}
        return line if "payload" in beside else item

    def interpret(self, call: Part, result: Part | None) -> Action:
        return code_mode.interpret(call, result) if code_mode.is_script(call) else super().interpret(call, result)


def _by_origin(part: Part, item: Message) -> Part:
    """Newer releases record where each block came from. For older ones there is only its opening to go by."""
    if not part.text:
        return part
    origins = (item.get(_ORIGINS) or {}).get(_PER_BLOCK[0]) or ()
    kind = _KIND_OF_ORIGIN.get(origins[part.slot]) if part.slot < len(origins) else None
    kind = kind or next((kind for opening, kind in _KIND_OF_OPENING.items() if part.text.startswith(opening)), None)
    return replace(part, kind=kind) if kind else part


def _report_parts(item: Message) -> list[Part]:
    """A subagent's last word. Other messages between agents can be orders, which stay."""
    content = blocks.blocks_of(item.get("content"))
    if len(content) != 1 or content[0].get("type") not in blocks.TEXT_TYPES:
        return []
    text = blocks.text_of(content[0])
    return [Part(Kind.EVENT, 0, text)] if text.startswith(_REPORT_OPENING) else []


FORMAT = CodexFormat()
