"""Anthropic thinking signatures. Each carries what it is bound to, so any server instance can check it."""

import base64
from collections.abc import Sequence

from .request import Block, Refusal, digest, prefix_hashes

_MARK = "scripted:"


def sign_thinking(thinking: str, before: Sequence[Block]) -> str:
    prefix = prefix_hashes(block for block in before if block.kind != "thinking")[-1:]
    previous = [block.raw.get("signature") for block in before if block.kind == "thinking"][-1:]
    return base64.b64encode(f"{_MARK}{digest(thinking)}:{digest(prefix)}:{digest(previous)}".encode()).decode()


def check_thinking(blocks: Sequence[Block], *, binds: bool) -> None:
    hashes = iter(prefix_hashes(block for block in blocks if block.kind != "thinking"))
    prefix: list[str] = []
    previous: list[str] = []
    for block in blocks:
        if block.kind != "thinking":
            prefix = [next(hashes)]
            continue
        signature = block.raw.get("signature", "")
        if block.raw["type"] == "thinking" and not signature:
            raise Refusal("unsigned_thinking", "messages: thinking.signature: Field required")
        issued = _read(signature)
        if issued and issued[0] != digest(block.text):
            raise _invalid("modified_thinking", "`thinking` blocks cannot be modified")
        if binds:
            if not issued:
                raise _invalid("foreign_thinking", "It was not issued by this model")
            if issued[1] != digest(prefix):
                raise _invalid("thinking_prefix", "The block is bound to a different conversation prefix")
            if previous and issued[2] != digest(previous):
                raise _invalid("thinking_run", "Thinking blocks must form one unbroken run")
        previous = [signature]


def _read(signature: str) -> list[str]:
    try:
        text = base64.b64decode(signature).decode()
    except ValueError:
        return []
    fields = text.split(":")[1:]
    return fields if text.startswith(_MARK) and len(fields) == 3 else []


def _invalid(rule: str, why: str) -> Refusal:
    return Refusal(rule, f"messages: Invalid `signature` in `thinking` block. {why}.")
