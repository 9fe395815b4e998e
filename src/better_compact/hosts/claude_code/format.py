"""The lines of a Claude Code session file: what the model sees of each, and how one is changed."""

import zlib
from collections.abc import Sequence

from msgspec.structs import replace

from better_compact.core.history import Kind, Part
from better_compact.core.layout import Change, Note
from better_compact.core.markup import RECORD_OPENING
from better_compact.core.text import to_bytes
from better_compact.formats import Format, Message, authorship, blocks, without
from better_compact.formats.anthropic import assistant_part, edit_block, user_part
from better_compact.formats.attachments import sealed_reasoning
from better_compact.hosts.claude_code import record
from better_compact.hosts.claude_code.attachments import attachment_parts, rendering_of, with_text
from better_compact.hosts.claude_code.own_lines import (
    NOTICE,
    RECORD,
    SUMMARY,
    entry_beside,
    in_its_old_role,
    is_rebuilt,
    mark_of,
    marked,
    unlabelled,
)
from better_compact.hosts.claude_code.record import (
    is_our_recall,
    part_of_our_recall,
    part_of_piece,
    quoted_in,
    requoted,
)

_UNTYPED = (Kind.EVENT, Kind.SKILL)


class ClaudeCodeFormat(Format):
    name = "claude-code"
    joins_replies = True

    def parts(self, message: Message) -> Sequence[Part]:
        kind = message["type"]
        try:
            return self._parts(message, kind)
        except (KeyError, TypeError, AttributeError):
            # One odd line must not keep a session from being compacted. It stays as it is, and so does its step.
            return [Part(Kind.SPEECH if kind == "assistant" else Kind.SYSTEM, pinned=True)]

    def _parts(self, message: Message, kind: str) -> Sequence[Part]:
        match kind:
            case "assistant" | "user" if is_our_recall(message):
                return [part_of_our_recall(message)]
            case "assistant" if not message.get("isApiErrorMessage"):
                content = blocks.blocks_of(message["message"]["content"])
                return [_reply_part(block, slot) for slot, block in enumerate(content)]
            case "user" if mark_of(message).get("role") == SUMMARY:
                return ()
            case "user" if (pieces := quoted_in(message)) is not None:
                return [part_of_piece(piece, slot) for slot, piece in enumerate(pieces)]
            case "user":
                content = blocks.blocks_of(message["message"]["content"])
                parts = [user_part(block, slot) for slot, block in enumerate(content)]
                return [_in_its_role(part, message) for part in _by_marks(parts, message)]
            case "attachment":
                return attachment_parts(message)
            case "system" if message.get("subtype") == "local_command" and not message.get("isDisplayOnly"):
                parts = [authorship.prompt(blocks.text_of(message, "content"), None)]
                return [_in_its_role(part, message) for part in _by_marks(parts, message)]
        return ()

    def rewrite(self, message: Message, changes: Sequence[tuple[Part, Change]]) -> Message:
        if message["type"] == "attachment":
            ((part, change),) = changes
            return with_text(message, part, change.text or "")
        if (pieces := quoted_in(message)) is not None:
            return requoted(message, pieces, {part.slot: change for part, change in changes})
        # Read again, the stub of something that nobody typed must not pass for typed.
        if untyped := [change.text for part, change in changes if change.text and part.kind in _UNTYPED]:
            message = marked(message, stubs=[*mark_of(message).get("stubs", ()), *map(_checksum, untyped)])
        if message["type"] == "system":
            return {**message, "content": changes[0][1].text}
        content = blocks.rewrite_blocks(message["message"]["content"], changes, edit_block)
        # From this copy of a result the host would tell the model that its view of a pruned file is current.
        dropped = ("toolUseResult",) if any(part.kind is Kind.RESULT for part, _ in changes) else ()
        return {**without(message, dropped), "message": {**message["message"], "content": content}}

    def note(self, note: Note, beside: Message) -> Message:
        entry = {
            **entry_beside(beside, "user", note.text),
            "message": {"role": "user", "content": note.text},
            "isMeta": True,
        }
        return marked(entry, role=NOTICE if note.is_notice else RECORD)


def _reply_part(block: blocks.Block, slot: int) -> Part:
    if block["type"] == "thinking" and not block["thinking"] and block.get("signature"):
        # Where thinking is not shown, the signature holds it, and it is billed all the same.
        return Part(Kind.REASONING, slot, attachments=(sealed_reasoning(blocks.text_of(block, "signature")),))
    return assistant_part(block, slot)


def _checksum(text: str) -> int:
    return zlib.crc32(to_bytes(text))


def _by_marks(parts: Sequence[Part], entry: Message) -> Sequence[Part]:
    if _was_typed(entry):
        return authorship.in_company(parts, authorship.CLAUDE_CODE)
    parts = [authorship.by_refusal(part, authorship.CLAUDE_CODE_REFUSAL) for part in parts]
    return [authorship.by_marks(part, authorship.CLAUDE_CODE, is_untyped=bool(entry.get("isMeta"))) for part in parts]


def _was_typed(entry: Message) -> bool:
    """Claude Code stamps the permission mode on a line that is submitted. Newer versions add who submitted it."""
    if isinstance(origin := entry.get("origin"), dict):
        return bool(origin.get("kind") == "human")
    return "permissionMode" in entry and entry.get("promptSource") != "system" and not entry.get("isMeta")


def _in_its_role(part: Part, entry: Message) -> Part:
    """The line's flags say better than its text who wrote it."""
    if part.kind in (Kind.RESULT, Kind.BLANK, Kind.SYSTEM):
        return part
    if is_rebuilt(entry):
        part = in_its_old_role(part)
    mark = mark_of(entry)
    role = mark.get("role")
    if "kind" in mark:
        return authorship.from_host(replace(part, name=mark["topic"]), Kind(mark["kind"]))
    if "stubs" in mark and _checksum(part.text) in mark["stubs"]:
        return replace(part, kind=Kind.EVENT)
    if role in (NOTICE, RECORD):
        return authorship.ours(part, is_notice=role == NOTICE)
    if entry.get("isCompactSummary"):
        # The plugin ends each of the host's summaries with a line of ours. Any earlier one is only the model's echo.
        _, opening, rest = part.text.rpartition(f"\n\n{RECORD_OPENING}")
        return replace(part, kind=Kind.RECORD, our_share=(opening + rest).strip().partition("\n")[0] if opening else "")
    if entry.get("isMeta") and entry.get("sourceToolUseID"):
        return authorship.from_host(part, Kind.SKILL)
    if entry.get("isMeta") and part.text.startswith(record.PINNED):
        return authorship.from_host(part, Kind.SYSTEM)
    origin = entry.get("origin")
    is_notification = isinstance(origin, dict) and origin.get("kind") == "task-notification"
    is_caveat = part.kind is Kind.REMINDER and part.text.startswith("<local-command-caveat>")
    if is_notification or is_caveat or is_our_command(entry):
        return authorship.from_host(part, Kind.EVENT)
    return part


def is_our_command(entry: Message) -> bool:
    """Whether the line tells of a command of our plugin's, or of one that it ran. Neither is said to the model."""
    # The terminal stores a command in a system line.
    content = entry["message"]["content"] if entry["type"] == "user" else entry.get("content")
    origin = entry.get("origin")
    is_run_by_us = isinstance(origin, dict) and (origin.get("kind"), origin.get("name")) == ("plugin", "better-compact")
    openings = ("<command-name>", "<local-command-") if is_run_by_us else "<command-name>/better-compact:"
    return isinstance(content, str) and content.startswith(openings)


def is_prompt(entry: Message) -> bool:
    """Whether the line opens a turn. A command that the host answers itself does not."""
    if entry["type"] != "user" or entry.get("isMeta") or quoted_in(entry) is not None:
        return False
    parts = FORMAT.parts(entry)
    is_command = any(part.text.startswith("<command-name>") for part in parts)
    return not is_command and any(part.kind is Kind.PROMPT or part.attachments for part in parts if not part.call_id)


def foreign_text(entry: Message, part: Part) -> str | None:
    """What another session, a channel or a command wrote, in the frame that says so. None for the person's words."""
    source = entry.get("attachment", entry)
    origin = source.get("origin")
    is_human = not isinstance(origin, dict) or origin.get("kind", "human") == "human"
    if is_human and not source.get("isMeta") and not (is_rebuilt(entry) and unlabelled(part.text) != part.text):
        return None
    return rendering_of(entry)[0] if entry.get("rendered") else unlabelled(part.content)


FORMAT = ClaudeCodeFormat()
