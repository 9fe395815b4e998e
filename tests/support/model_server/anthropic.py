"""Anthropic Messages."""

import json
from collections.abc import Iterator
from itertools import groupby, pairwise

from .cache import markers
from .families import check_every_reply_reasons, needs_all_reasoning
from .reply import Fault, Reply, Usage, new_id, pieces
from .request import Block, Json, Refusal, Request, as_parts, content_block, result_block, since_checkpoint, tool_block
from .signatures import check_thinking, sign_thinking

MAX_CACHE_MARKERS = 4
_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    529: "overloaded_error",
}


class Anthropic:
    name = "anthropic"

    def __init__(self, *, binds_thinking: bool):
        self.binds_thinking = binds_thinking

    def blocks(self, body: Json) -> list[Block]:
        # Claude Code's billing line changes between requests, and is no part of the prompt.
        system = [
            part for part in as_parts(body.get("system") or None) if not part["text"].startswith("x-anthropic-billing")
        ]
        said = [_block(message["role"], part) for message in body["messages"] for part in as_parts(message["content"])]
        return [
            *map(tool_block, body.get("tools") or []),
            *(content_block("system", part) for part in system),
            *since_checkpoint(said),
        ]

    def check(self, request: Request) -> None:
        _check_content(request)
        _check_pairs(request.body["messages"])
        _check_system_messages(request.body["messages"])
        _check_server_tools(request.body["messages"])
        _check_cache_markers(request)
        if needs_all_reasoning(request):
            check_every_reply_reasons(request.body["messages"], _has_thinking)
        check_thinking(request.blocks, binds=self.binds_thinking)

    def too_long(self, tokens: int, window: int) -> Refusal:
        return Refusal("too_long", f"prompt is too long: {tokens} tokens > {window} maximum")

    def error(self, fault: Fault) -> Json:
        error = {"type": _ERROR_TYPES.get(fault.status, "api_error"), "message": fault.message}
        return {"type": "error", "error": error, "request_id": new_id("req")}

    def response(self, request: Request, reply: Reply, usage: Usage) -> Json:
        content: list[Json] = []
        if reply.thinking is not None:
            signature = sign_thinking(reply.thinking, request.blocks)
            content.append({"type": "thinking", "thinking": reply.thinking, "signature": signature})
        if reply.text:
            content.append({"type": "text", "text": reply.text})
        content += [{"type": "tool_use", "id": call.id, "name": call.name, "input": call.input} for call in reply.calls]
        return {
            "id": new_id("msg"),
            "type": "message",
            "role": "assistant",
            "model": request.body.get("model"),
            "content": content,
            "stop_reason": "max_tokens" if reply.cut_off else "tool_use" if reply.calls else "end_turn",
            "stop_sequence": None,
            "usage": {
                "input_tokens": usage.input - usage.cache_read - usage.cache_write,
                "cache_read_input_tokens": usage.cache_read,
                "cache_creation_input_tokens": usage.cache_write,
                "output_tokens": usage.output,
            },
        }

    def stream(self, request: Request, response: Json) -> Iterator[str]:
        usage = response["usage"]
        opening = response | {"content": [], "stop_reason": None, "usage": usage | {"output_tokens": 1}}
        yield _event("message_start", message=opening)
        for index, part in enumerate(response["content"]):
            empty, deltas = _in_deltas(part)
            yield _event("content_block_start", index=index, content_block=part | empty)
            yield from (_event("content_block_delta", index=index, delta=delta) for delta in deltas)
            yield _event("content_block_stop", index=index)
        yield _event(
            "message_delta", delta={"stop_reason": response["stop_reason"], "stop_sequence": None}, usage=usage
        )
        yield _event("message_stop")


def _event(kind: str, **fields: object) -> str:
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n"


def _in_deltas(part: Json) -> tuple[Json, list[Json]]:
    if part["type"] == "text":
        return {"text": ""}, [{"type": "text_delta", "text": piece} for piece in pieces(part["text"])]
    if part["type"] == "thinking":
        deltas = [{"type": "thinking_delta", "thinking": piece} for piece in pieces(part["thinking"])]
        return {"thinking": "", "signature": ""}, [*deltas, {"type": "signature_delta", "signature": part["signature"]}]
    arguments = pieces(json.dumps(part["input"]))
    return {"input": {}}, [{"type": "input_json_delta", "partial_json": piece} for piece in arguments]


def _block(role: str, part: Json) -> Block:
    match part["type"]:
        case "tool_use":
            return Block(role, "call", json.dumps(part["input"], ensure_ascii=False), part, part["id"], part["name"])
        case "tool_result":
            return result_block(part, part["tool_use_id"], part.get("content"))
        case "thinking" | "redacted_thinking":
            return Block(role, "thinking", part.get("thinking", ""), part)
        case "compaction":
            return Block(role, "other", part["content"] or "", part)
    return content_block(role, part)


def _has_thinking(message: Json) -> bool:
    return any(part["type"] == "thinking" for part in as_parts(message["content"]))


def _check_system_messages(messages: list[Json]) -> None:
    for index, (message, following) in enumerate(pairwise(messages)):
        if message["role"] == "system" and following["role"] != "assistant":
            raise Refusal(
                "system_placement",
                f"messages.{index}: role 'system' must be followed by an 'assistant' message or end the array",
            )


def _check_server_tools(messages: list[Json]) -> None:
    """A call may still be open in the turn under way, which is all since the person last wrote."""
    waiting: list[str] = []
    has_searched = False
    for message in messages:
        parts = as_parts(message["content"])
        if waiting and message["role"] == "user" and parts[0]["type"] == "text":
            raise Refusal("split_server_tool", f"messages: tool use {waiting[0]} was found without its result block")
        for part in parts:
            if part["type"] in ("server_tool_use", "mcp_tool_use"):
                waiting.append(part["id"])
            elif part["type"].endswith("_tool_result"):
                if part["tool_use_id"] not in waiting:
                    raise Refusal("split_server_tool", f"messages: unexpected `tool_use_id` {part['tool_use_id']}")
                waiting.remove(part["tool_use_id"])
                has_searched |= part["type"] == "web_search_tool_result"
            elif not has_searched and any("encrypted_index" in each for each in part.get("citations") or ()):
                raise Refusal("dangling_citation", "messages: Could not find search result for citation index.")


def _check_content(request: Request) -> None:
    messages = request.body["messages"]
    if not messages:
        raise Refusal("empty_content", "messages: at least one message is required")
    for index, message in enumerate(messages):
        is_prefill = index == len(messages) - 1 and message["role"] == "assistant"
        # A system message may carry only settings.
        if not message["content"] and not is_prefill and message["role"] != "system":
            raise Refusal(
                "empty_content",
                f"messages.{index}: all messages must have non-empty content "
                "except for the optional final assistant message",
            )
    lists = [message["content"] for message in messages if message["content"]]
    lists += [block.raw["content"] for block in request.results if isinstance(block.raw.get("content"), list)]
    for content in [request.body.get("system") or None, *lists]:
        for part in as_parts(content):
            if part["type"] == "text" and not part["text"].strip():
                problem = "contain non-whitespace text" if part["text"] else "be non-empty"
                raise Refusal("blank_text", f"messages: text content blocks must {problem}")


def _check_pairs(messages: list[Json]) -> None:
    seen: set[str] = set()
    waiting: list[str] = []
    # The API joins neighbouring messages of one role into a single turn.
    for role, turn in groupby(messages, key=lambda message: message["role"]):
        parts = [part for message in turn for part in as_parts(message["content"])]
        answered = [part["tool_use_id"] for part in parts if part["type"] == "tool_result"]
        for call_id in answered:
            if call_id not in waiting or role != "user":
                raise Refusal(
                    "orphan_result",
                    f"messages: unexpected `tool_use_id` found in `tool_result` blocks: {call_id}. Each `tool_result` "
                    "block must have a corresponding `tool_use` block in the previous message.",
                )
        if len(set(answered)) < len(answered):
            raise Refusal("duplicate_result", "messages: each tool_use must have a single result")
        if missing := [call_id for call_id in waiting if call_id not in answered]:
            raise _unanswered("unanswered_call", missing)
        if any(part["type"] != "tool_result" for part in parts[: len(answered)]):
            raise _unanswered("result_after_text", answered)
        waiting = [part["id"] for part in parts if part["type"] == "tool_use"]
        if len(set(waiting) - seen) < len(waiting):
            raise Refusal("duplicate_call_id", "messages: `tool_use` ids must be unique")
        seen.update(waiting)
    if waiting:
        raise _unanswered("unanswered_call", waiting)


def _unanswered(rule: str, call_ids: list[str]) -> Refusal:
    return Refusal(
        rule,
        f"messages: `tool_use` ids were found without `tool_result` blocks immediately after: {', '.join(call_ids)}. "
        "Each `tool_use` block must have a corresponding `tool_result` block in the next message.",
    )


def _check_cache_markers(request: Request) -> None:
    if any(markers(block) for block in request.of_kind("thinking")):
        raise Refusal("marker_on_thinking", "messages: thinking.cache_control: Extra inputs are not permitted")
    found = [marker for block in request.blocks for marker in markers(block)]
    if automatic := request.body.get("cache_control"):
        found.append(automatic)
    if len(found) > MAX_CACHE_MARKERS:
        raise Refusal(
            "too_many_markers",
            f"A maximum of {MAX_CACHE_MARKERS} blocks with cache_control may be provided. Found {len(found)}.",
        )
    is_long = [marker.get("ttl") == "1h" for marker in found]
    if is_long != sorted(is_long, reverse=True):
        raise Refusal("marker_order", "a ttl='1h' cache_control block must not come after a ttl='5m' one")
