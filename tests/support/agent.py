"""An agent loop in this process, which sends each request through a Compactor."""

from dataclasses import dataclass

from better_compact import Compactor, Result
from better_compact.core.refs import REF
from support.dialects import AnthropicDialect
from support.model_server import Reply, ToolCall
from support.model_server.request import Request
from support.steps import Pause, Prompt


@dataclass
class Turn:
    history: list
    result: Result
    request: Request
    """What the provider received."""
    time: float


class Agent:
    def __init__(self, home, dialect=AnthropicDialect, **options):
        self.dialect = dialect()
        self.options = {"model": self.dialect.model, "window": 6_000, "cache_ttl": 300, "home": home, **options}
        self.history = self.dialect.opening()
        self.session = "main"
        self.now = 0.0
        self.turns: list[Turn] = []
        self.calls = {}
        self.restart()

    def restart(self, **options):
        self.options |= options
        self.compactor = Compactor(**self.options)

    def play(self, events):
        """Each step is a request and its reply. One more request follows the last."""
        for event in events:
            if isinstance(event, Prompt):
                self.history += self.dialect.prompt(event.text)
            elif isinstance(event, Pause):
                self.now += event.seconds
            else:
                self._step(event)
        return self.send()

    def send(self, **arguments):
        self.now += 1
        result = self.compactor.prepare(self.history, self.session, self.dialect.format, self.now, **arguments)
        self.turns.append(Turn(list(self.history), result, self.dialect.request(result.messages), self.now))
        return self.turns[-1]

    def reachable(self, turn, but=()):
        """All text in view, or behind refs that can be followed from there."""
        texts, seen = [turn.request.text], set(but)
        for text in texts:
            fresh = {ref for ref in REF.findall(text) if len(ref) > 20} - seen
            seen |= fresh
            texts += map(self.compactor.recall, fresh)
        return "\n".join(texts)

    def _step(self, step):
        request = self.send().request
        answered = [(f"call_{len(self.calls) + n}", call) for n, call in enumerate(step.calls)]
        self.calls.update(answered)
        calls = [ToolCall(call.name, call.arguments, call_id) for call_id, call in answered]
        self.history += self.dialect.step(request, Reply(step.text, calls, step.thinking), answered)
