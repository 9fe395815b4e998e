"""OpenAI Responses, with the whole input in each request."""

import json
import time
from collections.abc import Iterator
from itertools import pairwise

from .openai_chat import openai_error
from .reply import Reply, ToolCall, Usage, new_id, pieces
from .request import (
    Block,
    Json,
    Refusal,
    Request,
    as_parts,
    content_block,
    digest,
    result_block,
    since_checkpoint,
    tool_block,
)

_ENCRYPTED = "scripted"


class OpenAIResponses:
    name = "openai-responses"
    error = staticmethod(openai_error)

    def __init__(self) -> None:
        # Clients may strip item ids, so reasoning is known by its encrypted content.
        self._calls_of_reasoning: dict[str, list[str]] = {}
        self._stored: dict[str, Json] = {}

    def blocks(self, body: Json) -> list[Block]:
        return [
            *map(tool_block, body.get("tools") or []),
            *(content_block("system", part) for part in as_parts(body.get("instructions") or None)),
            *since_checkpoint([block for item in _items(body) for block in _blocks(self._resolved(item))]),
        ]

    def _resolved(self, item: Json) -> Json:
        if item.get("type") != "item_reference":
            return item
        if item["id"] not in self._stored:
            raise Refusal("unknown_reference", f"Item with id '{item['id']}' not found.")
        return self._stored[item["id"]]

    def check(self, request: Request) -> None:
        if not _items(request.body):
            raise Refusal("empty_content", "Missing required parameter: 'input'.", "missing_required_parameter")
        # The calls that such a request answers are held by the provider.
        if not request.body.get("previous_response_id"):
            _check_pairs(request.blocks)
            self._check_reasoning(request.blocks)

    def _check_reasoning(self, blocks: list[Block]) -> None:
        issued = dict(self._calls_of_reasoning)
        for block, following in pairwise([*blocks, None]):
            if block.kind != "thinking":
                continue
            encrypted = block.raw.get("encrypted_content") or ""
            if encrypted.startswith(_ENCRYPTED) and encrypted != _sealed(encrypted.partition(":")[0]):
                raise Refusal(
                    "modified_thinking", "Encrypted content could not be verified.", "invalid_encrypted_content"
                )
            calls = issued.get(encrypted)
            is_alone = following is None or following.role != "assistant"
            if is_alone or (calls is not None and following.kind != "text" and following.call_id not in calls[:1]):
                raise Refusal(
                    "reasoning_without_follower",
                    f"Item '{block.raw.get('id')}' of type 'reasoning' was provided without its required following "
                    "item.",
                )
        reasoning_of_call = {call_id: encrypted for encrypted, calls in issued.items() for call_id in calls}
        latest = None
        for block in blocks:
            if block.kind == "thinking":
                latest = block.raw.get("encrypted_content")
            elif block.kind == "call" and reasoning_of_call.get(block.call_id, latest) != latest:
                raise Refusal(
                    "call_without_reasoning",
                    f"Item '{block.call_id}' of type '{block.raw['type']}' was provided without its required "
                    "'reasoning' item.",
                )

    def too_long(self, tokens: int, window: int) -> Refusal:
        message = "Your input exceeds the context window of this model. Please adjust your input and try again."
        return Refusal("too_long", message, "context_length_exceeded")

    def response(self, request: Request, reply: Reply, usage: Usage) -> Json:
        output: list[Json] = []
        if reply.thinking is not None:
            encrypted = _sealed(new_id(_ENCRYPTED))
            self._calls_of_reasoning[encrypted] = [call.id for call in reply.calls]
            summary = [{"type": "summary_text", "text": reply.thinking}]
            output.append({"type": "reasoning", "id": new_id("rs"), "summary": summary, "encrypted_content": encrypted})
        if reply.text:
            content = [{"type": "output_text", "text": reply.text, "annotations": []}]
            output.append(
                {"type": "message", "id": new_id("msg"), "role": "assistant", "status": "completed", "content": content}
            )
        output += map(_call_item, reply.calls)
        self._stored.update((item["id"], item) for item in output)
        return {
            "id": new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": request.body.get("model"),
            "status": "incomplete" if reply.cut_off else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if reply.cut_off else None,
            "output": output,
            "usage": {
                "input_tokens": usage.input,
                "input_tokens_details": {"cached_tokens": usage.cache_read},
                "output_tokens": usage.output,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": usage.input + usage.output,
            },
        }

    def stream(self, request: Request, response: Json) -> Iterator[str]:
        opening = response | {"status": "in_progress", "incomplete_details": None, "output": [], "usage": None}
        events = [("created", {"response": opening})]
        for index, item in enumerate(response["output"]):
            place = {"output_index": index, "item_id": item["id"]}
            events += [(kind, place | fields) for kind, fields in _item_events(item)]
        events.append((response["status"], {"response": response}))
        for number, (kind, fields) in enumerate(events):
            data = {"type": f"response.{kind}", "sequence_number": number, **fields}
            yield f"event: response.{kind}\ndata: {json.dumps(data)}\n\n"


def _sealed(content: str) -> str:
    return f"{content}:{digest(content)}"


def _call_item(call: ToolCall) -> Json:
    item = {"call_id": call.id, "name": call.name, "status": "completed"}
    if call.namespace:
        item["namespace"] = call.namespace
    if isinstance(call.input, str):
        return {"type": "custom_tool_call", "id": new_id("ctc"), "input": call.input, **item}
    return {"type": "function_call", "id": new_id("fc"), "arguments": call.arguments, **item}


def _item_events(item: Json) -> Iterator[tuple[str, Json]]:
    if item["type"] in ("message", "reasoning"):
        key, part_event, text_event = (
            ("content", "content_part", "output_text")
            if item["type"] == "message"
            else ("summary", "reasoning_summary_part", "reasoning_summary_text")
        )
        (part,), place = item[key], {f"{key}_index": 0}
        yield "output_item.added", {"item": item | {key: []}}
        yield f"{part_event}.added", place | {"part": part | {"text": ""}}
        yield from ((f"{text_event}.delta", place | {"delta": piece}) for piece in pieces(part["text"]))
        yield f"{text_event}.done", place | {"text": part["text"]}
        yield f"{part_event}.done", place | {"part": part}
    else:
        key = "arguments" if item["type"] == "function_call" else "input"
        yield "output_item.added", {"item": item | {key: "", "status": "in_progress"}}
        yield from ((f"{item['type']}_{key}.delta", {"delta": piece}) for piece in pieces(item[key]))
        yield f"{item['type']}_{key}.done", {key: item[key]}
    yield "output_item.done", {"item": item}


def _items(body: Json) -> list[Json]:
    return [{"role": "user", "content": body["input"]}] if isinstance(body["input"], str) else body["input"]


def _blocks(item: Json) -> list[Block]:
    match item.get("type", "message"):
        case "message":
            return [content_block(item["role"], part) for part in as_parts(item["content"])]
        case "additional_tools":
            return [tool_block(tool) for tool in item["tools"]]
        case "reasoning":
            return [Block("assistant", "thinking", "\n".join(part["text"] for part in item["summary"]), item)]
        case "function_call":
            return [Block("assistant", "call", item["arguments"], item, item["call_id"], item["name"])]
        case "custom_tool_call":
            return [Block("assistant", "call", item["input"], item, item["call_id"], item["name"])]
        case "function_call_output" | "custom_tool_call_output":
            return [result_block(item, item["call_id"], item["output"])]
        case "compaction":
            return [Block("system", "other", "A summary, whatever the length of its ciphertext.", item)]
        case kind:
            return [Block("assistant" if kind.endswith("_call") else "system", "other", json.dumps(item), item)]


def _check_pairs(blocks: list[Block]) -> None:
    seen: set[str] = set()
    waiting: list[str] = []
    may_wait = {block.call_id for block in blocks if block.raw.get("async")}
    for block in blocks:
        if block.kind == "call":
            if block.call_id in seen:
                raise Refusal("duplicate_call_id", f"Duplicate item found with call_id {block.call_id}.")
            seen.add(block.call_id)
            waiting.append(block.call_id)
        elif block.kind == "result":
            if block.call_id not in waiting:
                raise Refusal(
                    "orphan_result", f"No tool call found for function call output with call_id {block.call_id}."
                )
            waiting.remove(block.call_id)
    if waiting := [call_id for call_id in waiting if call_id not in may_wait]:
        raise Refusal("unanswered_call", f"No tool output found for function call {waiting[0]}.")
