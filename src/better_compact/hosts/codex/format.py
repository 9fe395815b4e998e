"""Codex's history: items of the Responses API, bare or in the lines of a rollout, and what Codex adds to them."""

from collections.abc import Sequence

from msgspec.structs import replace

from better_compact.core.actions import Action
from better_compact.core.history import Kind, Part
from better_compact.core.layout import Answer, Change, Note
from better_compact.core.rules import Rule
from better_compact.formats import Format, Message, Patches, authorship, blocks
from better_compact.formats.openai_responses import FORMAT as RESPONSES
from better_compact.formats.openai_responses import keep_updates_apart
from better_compact.hosts.codex.code_mode import interpret_script, is_script, script_has_failed

ITEM_LINE = "response_item"
OWN_NOTE = "better_compact"
"""A key of a line as we read it, never of a stored one. Its value is `NOTICE` or `RECORD`."""
NOTICE, RECORD = "notice", "record"
RECALL_HINT = (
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
_REPORT_OPENING = "Message Type: FINAL_ANSWER\n"


class CodexFormat(Format):
    name = "codex"
    joins_replies = True
    rules = Rule.CALLS_ARE_ANSWERED

    def parts(self, message: Message) -> Sequence[Part]:
        if "payload" in message and message["type"] != ITEM_LINE:
            return ()
        item = message.get("payload", message)
        if item.get("type") == "agent_message" and (report := _report_parts(item)):
            return report
        parts = RESPONSES.parts(item)
        if own := message.get(OWN_NOTE):
            return [authorship.ours(part, is_notice=own == NOTICE) for part in parts]
        if item.get("role") == "user":
            return [_by_origin(part, item) for part in parts]
        if parts[0].kind is Kind.RESULT and script_has_failed(parts[0].text):
            return [replace(parts[0], failed=True)]
        return parts

    def rewrite(self, message: Message, changes: Sequence[tuple[Part, Change]]) -> Message:
        item = RESPONSES.rewrite(message.get("payload", message), changes)
        gone = {part.slot for part, change in changes if change.remove}
        if gone and (origins := item.get(_ORIGINS)):
            lists = {key: origins[key] for key in _PER_BLOCK if origins.get(key)}
            kept = {key: [each for at, each in enumerate(old) if at not in gone] for key, old in lists.items()}
            item[_ORIGINS] = origins | kept
        return _holding(message, item)

    def note(self, note: Note, beside: Message) -> Message:
        item = RESPONSES.note(note, beside)
        line = {"type": ITEM_LINE, "payload": item, OWN_NOTE: NOTICE if note.is_notice else RECORD}
        return line if "payload" in beside else item

    def answer(self, answer: Answer, call: Message) -> Message:
        item = RESPONSES.answer(answer, call.get("payload", call))
        return {"type": ITEM_LINE, "payload": item} if "payload" in call else item

    def finish(self, messages: Sequence[Message], patches: Patches) -> None:
        keep_updates_apart(messages, patches, _item_in, _holding)

    def interpret(self, call: Part, result: Part | None) -> Action:
        return interpret_script(call, result) if is_script(call) else super().interpret(call, result)


def _item_in(message: Message) -> Message | None:
    if "payload" not in message:
        return message
    return message["payload"] if message["type"] == ITEM_LINE else None


def _holding(message: Message, item: Message) -> Message:
    return {**message, "payload": item} if "payload" in message else item


def _by_origin(part: Part, item: Message) -> Part:
    """Newer releases record where each block came from. For older ones there is only its frame to go by."""
    if not part.text or part.kind is Kind.SYSTEM:
        return part
    origins = (item.get(_ORIGINS) or {}).get(_PER_BLOCK[0]) or ()
    kind = _KIND_OF_ORIGIN.get(origins[part.slot]) if part.slot < len(origins) else None
    part = authorship.prompt(part.text, part.slot)
    if kind is None:
        return authorship.by_marks(part, authorship.CODEX, is_untyped=True)
    return part if kind is Kind.PROMPT else authorship.from_host(part, kind)


def _report_parts(item: Message) -> list[Part]:
    """A subagent's last word. Other messages between agents can be orders, which stay."""
    content = blocks.blocks_of(item.get("content"))
    if len(content) != 1 or content[0].get("type") not in blocks.TEXT_TYPES:
        return []
    text = blocks.text_of(content[0])
    return [Part(Kind.EVENT, 0, text, is_report=True)] if text.startswith(_REPORT_OPENING) else []


FORMAT = CodexFormat()
