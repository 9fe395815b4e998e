"""A `tool` part, which holds a call and its result together."""

from better_compact.formats.base import without
from better_compact.formats.blocks import Block, attachment_of, text_of
from better_compact.history.parts import Attachment, Kind, Part
from better_compact.plan.layout import Change

_CLEARED = "[Old tool result content cleared]"
_INTERRUPTED = "[Tool execution was interrupted]"


def tool_parts(block: Block, slot: int) -> tuple[Part, Part]:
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
    state = {**block["state"], "input": without(block["state"]["input"], change.omit)}
    return {**block, "state": state if change.text is None else _with_output(state, change.text)}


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
