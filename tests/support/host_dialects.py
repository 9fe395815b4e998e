"""The hosts' own formats, each with a plain rendering of how its host puts messages on the wire."""

from itertools import count, groupby

from support import opencode2_messages as opencode2
from support import opencode_messages as opencode
from support.dialects import UNKNOWN_FIELD, AnthropicDialect, ResponsesDialect
from support.model_server.request import as_parts

_numbers = count(1)


def _merged(messages):
    runs = groupby((message for message in messages if message["content"]), key=lambda message: message["role"])
    return [{"role": role, "content": [b for m in run for b in as_parts(m["content"])]} for role, run in runs]


class ClaudeCodeDialect(AnthropicDialect):
    """One line for each block."""

    format = "claude-code"

    def prompt(self, text):
        return [{**line, **UNKNOWN_FIELD} for line in self._lines(super().prompt(text))]

    def step(self, request, reply, answered):
        return self._lines(super().step(request, reply, answered))

    def on_wire(self, messages):
        return _merged(line["message"] for line in messages)

    def _lines(self, messages):
        return [
            {
                "type": each["role"],
                "uuid": f"line-{next(_numbers)}",
                "message": {"role": each["role"], "content": [block]},
            }
            for each in messages
            for block in each["content"]
        ]


class PiDialect(AnthropicDialect):
    format = "pi"

    def reply(self, request, reply):
        (message,) = super().reply(request, reply)
        return [{**message, "content": list(map(self._to_pi, message["content"])), "api": "anthropic-messages"}]

    def results(self, answered):
        return [
            {"role": "toolResult", "toolCallId": call_id, "content": as_parts(call.output), "isError": call.failed}
            for call_id, call in answered
        ]

    def on_wire(self, messages):
        return _merged(map(self._from_pi, messages))

    def _to_pi(self, block):
        if block["type"] == "tool_use":
            return {"type": "toolCall", "id": block["id"], "name": block["name"], "arguments": block["input"]}
        return block

    def _from_pi(self, message):
        if message["role"] == "toolResult":
            text = "".join(block.get("text", "") for block in message["content"])
            return {"role": "user", "content": [_result(message["toolCallId"], text)]}
        content = [
            _call(block["id"], block["name"], block["arguments"]) if block["type"] == "toolCall" else block
            for block in message["content"]
        ]
        return {"role": message["role"], "content": content}


class OpenCodeDialect(AnthropicDialect):
    """A call and its result are one part."""

    format = "opencode"

    def prompt(self, text):
        return [{**opencode.user(text), **UNKNOWN_FIELD}]

    def step(self, request, reply, answered):
        parts = []
        for block in self._response(request, reply)["content"]:
            if block["type"] == "thinking":
                parts.append(opencode.reasoning(block["thinking"], anthropic={"signature": block["signature"]}))
            elif block["type"] == "text":
                parts.append(block["text"])
        for call_id, call in answered:
            state = {"status": "error", "error": call.output} if call.failed else None
            parts.append({**opencode.tool(call.name, call.output, state=state, **call.arguments), "callID": call_id})
        return [opencode.assistant(*parts)]

    def on_wire(self, messages):
        wire = []
        for message in messages:
            content, results = [], []
            for part in message["parts"]:
                if part["type"] == "text":
                    content.append({"type": "text", "text": part["text"]})
                elif part["type"] == "reasoning":
                    content.append({"type": "thinking", "thinking": part["text"], **part["metadata"]["anthropic"]})
                elif part["type"] == "tool":
                    state = part["state"]
                    content.append(_call(part["callID"], part["tool"], state["input"]))
                    results.append(_result(part["callID"], state["error" if state["status"] == "error" else "output"]))
            wire += [{"role": message["info"]["role"], "content": content}, {"role": "user", "content": results}]
        return _merged(wire)


class OpenCode2Dialect(AnthropicDialect):
    """As the shim hands a request over: each stored message, with what is `sent` for it."""

    format = "opencode"

    def prompt(self, text):
        stored = opencode2.user(text)
        sent = {"id": stored["id"], "role": "user", "content": [{"type": "text", "text": text}]}
        return [{**stored, "sent": [sent], **UNKNOWN_FIELD}]

    def step(self, request, reply, answered):
        stored, content, results = opencode2.message("assistant", model=opencode2.MODEL), [], []
        for block in self._response(request, reply)["content"]:
            if block["type"] == "thinking":
                notes = {"anthropic": {"signature": block["signature"]}}
                content.append({"type": "reasoning", "text": block["thinking"], "providerMetadata": notes})
            elif block["type"] == "text":
                content.append(block)
        for call_id, call in answered:
            names, error = {"id": call_id, "name": call.name}, {"type": "tool.execution", "message": call.output}
            result = {"type": "text", "value": call.output}
            if call.failed:
                result = {"type": "error", "value": {"error": error, "content": []}}
            content.append({"type": "tool-call", **names, "input": call.arguments})
            results.append({"role": "tool", "content": [{"type": "tool-result", **names, "result": result}]})
        return [{**stored, "sent": [{"id": stored["id"], "role": "assistant", "content": content}, *results]}]

    def on_wire(self, messages):
        sent = (each for message in messages for each in message["sent"])
        return _merged(
            {"role": each["role"].replace("tool", "user"), "content": list(map(self._lowered, each["content"]))}
            for each in sent
        )

    def _lowered(self, block):
        if block["type"] == "reasoning":
            return {"type": "thinking", "thinking": block["text"], **block["providerMetadata"]["anthropic"]}
        if block["type"] == "tool-call":
            return _call(block["id"], block["name"], block["input"])
        if block["type"] == "tool-result":
            value = block["result"]["value"]
            return _result(block["id"], value if isinstance(value, str) else value["error"]["message"])
        return block


class CodexDialect(ResponsesDialect):
    format = "codex"

    def opening(self):
        return self._lines(super().opening())

    def prompt(self, text):
        return [{**line, **UNKNOWN_FIELD} for line in self._lines(super().prompt(text))]

    def step(self, request, reply, answered):
        return self._lines(super().step(request, reply, answered))

    def on_wire(self, messages):
        return [line["payload"] for line in messages]

    def _lines(self, items):
        return [{"type": "response_item", "payload": item} for item in items]


def _call(call_id, name, arguments):
    return {"type": "tool_use", "id": call_id, "name": name, "input": arguments}


def _result(call_id, text):
    return {"type": "tool_result", "tool_use_id": call_id, "content": text}


HOST_DIALECTS = [ClaudeCodeDialect, PiDialect, OpenCodeDialect, CodexDialect, OpenCode2Dialect]
