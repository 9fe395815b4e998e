"""OpenAI chat completions, and Gemini's thought signatures on top of them."""

import json
import time
from collections.abc import Iterator

from .families import (
    binds_thinking,
    check_every_reply_reasons,
    check_roles_alternate,
    needs_all_reasoning,
    roles_alternate,
)
from .reply import Fault, Reply, Usage, new_id, pieces
from .request import Block, Json, Refusal, Request, as_parts, content_block, digest, result_block, tool_block
from .signatures import check_thinking, sign_thinking


def openai_error(fault: Fault) -> Json:
    kind = "server_error" if fault.status >= 500 else "invalid_request_error"
    code = fault.code or ("rate_limit_exceeded" if fault.status == 429 else None)
    return {"error": {"message": fault.message, "type": kind, "param": None, "code": code}}


class OpenAIChat:
    name = "openai-chat"
    error = staticmethod(openai_error)

    def __init__(self, *, gemini_signatures: bool):
        self.gemini_signatures = gemini_signatures
        self.always_alternates = False
        """As a Mistral model that is served under another name."""

    def blocks(self, body: Json) -> list[Block]:
        tools = map(tool_block, body.get("tools") or [])
        return [*tools, *(block for message in body["messages"] for block in _blocks(message))]

    def check(self, request: Request) -> None:
        messages = request.body["messages"]
        _check_content(messages)
        _check_pairs(messages)
        if self.always_alternates or roles_alternate(request):
            check_roles_alternate(messages)
        if needs_all_reasoning(request):
            check_every_reply_reasons(messages, lambda message: "reasoning_content" in message)
        if binds_thinking(request):
            check_thinking([block for block in request.blocks if "reasoning_content" not in block.raw], binds=True)
        if self.gemini_signatures:
            _check_thought_signatures(messages)

    def too_long(self, tokens: int, window: int) -> Refusal:
        message = (
            f"This model's maximum context length is {window} tokens. However, your messages resulted in "
            f"{tokens} tokens. Please reduce the length of the messages."
        )
        return Refusal("too_long", message, "context_length_exceeded")

    def response(self, request: Request, reply: Reply, usage: Usage) -> Json:
        message: Json = {"role": "assistant", "content": reply.text or (None if reply.calls else "")}
        if reply.thinking is not None and binds_thinking(request):
            signed = {"text": reply.thinking, "signature": sign_thinking(reply.thinking, request.blocks)}
            message |= {"reasoning": reply.thinking, "reasoning_details": [{"type": "reasoning.text", **signed}]}
        elif reply.thinking is not None:
            message["reasoning_content"] = reply.thinking
        if reply.calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in reply.calls
            ]
            if self.gemini_signatures:
                first = message["tool_calls"][0]
                first["extra_content"] = {"google": {"thought_signature": _thought_signature(first)}}
        finish = "length" if reply.cut_off else "tool_calls" if reply.calls else "stop"
        return {
            "id": new_id("chatcmpl"),
            "object": "chat.completion",
            "created": int(time.time()),
            "model": request.body.get("model"),
            "choices": [{"index": 0, "message": message, "finish_reason": finish}],
            "usage": {
                "prompt_tokens": usage.input,
                "completion_tokens": usage.output,
                "total_tokens": usage.input + usage.output,
                "prompt_tokens_details": {"cached_tokens": usage.cache_read},
            },
        }

    def stream(self, request: Request, response: Json) -> Iterator[str]:
        def chunk(choices: list[Json], usage: Json | None = None) -> str:
            fields = {"object": "chat.completion.chunk", "choices": choices, "usage": usage}
            return f"data: {json.dumps(response | fields)}\n\n"

        (choice,) = response["choices"]
        for delta in _deltas(choice["message"]):
            yield chunk([{"index": 0, "delta": delta, "finish_reason": None}])
        yield chunk([{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}])
        if (request.body.get("stream_options") or {}).get("include_usage"):
            yield chunk([], response["usage"])
        yield "data: [DONE]\n\n"


def _deltas(message: Json) -> Iterator[Json]:
    yield {"role": "assistant", "content": ""}
    if "reasoning_details" in message:
        yield {key: message[key] for key in ("reasoning", "reasoning_details")}
    for key in ("reasoning_content", "content"):
        yield from ({key: piece} for piece in pieces(message.get(key) or ""))
    for index, call in enumerate(message.get("tool_calls", [])):
        yield {"tool_calls": [call | {"index": index, "function": call["function"] | {"arguments": ""}}]}
        for piece in pieces(call["function"]["arguments"]):
            yield {"tool_calls": [{"index": index, "function": {"arguments": piece}}]}


def _blocks(message: Json) -> Iterator[Block]:
    role = message["role"]
    if role == "tool":
        yield result_block(message, message["tool_call_id"], message["content"])
        return
    if thinking := message.get("reasoning_content"):
        yield Block(role, "thinking", thinking, {"reasoning_content": thinking})
    for signed in message.get("reasoning_details") or message.get("thinking_blocks") or ():
        yield Block(role, "thinking", signed.get("text") or signed.get("thinking", ""), signed)
    yield from (content_block(role, part) for part in as_parts(message.get("content") or None))
    for call in message.get("tool_calls") or []:
        tool = call.get("function") or call["custom"]
        yield Block(role, "call", tool["arguments" if "function" in call else "input"], call, call["id"], tool["name"])


def _check_content(messages: list[Json]) -> None:
    if not messages:
        raise Refusal("empty_content", "Invalid 'messages': empty array.", "empty_array")
    for index, message in enumerate(messages):
        for key in ("content", "tool_calls"):
            if message.get(key) == []:
                raise Refusal("empty_content", f"Invalid 'messages[{index}].{key}': empty array.", "empty_array")
        if message.get("content") is None and not message.get("tool_calls"):
            raise Refusal("empty_content", f"Invalid value for 'messages[{index}].content': expected a string.")


def _check_pairs(messages: list[Json]) -> None:
    seen: set[str] = set()
    waiting: list[str] = []
    for message in [*messages, {"role": "end"}]:
        if message["role"] == "tool":
            if message["tool_call_id"] not in waiting:
                raise Refusal(
                    "orphan_result",
                    "Invalid parameter: messages with role 'tool' must be a response to a preceding message with "
                    "'tool_calls'.",
                )
            waiting.remove(message["tool_call_id"])
            continue
        if waiting:
            raise Refusal(
                "unanswered_call",
                "An assistant message with 'tool_calls' must be followed by tool messages responding to each "
                f"'tool_call_id'. The following tool_call_ids did not have response messages: {', '.join(waiting)}",
            )
        waiting = [call["id"] for call in message.get("tool_calls") or []]
        if len(set(waiting) - seen) < len(waiting):
            raise Refusal("duplicate_call_id", "Invalid parameter: Duplicate value for 'tool_call_id'.")
        seen.update(waiting)


def _thought_signature(call: Json) -> str:
    return digest("thought", call["id"])


def _check_thought_signatures(messages: list[Json]) -> None:
    turn_start = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=0)
    for message in messages[turn_start:]:
        for first in (message.get("tool_calls") or [])[:1]:
            signature = first.get("extra_content", {}).get("google", {}).get("thought_signature")
            if signature not in (_thought_signature(first), "skip_thought_signature_validator"):
                raise Refusal("thought_signature", f"Function call {first['id']} is missing a valid thought_signature.")
