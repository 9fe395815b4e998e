"""What the model sees of each line, and how a line is changed."""

import zlib
from collections.abc import Sequence
from dataclasses import replace
from hashlib import blake2b

from better_compact.formats import blocks
from better_compact.formats.anthropic import assistant_part, edit_block, sealed_reasoning, user_part
from better_compact.formats.base import Format, Message, without
from better_compact.formats.claude_code.attachments import attachment_parts, with_text
from better_compact.formats.claude_code.marks import NOTICE, RECORD, mark_of, marked
from better_compact.formats.claude_code.rebuilt import in_its_old_role, is_rebuilt
from better_compact.formats.user_text import user_text_part
from better_compact.history.parts import NOTICE_TOPIC, Kind, Part
from better_compact.history.text import to_bytes
from better_compact.plan.layout import Change, Note

_UNTYPED = (Kind.EVENT, Kind.SKILL)
_SETTING = ("isSidechain", "agentId", "timestamp", "userType", "entrypoint", "cwd", "sessionId", "version", "gitBranch")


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
            case "assistant" if not message.get("isApiErrorMessage"):
                content = blocks.blocks_of(message["message"]["content"])
                return [_reply_part(block, slot) for slot, block in enumerate(content)]
            case "user":
                content = blocks.blocks_of(message["message"]["content"])
                return [_in_its_role(user_part(block, slot), message) for slot, block in enumerate(content)]
            case "attachment":
                return attachment_parts(message)
            case "system" if message.get("subtype") == "local_command":
                return [_in_its_role(user_text_part(blocks.text_of(message, "content"), None), message)]
        return ()

    def rewrite(self, message: Message, changes: Sequence[tuple[Part, Change]]) -> Message:
        if message["type"] == "attachment":
            ((part, change),) = changes
            return with_text(message, part, change.text or "")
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


def _reply_part(block: blocks.Block, slot: int) -> Part:
    if block["type"] == "thinking" and not block["thinking"] and block.get("signature"):
        # Where thinking is not shown, the signature holds it, and it is billed all the same.
        return Part(Kind.REASONING, slot, attachments=(sealed_reasoning(blocks.text_of(block, "signature")),))
    return assistant_part(block, slot)


def _checksum(text: str) -> int:
    return zlib.crc32(to_bytes(text))


def _in_its_role(part: Part, entry: Message) -> Part:
    """The line's flags say better than its text who wrote it."""
    if part.kind in (Kind.RESULT, Kind.BLANK, Kind.SYSTEM):
        return part
    if is_rebuilt(entry):
        part = in_its_old_role(part)
    mark = mark_of(entry)
    role = mark.get("role")
    if "stubs" in mark and _checksum(part.text) in mark["stubs"]:
        return replace(part, kind=Kind.EVENT)
    if role == NOTICE:
        return replace(part, kind=Kind.REMINDER, name=NOTICE_TOPIC)
    if role == RECORD or entry.get("isCompactSummary"):
        return replace(part, kind=Kind.RECORD)
    if entry.get("isMeta") and entry.get("sourceToolUseID"):
        return replace(part, kind=Kind.SKILL)
    origin = entry.get("origin")
    is_notification = isinstance(origin, dict) and origin.get("kind") == "task-notification"
    if is_notification or (part.kind is Kind.REMINDER and part.text.startswith("<local-command-caveat>")):
        return replace(part, kind=Kind.EVENT)
    return part
