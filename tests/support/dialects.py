"""Each format's way to write a session, and the provider's view of the result. Nothing here uses the product."""

from support.model_server import Reply, Usage
from support.model_server.anthropic import Anthropic
from support.model_server.openai_chat import OpenAIChat
from support.model_server.openai_responses import OpenAIResponses
from support.model_server.request import Request

SYSTEM = "You are a careful engineer. Never push to main."
UNKNOWN_FIELD = {"x_future": {"kept": [1, 2]}}
"""Every prompt carries it."""


class Dialect:
    """`opening`, `prompt` and `step` return the native messages to append."""

    model = "scripted"
    history_key = "messages"

    def opening(self):
        return []

    def step(self, request, reply, answered):
        return self.reply(request, reply) + (self.results(answered) if answered else [])

    def on_wire(self, messages):
        return messages

    def request(self, messages):
        body = {"model": self.model, self.history_key: self.on_wire(messages)}
        return Request(self.provider.name, "", {}, b"", body, self.provider.blocks(body))

    def _response(self, request, reply: Reply):
        return self.provider.response(request, reply, Usage(0))


class AnthropicDialect(Dialect):
    format = "anthropic"

    def __init__(self):
        self.provider = Anthropic(binds_thinking=self.model == BindingDialect.model)

    def prompt(self, text):
        return [{"role": "user", "content": [{"type": "text", "text": text}], **UNKNOWN_FIELD}]

    def reply(self, request, reply):
        return [{"role": "assistant", "content": self._response(request, reply)["content"]}]

    def results(self, answered):
        blocks = [
            {"type": "tool_result", "tool_use_id": call_id, "content": call.output, "is_error": call.failed}
            for call_id, call in answered
        ]
        return [{"role": "user", "content": blocks}]


class BindingDialect(AnthropicDialect):
    """A model that ties thinking to its prefix."""

    model = "claude-opus-5-5"


class ChatDialect(Dialect):
    format = "openai-chat"

    def __init__(self):
        self.provider = OpenAIChat(gemini_signatures=False)

    def opening(self):
        return [{"role": "system", "content": SYSTEM}]

    def prompt(self, text):
        return [{"role": "user", "content": text, **UNKNOWN_FIELD}]

    def reply(self, request, reply):
        return [self._response(request, reply)["choices"][0]["message"]]

    def results(self, answered):
        return [{"role": "tool", "tool_call_id": call_id, "content": call.output} for call_id, call in answered]


class ResponsesDialect(Dialect):
    format = "openai-responses"
    history_key = "input"

    def __init__(self):
        self.provider = OpenAIResponses()

    def opening(self):
        return [{"type": "message", "role": "developer", "content": [{"type": "input_text", "text": SYSTEM}]}]

    def prompt(self, text):
        return [{"type": "message", "role": "user", "content": [{"type": "input_text", "text": text}], **UNKNOWN_FIELD}]

    def reply(self, request, reply):
        return self._response(request, reply)["output"]

    def results(self, answered):
        return [
            {"type": "function_call_output", "call_id": call_id, "output": call.output} for call_id, call in answered
        ]


WIRE_DIALECTS = [AnthropicDialect, BindingDialect, ChatDialect, ResponsesDialect]
