"""Which of a session's stored messages OpenCode 2 sends, and how a cut is written into an export of them."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from better_compact.engine.outcome import Outcome
from better_compact.formats import Message, apply_patches, without
from better_compact.formats.blocks import Block
from better_compact.hosts.opencode.replies import replies_newest_first
from better_compact.hosts.opencode.v2.format import MARK
from better_compact.hosts.opencode.v2.sent import ORIGIN, sent_for


def in_context(messages: Sequence[Message], revert: Block | None = None) -> list[int]:
    """Indexes, from the latest native summary on. `revert` names the first message that the person has undone."""
    undone = revert and revert.get("messageID")
    stop = next((at for at, message in enumerate(messages) if message["id"] == undone), len(messages))
    summaries = (at for at in reversed(range(stop)) if messages[at]["type"] == "compaction")
    return list(range(next((at for at in summaries if messages[at]["status"] == "completed"), 0), stop))


def is_well_formed(message: Message) -> bool:
    return type(message["id"]) is str and type(message["type"]) is str and "created" in message["time"]


def compacted(stored: list[Message], live: list[int], outcome: Outcome) -> list[Message]:
    patches = {live[at]: [each for message in new for each in _stored(message)] for at, new in outcome.patches.items()}
    messages = apply_patches(stored, patches)
    size = outcome.report.tokens_after
    last = next((reply for reply in replies_newest_first(messages) if reply.input_tokens), None)
    if last and last.at >= live[0] and last.input_tokens > size:
        # OpenCode decides to summarize by this reply's usage. The costs and the session's totals stay.
        tokens = {**messages[last.at]["tokens"], "input": size, "cache": {"read": 0, "write": 0}}
        messages[last.at] = {**messages[last.at], "tokens": tokens}
    return messages


def _stored(message: Message) -> Iterator[Message]:
    """The stored messages for which OpenCode would send what a patch left under `sent`."""
    if "sent" not in message:
        yield message
        return
    original = without(message, ["sent"])
    blocks = [block for sent in message["sent"] for block in sent["content"]]
    if message["type"] == "assistant":
        yield {**original, "content": list(_content(original, blocks))}
    elif message["type"] == "user":
        yield from _prompts(original, blocks)
    elif message["type"] in ("synthetic", "skill"):
        yield {**original, "text": blocks[0]["text"]}
    else:
        yield _event(original, original["id"], blocks[0]["text"])


def _content(message: Message, kept: list[Block]) -> Iterator[Block]:
    before = {(block[ORIGIN], block["type"]): block for sent in sent_for(message) for block in sent["content"]}
    after = {(block[ORIGIN], block["type"]): block for block in kept}
    for at, block in enumerate(message["content"]):
        key = at, "tool-call" if block["type"] == "tool" else block["type"]
        if key not in before:
            yield block
        elif key in after and block["type"] == "tool":
            result = after.get((at, "tool-result"))
            stub = result["result"] if result and result["result"] != before[at, "tool-result"]["result"] else None
            yield {**block, "id": after[key]["id"], "state": _state(block["state"], after[key]["input"], stub)}
        elif key in after:
            yield {**block, "text": after[key]["text"]}


def _state(state: Block, arguments: object, stub: Block | None) -> Block:
    if stub is None:
        return {**state, "input": arguments}
    if stub["type"] == "error":
        return {**without(state, ["content"]), "input": arguments, "error": stub["value"]["error"]}
    return {**state, "input": arguments, "content": [{"type": "text", "text": stub["value"]}]}


def _prompts(message: Message, kept: list[Block]) -> Iterator[Message]:
    """A prompt has no place for a stub of a file. So from the first changed file on, each block becomes a message."""
    [before] = sent_for(message)
    prompt: Message = {**without(message, ["files", "skills"]), "text": ""}
    following: list[Block] = []
    for (field, at), group in groupby(kept, key=lambda block: block[ORIGIN]):
        blocks = list(group)
        if field == "text":
            prompt["text"] = blocks[0]["text"]
        elif field == "skills":
            prompt.setdefault("skills", []).append({**message["skills"][at], "text": blocks[0]["text"]})
        elif not following and blocks == [block for block in before["content"] if block[ORIGIN] == [field, at]]:
            prompt.setdefault("files", []).append(message["files"][at])
        else:
            following += blocks
    yield prompt
    for number, block in enumerate(following):
        id = f"{message['id']}{number}"
        if block["type"] == "text":
            yield _event(message, id, block["text"])
        else:
            file = {**message["files"][block[ORIGIN][1]], "source": {"type": "inline"}}
            yield {"id": id, "type": "user", "time": message["time"], "text": "", "files": [file]}


def _event(beside: Message, id: str, text: str) -> Message:
    time = {"created": beside["time"]["created"]}
    return {"id": id, "type": "synthetic", "time": time, "text": text, "metadata": {MARK: "event"}}
