"""The `input` items of OpenAI's Responses API."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from better_compact.core.assembly import UNSEEN_ID
from better_compact.core.history import Attachment, Kind, Part
from better_compact.core.layout import Answer, Change, Note
from better_compact.core.rules import PAIRED_CALLS, Rule
from better_compact.formats import Format, Message, Patches, authorship, blocks, without
from better_compact.formats.anthropic import joined, reasoning_part
from better_compact.formats.attachments import sealed_checkpoint, sealed_reasoning
from better_compact.formats.blocks import text_of
from better_compact.formats.cache_markers import carry_cache_markers
from better_compact.formats.openai_chat import RAW_INPUT, content_parts, parse_arguments
from better_compact.formats.tools import looks_failed

_OUTPUT_TYPES = ("function_call_output", "custom_tool_call_output")
_SERVER_TOOL_ITEMS = frozenset({"web_search_call", "file_search_call", "code_interpreter_call", "mcp_call"})
_SERVED_IDS = frozenset({"ws", "fs", "ci", "ig", "mcp"})
_BUILT_IN_CALLS = frozenset({"shell_call", "local_shell_call", "apply_patch_call", "computer_call"})
"""Their items have fixed shapes with no room for a stub, so they leave only with their step."""
_UPDATE = "configuration_update"
_BETWEEN_UPDATES = {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "[Archived]"}]}
_FRAME = ("type", "id", "call_id", *blocks.CACHE_MARKERS)


class OpenAIResponsesFormat(Format):
    name = "openai-responses"
    joins_replies = True
    rules = PAIRED_CALLS | Rule.UNIQUE_CALL_IDS
    is_wire = True

    def parts(self, message: Message) -> Sequence[Part]:
        kind = message.get("type") or ("item_reference" if message.keys() <= {"id", "type"} else "message")
        if kind == "item_reference":
            return [_referred_part(text_of(message, "id"))]
        if kind == "message":
            if "tool_calls" in message:
                raise ValueError("it has chat-style tool_calls")
            parts = content_parts(message)
            # A reasoning item needs the message that follows it, even one that says nothing.
            if message["role"] == "assistant" and "id" in message and all(p.kind is Kind.BLANK for p in parts):
                return [Part(Kind.SPEECH)]
            return parts or [Part(Kind.BLANK)]
        if kind == "reasoning":
            return [_reasoning_part(message)]
        if kind in ("function_call", "custom_tool_call"):
            custom = kind == "custom_tool_call"
            arguments = {RAW_INPUT: message["input"]} if custom else parse_arguments(message["arguments"])
            call_id, name = text_of(message, "call_id"), text_of(message, "name")
            awaits, tie = message.get("async") is True, _program_of(message)
            return [Part(Kind.CALL, call_id=call_id, name=name, arguments=arguments, awaits=awaits, tie=tie)]
        if kind in _OUTPUT_TYPES:
            text, attachments = blocks.flatten(message["output"])
            return [Part(Kind.RESULT, None, text, attachments, text_of(message, "call_id"), failed=looks_failed(text))]
        if kind.removesuffix("_output") in _BUILT_IN_CALLS:
            return [_built_in_part(kind, message)]
        return [_opaque_part(kind, message)]

    def rewrite(self, message: Message, changes: Sequence[tuple[Part, Change]]) -> Message:
        part, change = changes[0]
        if part.kind not in (Kind.CALL, Kind.RESULT):
            return {**message, "content": blocks.rewrite_blocks(message["content"], changes, _edit_block)}
        item = {**message, "call_id": change.call_id or message["call_id"]}
        if change.text is not None:
            item["output"] = blocks.replaced_content(message["output"], change.text, "input_text")
        return item

    def note(self, note: Note, beside: Message) -> Message:
        return {"type": "message", "role": "user", "content": [{"type": "input_text", "text": note.text}]}

    def answer(self, answer: Answer, call: Message) -> Message:
        return {"type": f"{call['type']}_output", "call_id": answer.call_id, "output": answer.text}

    def join(self, messages: Sequence[Message]) -> Message:
        return joined(messages, "input_text")

    def finish(self, messages: Sequence[Message], patches: Patches) -> None:
        keep_updates_apart(messages, patches)
        carry_cache_markers(messages, patches, "input_text")


def keep_updates_apart(
    messages: Sequence[Message],
    patches: Patches,
    item_in: Callable[[Message], Message | None] = lambda message: message,
    holding: Callable[[Message, Message], Message] = lambda message, item: item,
) -> None:
    """Two `configuration_update` items side by side are refused, so those that a cut brought together become one.

    A host that wraps its items says how to take one out of a message, and how to put another in.
    """
    previous: tuple[int, Message] | None = None
    last_patched = max(patches)
    for at in range(len(messages)):
        if previous is None and at > last_patched:
            return
        for message in patches.get(at, messages[at : at + 1]):
            if (item := item_in(message)) is None:
                continue
            if item.get("type") != _UPDATE:
                previous = None
                continue
            if previous and (merged := _as_one(previous[1], item)):
                patches[previous[0]] = patches.get(previous[0], [])[:-1]
                patches[at] = [holding(message, item := merged), *patches.get(at, ())[1:]]
            elif previous:
                patches[at] = [holding(message, dict(_BETWEEN_UPDATES)), *patches.get(at, [message])]
            previous = at, item


def _as_one(earlier: Message, later: Message) -> Message | None:
    """Each setting holds until it is changed. Two changes of tools are left for the provider to apply in turn."""
    if earlier.get("tools") and later.get("tools"):
        return None
    both = earlier.keys() & later.keys()
    nested = {key: earlier[key] | later[key] for key in both if type(earlier[key]) is type(later[key]) is dict}
    return earlier | {key: value for key, value in later.items() if value is not None} | nested


def _reasoning_part(item: Message) -> Part:
    pieces = [{**block, "type": "text"} for key in ("summary", "content") for block in item.get(key) or ()]
    text, _ = blocks.flatten(pieces)
    # A gateway to Claude carries the signature in one of these.
    remark = authorship.remark_in(text, item.get("signature") or item.get("encrypted_content"))
    if not item.get("encrypted_content"):
        return replace(reasoning_part(None, text, item.get("id"), bound=True), remark=remark)
    sealed = sealed_reasoning(text_of(item, "encrypted_content"))
    return Part(Kind.REASONING, None, text, (sealed,), bound=True, remark=remark)


def _referred_part(id: str) -> Part:
    """The provider holds the item. Only the start of its id tells what it is."""
    kind = id.partition("_")[0]
    if kind == "rs":
        return Part(Kind.REASONING, None, f"item_reference {id}", bound=True)
    if kind == "msg" or kind in _SERVED_IDS:
        return Part(Kind.SPEECH, None, f"item_reference {id}", bound=True, served=kind != "msg")
    if kind == "cmp":
        return Part(Kind.SYSTEM, None, f"item_reference {id}", checkpoint=True)
    return Part(Kind.CALL, call_id=UNSEEN_ID, name="item_reference", arguments={"id": id})


def _program_of(call: Message) -> str:
    """A program that runs on the server can call the client's tools."""
    return str((call.get("caller") or {}).get("caller_id", ""))


def _built_in_part(kind: str, item: Message) -> Part:
    call_id, fields = text_of(item, "call_id" if "call_id" in item else "id"), without(item, _FRAME)
    if kind in _BUILT_IN_CALLS:
        return Part(Kind.CALL, call_id=call_id, name=kind, arguments=fields, bound=True, tie=_program_of(item))
    output = item.get("output")
    if isinstance(output, dict) and (screenshot := blocks.attachment_of(output)):
        return Part(Kind.RESULT, None, blocks.unknown_text(without(fields, ["output"])), (screenshot,), call_id)
    return Part(Kind.RESULT, None, blocks.unknown_text(fields), call_id=call_id, failed=item.get("status") == "failed")


def _opaque_part(kind: str, item: Message) -> Part:
    if kind == "image_generation_call" and item.get("result"):
        picture = Attachment(f"image/{item.get('output_format') or 'png'}", text_of(item, "result"))
        return Part(Kind.SPEECH, None, blocks.unknown_text(without(item, ["result"])), (picture,), served=True)
    if sealed := item.get("encrypted_content"):
        if "compaction" in kind:
            return Part(Kind.SYSTEM, attachments=(sealed_checkpoint(sealed),), checkpoint=True)
        return Part(Kind.SYSTEM, attachments=(sealed_reasoning(sealed),))
    text = blocks.unknown_text(item)
    served = Part(Kind.SPEECH, None, text, bound=True, served=True)
    if kind in ("program", "program_output"):
        return replace(served, tie=text_of(item, "call_id"), awaits=kind == "program")
    if kind.endswith(("_call", "_request")):
        # An output or an approval that is not understood stays, so its call stays too.
        is_whole = kind in _SERVER_TOOL_ITEMS and not item.get("approval_request_id")
        return served if is_whole else replace(served, pinned=True)
    return Part(Kind.SYSTEM, None, text)


def _edit_block(block: blocks.Block, change: Change) -> blocks.Block:
    return block if change.text is None else blocks.replaced_text(block, change.text, "input_text")


FORMAT = OpenAIResponsesFormat()
