"""What the host adds to the conversation. Older versions store only a payload, and render it on resume."""

from collections.abc import Sequence

from better_compact.core.history import Attachment, Kind, Part
from better_compact.core.text import readable
from better_compact.formats import Message, authorship, blocks, without
from better_compact.formats.blocks import Block
from better_compact.hosts.claude_code.own_lines import STUB, mark_of, marked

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
SPOKEN_HOOKS = ("SessionStart", "UserPromptSubmit")
"""The plain output of any other hook is not sent."""
_RENDERING = ("rendered", "renderedRole", "renderedBesideToolResult")


def attachment_type(entry: Message) -> str:
    return str(entry["attachment"].get("type")) if entry["type"] == "attachment" else ""


def attachment_parts(entry: Message) -> Sequence[Part]:
    payload = entry["attachment"]
    name = payload["type"]
    if name == "queued_command":
        return _queued(entry)
    text, pictures = rendering_of(entry) if entry.get("rendered") else (_unrendered(payload), ())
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


def rendering_of(entry: Message) -> tuple[str, tuple[Attachment, ...]]:
    return blocks.flatten([block for piece in entry["rendered"] for block in blocks.blocks_of(piece["content"])])


def _unrendered(payload: Block) -> str:
    name = payload["type"]
    if name not in _KINDS:
        return ""
    if name == "hook_success":
        return str(payload.get("content") or "") if payload.get("hookEvent") in SPOKEN_HOOKS else ""
    return readable(without(payload, ("toolUseID", "addedNames", "names", "digests")))
