"""OpenCode 2's messages. The stored message says who wrote it, and what is `sent` for it says what the model sees.

A message is one step. A slot is an index into `sent`, and one into that message's content.
"""

import re
from collections.abc import Iterator, Sequence
from hashlib import blake2b

from msgspec.structs import replace

from better_compact.analysis.usage import count
from better_compact.core.actions import Action, Verb
from better_compact.core.history import OWN_COMMAND, Attachment, Kind, Part
from better_compact.core.layout import Change, Note
from better_compact.core.markup import NOTICE_TOPIC
from better_compact.core.text import readable, to_bytes
from better_compact.formats import Format, Message, authorship, seconds_of
from better_compact.formats.attachments import sealed_checkpoint, sized
from better_compact.formats.blocks import Block, attachment_of, text_of
from better_compact.hosts.opencode.reasoning import reasoning_with
from better_compact.hosts.opencode.v2.sent import CAPTION, ORIGIN, sent_for

MARK = "betterCompact"
_PLAN_MODE = re.compile(r"<system-reminder>\nYou are (?:NO LONGER )?in Plan mode")
_SHELL_FAILED = re.compile(r"Exited with code \S+|Killed by \w+|Timed out before completion")

Slot = tuple[int, int]


class OpenCode2Format(Format):
    name = "opencode"

    def parts(self, message: Message) -> Sequence[Part]:
        return [
            part
            for at, sent in enumerate(sent_for(message))
            for position, block in enumerate(sent["content"])
            for part in _parts_of(block, (at, position), sent, message)
        ]

    def rewrite(self, message: Message, changes: Sequence[tuple[Part, Change]]) -> Message:
        by_slot = {part.slot: change for part, change in changes}
        rewritten = []
        for at, sent in enumerate(sent_for(message)):
            pairs = ((block, by_slot.get((at, position), Change())) for position, block in enumerate(sent["content"]))
            if content := [_changed(block, change) for block, change in pairs if not change.remove]:
                rewritten.append({**sent, "content": content})
        return {**message, "sent": rewritten}

    def note(self, note: Note, beside: Message) -> Message:
        id = f"msg_{blake2b(to_bytes(str(beside.get('id')) + note.text), digest_size=13).hexdigest()}"
        return {
            "id": id,
            "type": "synthetic",
            "time": {"created": count(beside, "time", "created")},
            "description": "Archived by Better Compact",
            "metadata": {MARK: "notice" if note.is_notice else "record"},
            "sent": [{"id": id, "role": "user", "content": [{"type": "text", "text": note.text}]}],
        }

    def time_of(self, message: Message) -> float | None:
        return seconds_of(count(message, "time", "created"))

    def interpret(self, call: Part, result: Part | None) -> Action:
        if call.name == "skill" and isinstance(name := call.arguments.get("id"), str):
            return Action(Verb.SKILL, name)
        if call.name == "execute" and "code" in call.arguments:
            # It runs a script that calls other tools, so it may have done anything that an unknown tool may.
            return super().interpret(replace(call, name="script"), result)
        result = result and authorship.by_refusal(result, authorship.OPENCODE_REFUSAL)
        return super().interpret(call, authorship.by_question_tool("question", call, result))


def _parts_of(block: Block, slot: Slot, sent: Message, stored: Message) -> Iterator[Part]:
    match block["type"], sent["role"]:
        case "text", "system":
            yield Part(Kind.SYSTEM, slot, text_of(block))
        case "text", _ if not text_of(block).strip():
            yield Part(Kind.BLANK, slot, pinned=True)
        case "text" | "media", _ if "id" not in sent:
            # A plugin adds this to one request, and may move it in the next. As an item it would void the plan.
            yield Part(Kind.BLANK, slot, pinned=True)
        case "text", "user":
            yield _user_text(block, slot, stored)
        case "text", _:
            yield Part(Kind.SPEECH, slot, block["text"])
        case "media", _:
            yield _media(block, slot, stored)
        case "reasoning", _:
            yield reasoning_with(slot, text_of(block), block.get("providerMetadata"))
        case "tool-call", _:
            arguments = block["input"] if isinstance(block["input"], dict) else {"input": block["input"]}
            # A provider checks the results of the tools that it ran itself.
            pinned = bool(block.get("providerExecuted"))
            call_id, name = text_of(block, "id"), text_of(block, "name")
            yield Part(Kind.CALL, slot, call_id=call_id, name=name, arguments=arguments, pinned=pinned)
        case "tool-result", _:
            yield _result(block, slot)
        case "compaction", _:
            sealed = (sealed_checkpoint(text_of(block, "encrypted")),) if block.get("encrypted") else ()
            yield Part(Kind.RECORD, slot, str(block.get("text") or ""), sealed, pinned=True)
        case _:
            yield Part(Kind.BLANK, slot, pinned=True)


def _user_text(block: Block, slot: Slot, stored: Message) -> Part:
    text = block["text"]
    match stored.get("type"):
        case "user":
            return _in_prompt(block, slot, stored)
        case "synthetic":
            return _synthetic(text, slot, stored.get("metadata") or {})
        case "skill":
            return Part(Kind.SKILL, slot, text, name=text_of(stored, "name"))
        case "shell":
            return Part(Kind.EVENT, slot, text, name=OWN_COMMAND)
        case "location-switched":
            return Part(Kind.REMINDER, slot, text, name="working directory")
        case "compaction" if "native" not in stored:
            # OpenCode adds the latest turns when it loads the session, so a closed one has only the summary.
            return Part(Kind.RECORD, slot, text, pinned=True, stable_text=text_of(stored, "summary"))
    # A provider's own compaction hands the person's messages back, and nothing here says which is which.
    return Part(Kind.PROMPT, slot, text, pinned=True)


def _in_prompt(block: Block, slot: Slot, stored: Message) -> Part:
    text, skills = block["text"], [skill for skill in stored.get("skills") or () if "text" in skill]
    if slot[1] < len(skills) and text != stored.get("text"):
        return Part(Kind.SKILL, slot, text, name=text_of(skills[slot[1]], "name"))
    if attached := (block.get("metadata") or {}).get("attachment"):
        return Part(Kind.EVENT, slot, text, name=str(attached.get("name") or ""))
    is_caption = text.startswith(CAPTION) and text != stored.get("text")
    return Part(Kind.EVENT if is_caption else Kind.PROMPT, slot, text)


def _synthetic(text: str, slot: Slot, metadata: Block) -> Part:
    if metadata.get(MARK) == "notice":
        return Part(Kind.REMINDER, slot, text, name=NOTICE_TOPIC, is_ours=True)
    if metadata.get(MARK) == "record":
        return Part(Kind.RECORD, slot, text, is_ours=True)
    if metadata.get("source") == "shell":
        return Part(Kind.EVENT, slot, text, name=OWN_COMMAND)
    if metadata.get(MARK) == "event" or metadata.get("source") == "subagent":
        return Part(Kind.EVENT, slot, text, is_report=metadata.get("source") == "subagent")
    # OpenCode gives a folder's rules, a goal and the mode only once, and takes them to be in view from then on.
    part = Part(Kind.REMINDER, slot, text, name="plan mode" if _PLAN_MODE.match(text) else "")
    return authorship.from_host(part, Kind.REMINDER)


def _media(block: Block, slot: Slot, stored: Message) -> Part:
    source, name = block["media"]["source"], str(block.get("filename") or "")
    pinned = stored.get("type") != "user"
    if source["type"] != "base64":
        return Part(Kind.EVENT, slot, name, name=name, pinned=True)
    attachment = sized(text_of(source, "mediaType"), text_of(source, "data"))
    return Part(Kind.EVENT, slot, attachments=(attachment,), name=name, pinned=pinned)


def _result(block: Block, slot: Slot) -> Part:
    kind, value = block["result"]["type"], block["result"]["value"]
    if kind == "content":
        content = value
    elif kind == "error" and isinstance(value, dict) and "error" in value:
        content = [{"type": "text", "text": value["error"]["message"]}, *(value.get("content") or ())]
    else:
        content = [{"type": "text", "text": value if isinstance(value, str) else readable(value)}]
    texts, attachments = list[str](), list[Attachment]()
    for each in content:
        if each["type"] == "text":
            texts.append(text_of(each))
        elif attachment := attachment_of({"url": each["uri"]}):
            attachments.append(attachment)
        else:
            texts.append(text_of(each, "uri"))
    # A command is completed whatever became of it. A block of its own says how it failed.
    command_failed = block["name"] == "shell" and len(texts) > 1 and bool(_SHELL_FAILED.fullmatch(texts[-1]))
    failed = kind == "error" or command_failed
    return Part(Kind.RESULT, slot, "\n".join(texts), tuple(attachments), text_of(block, "id"), failed=failed)


def _changed(block: Block, change: Change) -> Block:
    if change.call_id:
        block = {**block, "id": change.call_id}
    if change.text is None or block["type"] == "tool-call":
        return block
    if block["type"] == "tool-result":
        return {**block, "result": _stubbed(block["result"], change.text)}
    if block["type"] == "media":
        return {"type": "text", "text": change.text, ORIGIN: block.get(ORIGIN)}
    return {**block, "text": change.text}


def _stubbed(result: Block, text: str) -> Block:
    if result["type"] != "error":
        return {"type": "text", "value": text}
    kind = result["value"]["error"]["type"] if isinstance(result["value"], dict) else "tool.execution"
    return {"type": "error", "value": {"error": {"type": kind, "message": text}, "content": []}}
