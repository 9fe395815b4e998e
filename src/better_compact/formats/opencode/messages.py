"""What the model sees of each message, and how one is changed. A message is one step; a slot is a part's index."""

from collections.abc import Iterator, Sequence
from hashlib import blake2b

from better_compact.formats.anthropic import sealed_reasoning
from better_compact.formats.base import Format, Message
from better_compact.formats.blocks import Block, attachment_of, text_of
from better_compact.formats.opencode.tool_parts import edit_tool, tool_parts
from better_compact.history.parts import NOTICE_TOPIC, Kind, Part
from better_compact.history.text import to_bytes
from better_compact.plan.layout import Change, Note

_MARK = "betterCompact"
_INLINED_FILES = ("text/plain", "application/x-directory")
_SPOKEN_FOR = {"compaction": "What did we do so far?", "subtask": "The following tool was executed by the user"}
_SEALED_KEYS = ("reasoningEncryptedContent", "redactedData")
_TYING_KEYS = ("itemId", "reasoningOpaque", "reasoningEncryptedContent")


class OpenCodeFormat(Format):
    name = "opencode"

    def parts(self, message: Message) -> Sequence[Part]:
        info, blocks = message["info"], message["parts"]
        if not isinstance(blocks, list):
            raise TypeError("parts must be a list")
        if info["role"] == "user":
            return [part for slot, block in enumerate(blocks) if (part := _user_part(block, slot))]
        if info["role"] != "assistant":
            raise ValueError(f"unexpected {info['role']!r} message")
        if not _is_sent(info, blocks):
            return []
        return [part for slot, block in enumerate(blocks) for part in _assistant_parts(block, slot, info)]

    def rewrite(self, message: Message, changes: Sequence[tuple[Part, Change]]) -> Message:
        blocks = dict(enumerate(message["parts"]))
        for part, change in changes:
            if change.remove:
                blocks.pop(part.slot, None)
            elif part.kind in (Kind.CALL, Kind.RESULT):
                blocks[part.slot] = edit_tool(blocks[part.slot], change)
            elif change.text is not None:
                blocks[part.slot] = _with_text(blocks[part.slot], change.text)
        return {**message, "parts": list(blocks.values())}

    def note(self, note: Note, beside: Message) -> Message:
        near = beside["info"]
        name = blake2b(to_bytes(f"{near.get('id')}\n{note.text}"), digest_size=13).hexdigest()
        info = {
            "id": f"msg_{name}",
            "sessionID": near.get("sessionID"),
            "role": "user",
            "time": near.get("time"),
            "agent": near.get("agent") or near.get("mode"),
            "model": near.get("model") or {key: near[key] for key in ("providerID", "modelID") if key in near},
        }
        part = {
            "id": f"prt_{name}",
            "sessionID": info["sessionID"],
            "messageID": info["id"],
            "type": "text",
            "text": note.text,
            "synthetic": True,
            "metadata": {_MARK: "notice" if note.is_notice else "record"},
        }
        return {"info": info, "parts": [part]}


def is_note(message: Message) -> bool:
    return any(_MARK in (block.get("metadata") or ()) for block in message["parts"])


def _user_part(block: Block, slot: int) -> Part | None:
    kind = block["type"]
    if kind in _SPOKEN_FOR:
        return Part(Kind.RECORD, slot, _SPOKEN_FOR[kind], pinned=True)
    if kind == "file" and block["mime"] not in _INLINED_FILES:
        attachment = attachment_of(block)
        return Part(Kind.EVENT, slot, "" if attachment else text_of(block, "url"), (attachment,) if attachment else ())
    if kind != "text" or block.get("ignored") or not (text := text_of(block)).strip():
        return None
    if not block.get("synthetic"):
        return Part(Kind.PROMPT, slot, text)
    match (block.get("metadata") or {}).get(_MARK):
        case "notice":
            return Part(Kind.REMINDER, slot, text, name=NOTICE_TOPIC)
        case "record":
            return Part(Kind.RECORD, slot, text)
    # Plan mode's reminder is not stored, and moves to each new prompt. As an item it would void the plan every turn.
    return Part(Kind.BLANK, slot) if text.startswith("<system-reminder>") else Part(Kind.EVENT, slot, text)


def _is_sent(info: Block, blocks: list[Block]) -> bool:
    if not (error := info.get("error")):
        return True
    said_something = any(block["type"] not in ("step-start", "reasoning") for block in blocks)
    return error.get("name") == "MessageAbortedError" and said_something


def _assistant_parts(block: Block, slot: int, info: Block) -> Iterator[Part]:
    match block["type"]:
        case "text" if text_of(block).strip():
            # OpenCode finds the start of the context by its own summary, so that message has to stay.
            is_summary = bool(info.get("summary"))
            yield Part(Kind.RECORD if is_summary else Kind.SPEECH, slot, block["text"], pinned=is_summary)
        case "reasoning":
            notes = [each for each in (block.get("metadata") or {}).values() if isinstance(each, dict)]
            sealed = [sealed_reasoning(text_of(each, key)) for each in notes for key in _SEALED_KEYS if each.get(key)]
            bound = any(each.get(key) for each in notes for key in _TYING_KEYS)
            yield Part(Kind.REASONING, slot, text_of(block), tuple(sealed), bound=bound)
        case "tool":
            yield from tool_parts(block, slot)


def _with_text(block: Block, text: str) -> Block:
    if block["type"] != "file":
        return {**block, "text": text}
    ids: Block = {key: block[key] for key in ("id", "sessionID", "messageID") if key in block}
    return {**ids, "type": "text", "text": text, "synthetic": True}
