"""Ready-made scripts."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from .reply import Answer, Reply, Script, ToolCall
from .request import Request, count_tokens, digest

SUMMARY = "<summary>Scripted native summary of the work so far.</summary>"
TITLE = "Scripted title"
NOTE = "Scripted hand-over note: the parser was ruled out, and the cache is next."
FULL_NOTE = " ".join([NOTE] * 38)
"""About as long as a note may be, for bills."""
_WORDS = ("parse", "cache", "retry", "index", "token", "queue", "merge", "shard", "flush", "route", "batch", "lease")


def aside(request: Request) -> Reply:
    """The stock answer to a summary, title or side request."""
    return Reply(SUMMARY if request.is_summary else TITLE)


def in_order(*answers: Answer | Script) -> Script:
    """Give each agent request the next answer, then "Done.". Other requests use none of them up."""
    remaining = iter(answers)

    def script(request: Request) -> Answer:
        if not request.is_agent:
            return aside(request)
        answer = next(remaining, Reply("Done."))
        return answer(request) if callable(answer) else answer

    return script


@dataclass(frozen=True, slots=True)
class Tools:
    """How one host spells its shell and read calls."""

    shell: Callable[[str], ToolCall]
    read: Callable[[Path], ToolCall]


@dataclass
class LongTask:
    """Reads and prints fresh files until the raw history holds `tokens`, then answers "Done.".

    It counts each result when it first sees it, so compaction does not make the task longer.
    """

    tools: Tools
    project: Path
    tokens: int
    step_tokens: int = 4_000
    """The size of each file. Hosts cut or set aside outputs from about 7,000 tokens."""
    thinking: bool = True
    raw_tokens: int = field(default=0, init=False)
    """What the history would hold had nothing been compacted."""
    calls: list[ToolCall] = field(default_factory=list, init=False)
    facts: list[str] = field(default_factory=list, init=False)
    """For each call, a line that is found only in the middle of its output."""

    def __call__(self, request: Request) -> Reply:
        if not request.is_agent:
            return aside(request)
        if self.calls:
            newest = [block for block in request.blocks if block.call_id == self.calls[-1].id]
            self.raw_tokens += sum(block.tokens for block in newest) or self.step_tokens
        else:
            self.raw_tokens = request.tokens
        if self.raw_tokens >= self.tokens:
            return Reply("Done.")
        step = len(self.calls)
        if step > 10 + 4 * self.tokens // self.step_tokens:
            raise AssertionError(f"The task's calls return too little: {request.results[-1:]}")
        self.calls.append(self._next_call(step))
        text, thinking = f"Looking at part {step}.", f"Part {step} is next." if self.thinking else None
        self.raw_tokens += count_tokens(text) + count_tokens(thinking or "")
        return Reply(text, self.calls[-1:], thinking)

    def _next_call(self, step: int) -> ToolCall:
        name = f"part-{step:03}.txt"
        self.facts.append(f"The checksum of part {step} is {digest(step)[:12]}.")
        lines = _filler(step, self.step_tokens)
        lines.insert(len(lines) // 2, self.facts[-1])
        (self.project / name).write_text("\n".join(lines) + "\n")
        if step % 2:
            return self.tools.read(self.project / name)
        return self.tools.shell(f"cat {name}" if step % 4 else f"grep -v '^#' {name}")


def _filler(seed: int, tokens: int) -> list[str]:
    chance = random.Random(seed)
    lines: list[str] = []
    while tokens > 0:
        lines.append(" ".join(f"{word} {chance.randrange(1000)}" for word in chance.choices(_WORDS, k=12)))
        tokens -= count_tokens(lines[-1]) + 1
    return lines
