"""The messages of pi and of Oh My Pi, and what the model sees of each."""

import re
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from better_compact.core.actions import Action, Verb
from better_compact.core.history import OWN_COMMAND, Kind, Part
from better_compact.core.layout import Answer, Change, Note
from better_compact.core.markup import NOTICE_TOPIC
from better_compact.core.paths import normal
from better_compact.core.rules import PAIRED_CALLS
from better_compact.core.text import readable
from better_compact.formats import Format, Message, authorship, blocks, tools, without
from better_compact.formats.anthropic import reasoning_part
from better_compact.formats.attachments import sealed_reasoning
from better_compact.formats.blocks import Block, assistant_text_part, text_of
from better_compact.formats.tools.hashline import hashline_action

OURS = "betterCompact"
"""The field that marks a message or an entry of ours."""
WROTE_IT = "isBetterCompacts"
"""We set it on a summary that is read from a compaction entry with our mark."""
OVERFLOW_SUMMARY = "Nothing was summarized. Better Compact archived older content after the context overflowed."
"""pi retries a request only after a compaction entry. This is the text of one that keeps every message."""

_SKILL_THEN_WORDS = re.compile(r'(<skill name="[^"]+" location="[^"]+">\n.*?\n</skill>)(?:\n\n(.+))?', re.DOTALL)
_FREE_THINKING = ("anthropic-messages", "bedrock-converse-stream", None)
_OMP_READ_SELECTOR = re.compile(r":(?:raw|[\d,+L-]+)$")


class PiFormat(Format):
    name = "pi"
    rules = PAIRED_CALLS

    def parts(self, message: Message) -> Sequence[Part]:
        match message["role"]:
            case "user":
                return _user_parts(message)
            case "assistant":
                return _assistant_parts(message)
            case "toolResult":
                text, attachments = blocks.flatten(message.get("content"))
                call_id, failed = text_of(message, "toolCallId"), bool(message.get("isError"))
                return [Part(Kind.RESULT, None, text, attachments, call_id, failed=failed)]
            case "system" | "developer":
                declared = {key: message[key] for key in ("sections", "toolsAdded") if message.get(key)}
                return [Part(Kind.SYSTEM, None, blocks.flatten(message.get("content"))[0] + readable(declared))]
            case "compactionSummary" | "branchSummary" if message["summary"] != OVERFLOW_SUMMARY:
                extra = message.get("blocks") or message.get("images") or []
                text, attachments = blocks.flatten([_text(message["summary"]), *extra])
                return [Part(Kind.RECORD, None, text, attachments, our_share=text if message.get(WROTE_IT) else "")]
            case "bashExecution" | "pythonExecution" if not message.get("excludeFromContext"):
                ran = _text(f"Ran `{message.get('command') or message.get('code')}`\n{message.get('output') or ''}")
                return [
                    Part(Kind.EVENT, None, *blocks.flatten([ran, *(message.get("images") or [])]), name=OWN_COMMAND)
                ]
            case "fileMention":
                return [_file_part(file, slot) for slot, file in enumerate(message["files"])]
            case "custom" | "hookMessage":
                kind = _custom_kind(message)
                return [authorship.from_host(Part(kind, None, *blocks.flatten(message.get("content"))), kind)]
            case "tool":
                raise ValueError("unexpected 'tool' message")
        return []

    def rewrite(self, message: Message, changes: Sequence[tuple[Part, Change]]) -> Message:
        text = changes[0][1].text or ""
        match message["role"]:
            case "user":
                return {**message, "content": blocks.rewrite_blocks(_user_content(message), changes, _edit_block)}
            case "assistant":
                # Where Oh My Pi has the provider's own items, it sends those and ignores the content.
                bare = without(message, ["providerPayload"])
                return {**bare, "content": blocks.rewrite_blocks(message["content"], changes, _edit_block)}
            case "toolResult":
                change = changes[0][1]
                result = {**message, "toolCallId": change.call_id or message["toolCallId"]}
                return result if change.text is None else {**result, "content": [_text(text)]}
            case "compactionSummary" | "branchSummary":
                return {**without(message, ["blocks", "images"]), "summary": text}
            case "bashExecution" | "pythonExecution":
                return {**without(message, ["images"]), "output": text}
            case "fileMention":
                return {**message, "files": _rewritten_files(message["files"], changes)}
        return {**message, "content": [_text(text)]}

    def note(self, note: Note, beside: Message) -> Message:
        mark = {OURS: "notice" if note.is_notice else "record", "attribution": "agent"}
        return {"role": "user", "content": [_text(note.text)], "timestamp": beside.get("timestamp", 0), **mark}

    def answer(self, answer: Answer, call: Message) -> Message:
        named = {"toolCallId": answer.call_id, "toolName": call["content"][answer.call.part]["name"]}
        content = {"content": [_text(answer.text)], "isError": True}
        return {"role": "toolResult", **named, **content, "timestamp": call.get("timestamp", 0)}

    def interpret(self, call: Part, result: Part | None) -> Action:
        result = authorship.by_question_tool("ask", call, result)
        path = call.arguments.get("path")
        if call.name == "read" and isinstance(path, str):
            if path.startswith("skill://") or normal(path).endswith("/SKILL.md"):
                return Action(Verb.SKILL, normal(path), may_write=False)
            # Oh My Pi also reads pages and ranges by path. Only a header says which lines of which file came back.
            if "://" in path or _OMP_READ_SELECTOR.search(path):
                output = result.text if result and not result.failed else ""
                return hashline_action(path, output, is_ranged=True) or Action(Verb.READ, path, may_write=False)
        # Each command starts in the project's folder.
        action = tools.interpret(call, result)
        return replace(action, moves_to=None) if action.moves_to else action


def _text(text: Any) -> Block:
    return {"type": "text", "text": text}


def _user_content(message: Message) -> Any:
    """pi joins a skill to the words typed after it. Here they are two blocks, so that the skill can leave alone."""
    content = message.get("content")
    first, *rest = blocks.blocks_of(content) or [{}]
    found = _SKILL_THEN_WORDS.fullmatch(text_of(first)) if first.get("type") == "text" else None
    return [_text(found[1]), _text(found[2]), *rest] if found and found[2] else content


def _user_parts(message: Message) -> Sequence[Part]:
    content = blocks.blocks_of(_user_content(message))
    if mark := message.get(OURS):
        kind, topic = (Kind.REMINDER, NOTICE_TOPIC) if mark == "notice" else (Kind.EVENT, "")
        return [Part(kind, slot, text_of(block), name=topic, is_ours=True) for slot, block in enumerate(content)]
    parts = [_user_part(block, slot) for slot, block in enumerate(content)]
    if message.get("synthetic") or message.get("attribution") == "agent":
        return [authorship.by_marks(part, authorship.OH_MY_PI) for part in parts]
    return authorship.in_company(parts, authorship.OH_MY_PI)


def _user_part(block: Block, slot: int) -> Part:
    if block["type"] == "text":
        is_skill = slot == 0 and _SKILL_THEN_WORDS.fullmatch(text_of(block))
        part = authorship.prompt(text_of(block), slot)
        return authorship.from_host(part, Kind.SKILL) if is_skill else part
    if attachment := blocks.attachment_of(block):
        return Part(Kind.EVENT, slot, attachments=(attachment,))
    return Part(Kind.SYSTEM, slot, blocks.unknown_text(block))


def _assistant_parts(message: Message) -> list[Part]:
    # The host leaves a broken-off reply out of later requests.
    if message.get("stopReason") in ("error", "aborted"):
        return []
    content, api = blocks.blocks_of(message.get("content")), message.get("api")
    sealed = "responses" in (api or "")
    bound = sealed or (api not in _FREE_THINKING and any(block["type"] == "toolCall" for block in content))
    return [_assistant_part(block, slot, bound, sealed) for slot, block in enumerate(content)]


def _assistant_part(block: Block, slot: int, bound: bool, sealed: bool) -> Part:
    match block["type"]:
        case "text":
            part = assistant_text_part(text_of(block), slot)
            # OpenAI's reasoning needs the message that follows it, even one that says nothing.
            return replace(part, pinned=True) if sealed and part.kind is Kind.BLANK else part
        case "thinking":
            text, signature = text_of(block, "thinking"), block.get("thinkingSignature")
            if signature and (sealed or block.get("redacted")):
                return Part(
                    Kind.REASONING, slot, text, (sealed_reasoning(text_of(block, "thinkingSignature")),), bound=bound
                )
            # Over Chat Completions the signature names the field that the text came in.
            return reasoning_part(slot, text, signature, bound=bound or signature == "reasoning_content")
        case "redactedThinking":
            return Part(Kind.REASONING, slot, attachments=(sealed_reasoning(text_of(block, "data")),), bound=bound)
        case "toolCall":
            # A model can send anything as arguments, and the host keeps it.
            arguments = given if isinstance(given := block.get("arguments"), dict) else {}
            return Part(Kind.CALL, slot, call_id=text_of(block, "id"), name=text_of(block, "name"), arguments=arguments)
    return Part(Kind.SPEECH, slot, blocks.unknown_text(block), pinned=True)


def _custom_kind(message: Message) -> Kind:
    """What an extension hides from the person is mostly a standing instruction. What it shows is mostly news."""
    if message.get("attribution") == "user":
        return Kind.PROMPT
    return Kind.EVENT if message.get("display") else Kind.REMINDER


def _file_part(file: Block, slot: int) -> Part:
    content = [_text(f"{file['path']}\n{file.get('content') or ''}"), *filter(None, [file.get("image")])]
    return Part(Kind.EVENT, slot, *blocks.flatten(content), name=text_of(file, "path"))


def _rewritten_files(files: list[Block], changes: Sequence[tuple[Part, Change]]) -> Any:
    return blocks.rewrite_blocks(
        files, changes, lambda file, change: {**without(file, ["image"]), "content": change.text}
    )


def _edit_block(block: Block, change: Change) -> Block:
    if block["type"] == "toolCall":
        return {**block, "id": change.call_id or block["id"]}
    return block if change.text is None else blocks.replaced_text(block, change.text)


FORMAT = PiFormat()
