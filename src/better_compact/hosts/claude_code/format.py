"""The lines of a Claude Code session file: what the model sees of each, and how one is changed."""

import re
import zlib
from collections.abc import Sequence
from hashlib import blake2b
from typing import Any

from msgspec.structs import replace

from better_compact.core.history import Attachment, Kind, Part
from better_compact.core.layout import Change, Note
from better_compact.core.markup import NOTICE_OPENING, NOTICE_TOPIC, RECORD_OPENING
from better_compact.core.text import readable, to_bytes
from better_compact.errors import InvalidInput
from better_compact.formats import Format, Message, authorship, blocks, without
from better_compact.formats.anthropic import assistant_part, edit_block, user_part
from better_compact.formats.attachments import sealed_reasoning
from better_compact.formats.blocks import Block
from better_compact.hosts.claude_code import record

_UNTYPED = (Kind.EVENT, Kind.SKILL)
_SETTING = ("isSidechain", "agentId", "timestamp", "userType", "entrypoint", "cwd", "sessionId", "version", "gitBranch")

MARK = "betterCompact"
MARK_VERSION = 1
NOTICE, RECORD, STUB, BOUNDARY, SUMMARY = "notice", "record", "stub", "boundary", "summary"

_CARRIED = re.compile(rf"\[Claude Code's own ({'|'.join(Kind)}) text, not typed by the user\]\n")
_KIND_OF_LABEL = {
    **{kind.value: kind for kind in Kind},
    # The conversation, which no closed compaction may remove.
    **dict.fromkeys((record.USER, record.ASSISTANT, record.MOVED), Kind.PROMPT),
    **dict.fromkeys((record.CALL, record.RESULT, record.ERROR), Kind.EVENT),
}

_KINDS = {
    **dict.fromkeys(("file", "edited_text_file", "directory", "diagnostics", "selected_lines_in_ide"), Kind.EVENT),
    **dict.fromkeys(("opened_file_in_ide", "mcp_resource", "hook_blocking_error"), Kind.EVENT),
    **dict.fromkeys(("task_reminder", "todo_reminder", "silent_turn_reminder", "date", "date_change"), Kind.REMINDER),
    **dict.fromkeys(("skill_listing", "hook_additional_context", "hook_success"), Kind.REMINDER),
    **dict.fromkeys(("deferred_tools_delta", "agent_listing_delta", "mcp_instructions_delta"), Kind.SYSTEM),
    **dict.fromkeys(("nested_memory", "plan_mode", "plan_file_reference"), Kind.SYSTEM),
    "invoked_skills": Kind.SKILL,
    "queued_command": Kind.PROMPT,
}
_TOPICS = {"task_reminder": "todo", "todo_reminder": "todo", "date": "date", "date_change": "date"}
_SPOKEN_HOOKS = ("SessionStart", "UserPromptSubmit")
_RENDERING = ("rendered", "renderedRole", "renderedBesideToolResult")


# What the model sees of each line, and how a line is changed.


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
                return [_part_of_our_recall(message)]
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
            return _requoted(message, pieces, {part.slot: change for part, change in changes})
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
    if is_human and not source.get("isMeta") and not (is_rebuilt(entry) and _CARRIED.match(part.text)):
        return None
    return _rendering(entry)[0] if entry.get("rendered") else unlabelled(part.content)


# The record that a live compaction leaves.


def quoted_in(entry: Message) -> list[record.Piece] | None:
    """None for any other line, whatever its text: the host's flags say that nobody typed this one."""
    if entry["type"] != "user" or not (entry.get("isCompactSummary") or is_rebuilt(entry)):
        return None
    return record.read(blocks.flatten(entry["message"]["content"])[0])


def is_our_recall(entry: Message) -> bool:
    """Whether the line is the call, or the result, by which a record stands in auto permission mode."""
    if entry["type"] not in ("user", "assistant") or not is_rebuilt(entry):
        return False
    content = blocks.blocks_of(entry["message"]["content"])
    return any(str(block.get("id") or block.get("tool_use_id")).startswith(record.RECALL_ID) for block in content)


def _part_of_our_recall(entry: Message) -> Part:
    """The result holds the conversation and our notice, so no closed compaction may take either line."""
    block = blocks.blocks_of(entry["message"]["content"])[0]
    if entry["type"] == "assistant":
        return replace(assistant_part(block, 0), pinned=True)
    return replace(user_part(block, 0), pinned=True, name=NOTICE_TOPIC)


def part_of_piece(piece: record.Piece, slot: int) -> Part:
    if piece.label == record.NOTICE or (piece.label == Kind.RECORD and piece.text.startswith(RECORD_OPENING)):
        return authorship.ours(Part(Kind.RECORD, slot, piece.text), is_notice=piece.label == record.NOTICE)
    kind = _KIND_OF_LABEL.get(piece.label, Kind.SYSTEM)
    part = Part(kind, slot, piece.text, name="" if piece.label == record.CALL else piece.name)
    return authorship.from_host(part, kind) if piece.label == kind else part


def _requoted(entry: Message, pieces: list[record.Piece], changes: dict[int, Change]) -> Message:
    changed = ((piece, changes.get(slot, Change())) for slot, piece in enumerate(pieces))
    kept = [piece._replace(text=change.text or piece.text) for piece, change in changed if not change.remove]
    text = record.preamble(blocks.flatten(entry["message"]["content"])[0]) + record.write(kept)
    return {**entry, "message": {**entry["message"], "content": text}}


# What we note on the lines that we write. Text is never trusted to say that it is ours.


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


# Lines that the host builds from our plugin's text. They can carry no mark, but the host stamps them as a hook's.


def is_rebuilt(entry: Message) -> bool:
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


# Attachments: what the host adds to the conversation. Older versions store only a payload, and render it on resume.


def attachment_type(entry: Message) -> str:
    return str(entry["attachment"].get("type")) if entry["type"] == "attachment" else ""


def attachment_parts(entry: Message) -> Sequence[Part]:
    payload = entry["attachment"]
    name = payload["type"]
    if name == "queued_command":
        return _queued(entry)
    text, pictures = _rendering(entry) if entry.get("rendered") else (_unrendered(payload), ())
    if not (text or pictures):
        return ()
    kind = Kind.EVENT if mark_of(entry).get("role") == STUB else _KINDS.get(name, Kind.SYSTEM)
    topic = name if name == "skill_listing" and payload.get("isInitial") else _TOPICS.get(name, "")
    return [authorship.from_host(Part(kind, None, text, pictures, name=topic), kind)]


def with_text(entry: Message, part: Part, text: str) -> Message:
    """The payload goes too: from it the host would take a file for read, and older versions would render it."""
    if part.kind is Kind.PROMPT:
        return {**without(entry, _RENDERING), "attachment": {**entry["attachment"], "prompt": text}}
    payload = _hook_output(entry, "hook_additional_context", [text])
    rendering = {"rendered": [{"content": text}], "renderedRole": entry.get("renderedRole", "user")}
    return marked({**entry, "attachment": payload, **rendering}, role=STUB)


def silenced(entry: Message) -> Message:
    """The line keeps its place in the chain, and says nothing."""
    return {**without(entry, _RENDERING), "attachment": _hook_output(entry, "hook_success", "")}


def _hook_output(entry: Message, name: str, content: object) -> Block:
    hook = {"hookName": "Better Compact", "toolUseID": entry.get("uuid", ""), "hookEvent": "PostCompact"}
    return {"type": name, "content": content, **hook}


def _queued(entry: Message) -> Sequence[Part]:
    """What a person types while the agent works is stored nowhere else."""
    payload = entry["attachment"]
    text, pictures = blocks.flatten(payload["prompt"])
    is_event = payload.get("commandMode") == "task-notification"
    part = Part(Kind.PROMPT, None, text, pictures)
    return [authorship.from_host(part, Kind.EVENT) if is_event else part]


def _rendering(entry: Message) -> tuple[str, tuple[Attachment, ...]]:
    return blocks.flatten([block for piece in entry["rendered"] for block in blocks.blocks_of(piece["content"])])


def _unrendered(payload: Block) -> str:
    name = payload["type"]
    if name not in _KINDS:
        return ""
    if name == "hook_success":
        return str(payload.get("content") or "") if payload.get("hookEvent") in _SPOKEN_HOOKS else ""
    return readable(without(payload, ("toolUseID", "addedNames", "names", "digests")))


FORMAT = ClaudeCodeFormat()
