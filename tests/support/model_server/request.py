"""A request as the model sees it: a flat run of blocks, whatever the protocol."""

import hashlib
import json
import re
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import pairwise, takewhile
from typing import Any, Literal

import toktok

from .reply import Answer, Usage

Json = dict[str, Any]
BLOCK_TOKENS = 3
IMAGE_TOKENS = 1_500
_canonical = json.JSONEncoder(sort_keys=True).encode

_SUMMARY_ORDER = re.compile(
    r"<summary> block|CONTEXT CHECKPOINT COMPACTION|context checkpoint summary|anchored summary|handoff document"
    r"|Return only the structured summary in the requested format",
    re.I,
)
_SUMMARIZER_ROLE = re.compile(
    r"context summarization (assistant|agent)|Summarize user.AI coding-assistant conversations", re.I
)


@lru_cache(maxsize=8192)
def count_tokens(text: str) -> int:
    # The tokenizer raises on the lone surrogates that JavaScript hosts can send.
    return toktok.batch_count([text.encode("utf-8", "replace").decode()], "o200k_base", threads=1)[0]


def digest(*values: Any) -> str:
    return hashlib.sha256(_canonical(values).encode()).hexdigest()[:24]


def as_parts(content: str | list[Json] | None) -> list[Json]:
    """Every API takes a bare string to mean one text part."""
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def unmarked(part: Json) -> Json:
    """The part without cache markers, which are not content."""
    bare = {key: value for key, value in part.items() if key not in ("cache_control", "prompt_cache_breakpoint")}
    if isinstance(bare.get("content"), str | list):
        bare["content"] = [unmarked(inner) for inner in as_parts(bare["content"])]
    return bare


@dataclass(frozen=True)
class Block:
    role: str
    kind: Literal["tool", "text", "image", "thinking", "call", "result", "other"]
    """`tool` is a tool's definition."""
    text: str
    raw: Json = field(repr=False)
    call_id: str = ""
    name: str = ""
    images: int = 0

    @property
    def tokens(self) -> int:
        return BLOCK_TOKENS + count_tokens(self.text) + self.images * IMAGE_TOKENS

    @cached_property
    def identity(self) -> str:
        return digest(self.role, unmarked(self.raw))


def _is_image(part: Json) -> bool:
    return part.get("type") in ("image", "image_url", "input_image")


def content_block(role: str, part: Json) -> Block:
    if _is_image(part):
        return Block(role, "image", "", part, images=1)
    if "text" in part:
        return Block(role, "text", part["text"], part)
    return Block(role, "other", json.dumps(unmarked(part), ensure_ascii=False), part)


def result_block(raw: Json, call_id: str, content: str | list[Json] | None) -> Block:
    inner = [content_block("tool", part) for part in as_parts(content)]
    text = "\n".join(block.text for block in inner if not block.images)
    return Block("tool", "result", text, raw, call_id, images=sum(block.images for block in inner))


def since_checkpoint(blocks: list[Block]) -> list[Block]:
    """A provider ignores the messages before its own last compaction."""
    starts = (at for at, block in enumerate(blocks) if block.raw.get("type") == "compaction")
    start = max(starts, default=0)
    return [block for at, block in enumerate(blocks) if at >= start or block.kind == "tool"]


def tool_block(tool: Json) -> Block:
    name = tool.get("function", tool).get("name") or tool.get("type", "")
    return Block("system", "tool", json.dumps(unmarked(tool), ensure_ascii=False), tool, name=name)


class Refusal(Exception):
    """A 400 that the real API would give. `rule` names the check, for tests."""

    def __init__(self, rule: str, message: str, code: str | None = None):
        super().__init__(f"{rule}: {message}")
        self.rule, self.message, self.code = rule, message, code


@dataclass(eq=False)
class Request:
    protocol: Literal["anthropic", "openai-chat", "openai-responses"]
    path: str
    headers: dict[str, str] = field(repr=False)
    """Names are in lower case."""
    raw: bytes = field(repr=False)
    body: Json = field(default_factory=dict, repr=False)
    blocks: list[Block] = field(default_factory=list, repr=False)
    received_at: float = field(default_factory=time.monotonic, repr=False)
    refusal: Refusal | None = None
    answer: Answer | None = field(default=None, repr=False)
    usage: Usage | None = None
    """The true usage, even where the reply reported another."""
    hung_up: bool = False
    """The client left before the answer was complete."""

    def of_kind(self, kind: str) -> list[Block]:
        return [block for block in self.blocks if block.kind == kind]

    @property
    def tool_names(self) -> list[str]:
        return [block.name for block in self.of_kind("tool")]

    @property
    def calls(self) -> list[Block]:
        return self.of_kind("call")

    @property
    def results(self) -> list[Block]:
        return self.of_kind("result")

    @property
    def user_texts(self) -> list[str]:
        return [block.text for block in self.of_kind("text") if block.role == "user"]

    @property
    def text(self) -> str:
        """All that the model reads, except tool definitions."""
        return "\n".join(block.text for block in self.blocks if block.kind != "tool")

    @cached_property
    def tokens(self) -> int:
        return sum(block.tokens for block in self.blocks)

    @property
    def is_summary(self) -> bool:
        """Whether this is a host's own compaction asking for a summary."""
        if self._codex_turn.get("request_kind", "").startswith("compact"):
            return True
        if any(block.raw.get("type") == "compaction_trigger" for block in self.blocks):
            return True
        system = "\n".join(block.text for block in self.of_kind("text") if block.role in ("system", "developer"))
        if _SUMMARIZER_ROLE.search(system):
            return True
        spoken = [block for block in self.blocks if block.role not in ("system", "developer")]
        return bool(spoken) and spoken[-1].role == "user" and bool(_SUMMARY_ORDER.search(spoken[-1].text))

    @property
    def is_handover(self) -> bool:
        """Whether it asks for a hand-over note. A host may add reminders of its own after the question."""
        since_the_reply = takewhile(lambda block: block.role != "assistant", reversed(self.blocks))
        return any(block.kind == "text" and block.text.startswith("[Hand-over request") for block in since_the_reply)

    @property
    def is_side(self) -> bool:
        """Whether this is a title or side-model request. Except for Codex's titles, those have no tools."""
        is_codex_title = self._codex_turn.get("thread_source") == "thread_title"
        return (is_codex_title or not self.tool_names) and not self.is_summary and not self.is_handover

    @property
    def is_agent(self) -> bool:
        return not self.is_side and not self.is_summary and not self.is_handover

    @property
    def _codex_turn(self) -> Json:
        return json.loads(self.headers.get("x-codex-turn-metadata", "{}"))


def prefix_hashes(blocks: Iterable[Block]) -> list[str]:
    """For each block, a hash of it and of everything before it."""
    hashes: list[str] = []
    for block in blocks:
        hashes.append(_chained(tuple(hashes[-1:]), block.identity))
    return hashes


_chained = lru_cache(maxsize=8192)(digest)


def prefix_changes(requests: Sequence[Request]) -> list[int]:
    """Indexes of the requests that do not extend the one before. Cache markers and key order do not count."""
    contents = [[block.identity for block in request.blocks] for request in requests]
    return [index for index, (old, new) in enumerate(pairwise(contents), 1) if new[: len(old)] != old]
