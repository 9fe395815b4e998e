"""Pydantic AI's messages. Each is read beside a copy of its parts' fields, which shows an edit made in place."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pydantic_ai import messages as native

from better_compact.core.history import Attachment, Kind, Part
from better_compact.core.layout import Change, Note
from better_compact.core.tokens import ATTACHMENT_TOKENS
from better_compact.formats import Format, Message, Patches, authorship, blocks
from better_compact.formats.attachments import sealed_reasoning, sized
from better_compact.formats.tools import looks_failed


def readable(message: native.ModelMessage) -> Message:
    return {"message": message, "parts": list(map(_fields_of, message.parts))}


def _fields_of(part: object) -> Message:
    return {key: value for key, value in vars(part).items() if key in ("content", "args")}


class PydanticAIFormat(Format):
    """A part's slot is its index, with that of an item where it is a prompt of several."""

    name = "pydantic-ai"

    def parts(self, message: Message) -> Sequence[Part]:
        own = message["message"]
        read = _reply_parts if isinstance(own, native.ModelResponse) else _request_parts
        # The provider's adapter drops blank text.
        return [each for at, part in enumerate(own.parts) for each in read(part, at) if each.kind is not Kind.BLANK]

    def rewrite(self, message: Message, changes: Sequence[tuple[Part, Change]]) -> Message:
        by_slot = {part.slot: change for part, change in changes}
        parts = (_changed(part, at, by_slot) for at, part in enumerate(message["message"].parts))
        return {"message": replace(message["message"], parts=[part for part in parts if part is not None])}

    def note(self, note: Note, beside: Message) -> Message:
        # A fixed time, so that one plan always gives equal messages.
        time = beside["message"].timestamp
        return {"message": native.ModelRequest([native.UserPromptPart(note.text, timestamp=time)], timestamp=time)}

    def finish(self, messages: Sequence[Message], patches: Patches) -> None:
        """The SDK's own parts must outlive a message that loses all that the model reads."""
        for at, patch in patches.items():
            own = messages[at]["message"]
            unread = [part for part in own.parts if _is_bookkeeping(part)]
            if unread and not any(part is unread[0] for new in patch for part in new["message"].parts):
                patch.append({"message": replace(own, parts=unread)})


def _is_bookkeeping(part: Any) -> bool:
    return str(part.part_kind).endswith(("-delta", "-baseline"))


def _request_parts(part: Any, at: int) -> list[Part]:
    if isinstance(part, native.UserPromptPart):
        items = [part.content] if isinstance(part.content, str) else part.content
        return [_prompt_part(item, (at, n)) for n, item in enumerate(items) if not isinstance(item, native.CachePoint)]
    if isinstance(part, native.ToolReturnPart):
        contents = part.content_items(mode="str", wrap_if_error=False)
        links = [_link(each) for each in contents if not isinstance(each, str | native.BinaryContent)]
        text = "\n".join(filter(None, [part.model_response_str(wrap_if_error=False), *links]))
        files = tuple(_attachment(each) for each in contents if isinstance(each, native.BinaryContent))
        failed = part.outcome != "success" or looks_failed(text)
        # The SDK reads a typed result, such as which tools a search loaded, back from the history.
        result = Part(Kind.RESULT, at, text, files, part.tool_call_id, failed=failed, pinned=bool(part.tool_kind))
        return [authorship.from_person(result) if part.outcome == "denied" else result]
    if part.part_kind == "retry-prompt" and part.tool_name:
        return [Part(Kind.RESULT, at, part.model_response(), call_id=part.tool_call_id, failed=True, bound=True)]
    if part.part_kind in ("retry-prompt", "retry-feedback"):
        return [Part(Kind.EVENT, at, part.model_response())]
    return [] if _is_bookkeeping(part) else [Part(Kind.SYSTEM, at, _text_of(part))]


def _prompt_part(item: Any, slot: tuple[int, int]) -> Part:
    if isinstance(item, str | native.TextContent):
        return authorship.prompt(item if isinstance(item, str) else item.content, slot)
    if isinstance(item, native.BinaryContent):
        # Audio may be the person's spoken words, so it stays.
        return Part(Kind.SYSTEM if item.is_audio else Kind.EVENT, slot, attachments=(_attachment(item),))
    return Part(Kind.SYSTEM, slot, attachments=(Attachment("text/uri-list", _link(item), ATTACHMENT_TOKENS),))


def _reply_parts(part: Any, at: int) -> list[Part]:
    if isinstance(part, native.TextPart):
        return [blocks.assistant_text_part(part.content, at)]
    if isinstance(part, native.ToolCallPart):
        id, name, arguments = part.tool_call_id, part.tool_name, part.args_as_dict()
        return [Part(Kind.CALL, at, call_id=id, name=name, arguments=arguments, pinned=bool(part.tool_kind))]
    if isinstance(part, native.ThinkingPart):
        # OpenAI's reasoning has an id, and the calls that follow it are refused without it.
        is_sealed = part.signature and (part.id or not part.content)
        sealed = (sealed_reasoning(part.signature),) if part.signature and is_sealed else ()
        bound, signature = part.id not in (None, "redacted_thinking"), part.signature or ""
        remark = authorship.remark_in(part.content, signature)
        return [Part(Kind.REASONING, at, part.content, sealed, bound=bound, remark=remark, signature=signature)]
    if isinstance(part, native.FilePart):
        return [Part(Kind.SPEECH, at, attachments=(_attachment(part.content),))]
    if isinstance(part, native.NativeToolCallPart):
        return [Part(Kind.SPEECH, at, f"{part.tool_name}\n{part.args_as_json_str()}", pinned=bool(part.tool_kind))]
    if isinstance(part, native.NativeToolReturnPart):
        return [Part(Kind.SPEECH, at, part.model_response_str(), pinned=bool(part.tool_kind))]
    return [Part(Kind.SPEECH, at, _text_of(part), pinned=True)]


def _changed(part: Any, at: int, changes: dict[Any, Change]) -> Any:
    """None where it is removed."""
    if isinstance(part, native.UserPromptPart):
        return _changed_prompt(part, {slot[1]: each for slot, each in changes.items() if _is_within(slot, at)})
    change = changes.get(at)
    if change is None or change.remove:
        return None if change else part
    if change.text is None or isinstance(
        part, native.FilePart | native.NativeToolCallPart | native.NativeToolReturnPart
    ):
        return part
    return replace(part, content=change.text)


def _is_within(slot: Any, at: int) -> bool:
    return isinstance(slot, tuple) and slot[0] == at


def _changed_prompt(part: native.UserPromptPart, changes: dict[int, Change]) -> native.UserPromptPart | None:
    if not changes:
        return part
    items = enumerate([part.content] if isinstance(part.content, str) else part.content)
    kept = [changes.get(n, Change()).text or item for n, item in items if not changes.get(n, Change()).remove]
    return replace(part, content=kept) if any(not isinstance(item, native.CachePoint) for item in kept) else None


def _attachment(file: native.BinaryContent) -> Attachment:
    return sized(file.media_type, file.base64)


def _link(file: Any) -> str:
    return str(getattr(file, "url", None) or file.file_id)


def _text_of(part: Any) -> str:
    texts = (getattr(part, key, None) for key in ("content", "summary", "transcript"))
    return next((text for text in texts if isinstance(text, str)), "")


FORMAT = PydanticAIFormat()
