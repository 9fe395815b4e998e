"""Dialects that write a session in the shapes that a provider's stricter rules are about."""

from dataclasses import replace
from itertools import count

from support.dialects import AnthropicDialect, BindingDialect, ChatDialect, ResponsesDialect
from support.host_dialects import PiDialect
from support.model_server.anthropic import Anthropic
from support.proxy import TOOLS
from support.steps import log

ORDER = "From now on, touch only table {}."


class SystemMessages(BindingDialect):
    """As Claude Code sends them: a reminder after most steps, and now and then an order."""

    def __init__(self):
        super().__init__()
        self.steps = count()

    def prompt(self, text):
        return [*super().prompt(text), {"role": "system", "content": "Be brief.", "output_config": {"effort": "low"}}]

    def step(self, request, reply, answered):
        n = next(self.steps)
        said = ORDER.format(n) if n % 7 == 3 else f"<total_tokens>{99_000 - n} tokens left</total_tokens>"
        system = [{"role": "system", "content": said}] if answered and n % 4 else []
        return [*super().step(request, reply, answered), *system]


class ServerTools(AnthropicDialect):
    """Every other step runs a tool on the server, whose result comes in the same reply or in the next."""

    def __init__(self):
        super().__init__()
        self.steps, self.owed = count(), []

    def step(self, request, reply, answered):
        n, (message, *results) = next(self.steps), super().step(request, reply, answered)
        use, name = [("server_tool_use", "web_search"), ("mcp_tool_use", "mcp"), ("server_tool_use", "code_execution")][
            n % 3
        ]
        call = {"type": use, "id": f"srv_{n}", "name": name, "input": {"n": n}}
        result = {"type": f"{name}_tool_result", "tool_use_id": f"srv_{n}", "content": log(n, 25)}
        said, owed, self.owed = message["content"], self.owed, []
        if answered and n % 3 == 0 and not owed:
            said, self.owed = [*said, call], [result]
        elif n % 2 or not answered:
            cited = {"citations": [{"encrypted_index": "x"}]} if name == "web_search" else {}
            said = [call, result, *({**block, **cited} if block["type"] == "text" else block for block in said)]
        return [{**message, "content": [*owed, *said]}, *results]


class ClaudeOverChat(ChatDialect):
    model = "anthropic/claude-opus-5.5"


class ClaudeInPi(PiDialect):
    """Under a gateway's name, and over another API."""

    model = "gateway/claude-fable-5-2"

    def __init__(self):
        self.provider = Anthropic(binds_thinking=True)

    def reply(self, request, reply):
        return [{**message, "api": "openai-completions"} for message in super().reply(request, reply)]


class _AlwaysReasons:
    model = "deepseek-v4-pro"

    def request(self, messages):
        request = super().request(messages)
        request.blocks = self.provider.blocks(request.body | {"tools": TOOLS[self.format]})
        return request

    def reply(self, request, reply):
        return super().reply(request, replace(reply, thinking=reply.thinking or "Nothing to weigh."))


class DeepSeekChat(_AlwaysReasons, ChatDialect):
    pass


class DeepSeekMessages(_AlwaysReasons, AnthropicDialect):
    pass


class Mistral(ChatDialect):
    model = "mistralai/Devstral-Small-2507"


class References(ResponsesDialect):
    """As the AI SDK sends stored items. A third of the steps refer to their calls too."""

    def __init__(self):
        super().__init__()
        self.steps = count()

    def reply(self, request, reply):
        referred = ("reasoning", "message", *["function_call"] * (next(self.steps) % 3 == 0))
        items = super().reply(request, reply)
        return [{"type": "item_reference", "id": item["id"]} if item["type"] in referred else item for item in items]


class AsyncCalls(ResponsesDialect):
    """Every fifth step's first call is answered six steps later."""

    def __init__(self):
        super().__init__()
        self.steps, self.owed = count(), {}

    def step(self, request, reply, answered):
        n, items = next(self.steps), super().step(request, reply, answered)
        if answered and n % 5 == 0:
            call, result = (item for item in items if item.get("call_id") == answered[0][0])
            items = [{**item, "async": True} if item is call else item for item in items if item is not result]
            self.owed[n + 6] = result
        return [*items, self.owed.pop(n)] if n in self.owed else items


SHAPES = [
    SystemMessages,
    ServerTools,
    ClaudeOverChat,
    ClaudeInPi,
    DeepSeekChat,
    DeepSeekMessages,
    Mistral,
    References,
    AsyncCalls,
]
