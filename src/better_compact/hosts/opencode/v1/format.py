"""OpenCode 1's `{info, parts}` messages, as its transform hook and its exports hold them.

A message is one step, and a slot is a part's index.
"""

from collections.abc import Iterator, Sequence
from hashlib import blake2b

from msgspec.structs import replace

from better_compact.analysis.usage import count
from better_compact.core.history import Attachment, Kind, Part
from better_compact.core.layout import Change, Note
from better_compact.core.markup import NOTICE_TOPIC
from better_compact.core.text import to_bytes
from better_compact.formats import Format, Message, authorship, seconds_of, without
from better_compact.formats.blocks import Block, attachment_of, text_of
from better_compact.hosts.opencode.reasoning import reasoning_with

_MARK = "betterCompact"
_INLINED_FILES = ("text/plain", "application/x-directory")
_SPOKEN_FOR = {"compaction": "What did we do so far?", "subtask": "The following tool was executed by the user"}

_CLEARED = "[Old tool result content cleared]"
_INTERRUPTED = "[Tool execution was interrupted]"


class OpenCode1Format(Format):
    name = "opencode"

    def parts(self, message: Message) -> Sequence[Part]:
        info, blocks = message["info"], message["parts"]
        if not isinstance(blocks, list):
            raise TypeError("parts must be a list")
        if info["role"] == "user":
            return _named([part for slot, block in enumerate(blocks) if (part := _user_part(block, slot))])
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

    def time_of(self, message: Message) -> float | None:
        return seconds_of(count(message["info"], "time", "created"))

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


def _named(parts: list[Part]) -> list[Part]:
    """The text of an attached file follows a line that names it."""
    for at, part in enumerate(parts[1:]):
        if part.kind is Kind.EVENT and not part.name and parts[at].subject:
            parts[at + 1] = replace(part, name=parts[at].subject)
    return parts


def _user_part(block: Block, slot: int) -> Part | None:
    kind = block["type"]
    if kind in _SPOKEN_FOR:
        return Part(Kind.RECORD, slot, _SPOKEN_FOR[kind], pinned=True)
    if kind == "file" and block["mime"] not in _INLINED_FILES:
        attachment, name = attachment_of(block), str(block.get("filename") or "")
        text = "" if attachment else text_of(block, "url")
        return Part(Kind.EVENT, slot, text, (attachment,) if attachment else (), name=name)
    if kind != "text" or block.get("ignored"):
        return None
    if not (text := text_of(block)).strip():
        return Part(Kind.BLANK, slot)
    if not block.get("synthetic"):
        return Part(Kind.PROMPT, slot, text)
    match (block.get("metadata") or {}).get(_MARK):
        case "notice":
            return Part(Kind.REMINDER, slot, text, name=NOTICE_TOPIC, is_ours=True)
        case "record":
            return Part(Kind.RECORD, slot, text, is_ours=True)
    # Plan mode's reminder is not stored, and moves to each new prompt. As an item it would void the plan every turn.
    is_passing = text.startswith("<system-reminder>")
    return (
        Part(Kind.BLANK, slot, pinned=True)
        if is_passing
        else authorship.from_host(Part(Kind.EVENT, slot, text), Kind.EVENT)
    )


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
        case "text":
            # OpenAI's reasoning needs the message that follows it, even one that says nothing.
            yield Part(Kind.BLANK, slot, pinned=bool(block.get("metadata") or info.get("summary")))
        case "reasoning":
            yield reasoning_with(slot, text_of(block), block.get("metadata"))
        case "tool":
            yield from tool_parts(block, slot)


def _with_text(block: Block, text: str) -> Block:
    if block["type"] != "file":
        return {**block, "text": text}
    ids: Block = {key: block[key] for key in ("id", "sessionID", "messageID") if key in block}
    return {**ids, "type": "text", "text": text, "synthetic": True}


def tool_parts(block: Block, slot: int) -> tuple[Part, Part]:
    """One block holds a call and its result together."""
    state, call_id = block["state"], text_of(block, "callID")
    arguments = state.get("input")
    if not isinstance(arguments, dict):
        raise TypeError("a call's input must be an object")
    if not all(isinstance(state.get(key) or {}, dict) for key in ("metadata", "time")):
        raise TypeError("a call's metadata and time must be objects")
    text, attachments = _output(state)
    # A provider checks the results of the tools that it ran itself.
    pinned = bool((block.get("metadata") or {}).get("providerExecuted"))
    return (
        Part(Kind.CALL, slot, call_id=call_id, name=text_of(block, "tool"), arguments=arguments, pinned=pinned),
        Part(Kind.RESULT, slot, text, attachments, call_id, failed=_failed(block)),
    )


def edit_tool(block: Block, change: Change) -> Block:
    block = {**block, "callID": change.call_id or block["callID"]}
    return block if change.text is None else {**block, "state": _with_output(block["state"], change.text)}


def _output(state: Block) -> tuple[str, tuple[Attachment, ...]]:
    if state["status"] == "error":
        return (state["metadata"]["output"] if _shows_partial_output(state) else text_of(state, "error")), ()
    if state["status"] != "completed":
        return _INTERRUPTED, ()
    if _section(state, "time").get("compacted"):
        return _CLEARED, ()
    return text_of(state, "output"), tuple(filter(None, map(attachment_of, state.get("attachments") or ())))


def _failed(block: Block) -> bool:
    """A shell command is `completed` whatever became of it. One that was killed has an exit status of null."""
    state = block["state"]
    status = _section(state, "metadata").get("exit", 0) if block["tool"] == "bash" else 0
    return (state["status"], status) != ("completed", 0)


def _shows_partial_output(state: Block) -> bool:
    metadata = _section(state, "metadata")
    return metadata.get("interrupted") is True and isinstance(metadata.get("output"), str)


def _with_output(state: Block, text: str) -> Block:
    metadata, time = _section(state, "metadata"), _section(state, "time")
    if state["status"] == "completed":
        # Without `loaded`, the next read in that folder brings its AGENTS.md again.
        kept = {"metadata": without(metadata, ["loaded"]), "time": without(time, ["compacted"])}
        return {**without(state, ["attachments"]), **kept, "output": text}
    if state["status"] != "error":
        start = time.get("start", 0)
        return {"status": "error", "input": state["input"], "error": text, "time": {"start": start, "end": start}}
    if _shows_partial_output(state):
        return {**state, "metadata": {**metadata, "output": text}}
    return {**state, "error": text}


def _section(state: Block, key: str) -> Block:
    return state.get(key) or {}
