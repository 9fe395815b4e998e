"""Puts questions to a side model: each is paid for once, and each reply is counted and judged."""

import re
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from better_compact.summaries.cancellation import Cancellation
from better_compact.summaries.exchange import SummaryReply, SummaryRequest
from better_compact.summaries.shape import Rejected
from better_compact.summaries.spending import Spending, spending_on
from better_compact.summaries.summarizer import Summarizer

_LONGEST_REPLY = 200_000
_OPEN_REASONING = re.compile(r"\s*<think>.*?</think>", re.DOTALL)


class Memory(Protocol):
    def get(self, key: str, /) -> str | None: ...

    def __setitem__(self, key: str, text: str, /) -> None: ...


class Ledger:
    """Safe to share between threads."""

    def __init__(self) -> None:
        self.spending = Spending()
        self._lock = threading.Lock()

    def add(self, spending: Spending) -> None:
        with self._lock:
            self.spending += spending


@dataclass(frozen=True, kw_only=True)
class Asker:
    summarizer: Summarizer
    window: int
    concurrency: int
    memory: Memory
    ledger: Ledger = field(default_factory=Ledger)
    cancellation: Cancellation = field(default_factory=Cancellation)

    def ask(self, system: str, prompt: str, max_tokens: int, accept: Callable[[str], str]) -> str:
        """What `accept` makes of the reply. Raises Rejected, SummaryError or Cancelled."""
        request = SummaryRequest(system=system, prompt=prompt, max_tokens=max_tokens, cancellation=self.cancellation)
        caller = self.summarizer.caller
        with caller.turn(request, self.concurrency):
            if (known := self.memory.get(request.id)) is not None:
                return known
            if request.id in caller.rejected:
                raise Rejected(caller.rejected[request.id])
            reply = caller.call(request)
            self.ledger.add(spending_on(reply, request))
            try:
                accepted = accept(_words_of(reply))
            except Rejected as rejection:
                caller.rejected[request.id] = str(rejection)
                caller.note(success=False)
                raise
            caller.note(success=True)
            self.memory[request.id] = accepted
            return accepted


def _words_of(reply: SummaryReply) -> str:
    if not reply.finished:
        raise Rejected(f"was cut off ({reply.stop_reason})")
    if len(reply.text) > _LONGEST_REPLY:
        raise Rejected("was far too long")
    # Local servers leave a reasoning model's thoughts in its text.
    thoughts = _OPEN_REASONING.match(reply.text)
    if not (words := reply.text[thoughts.end() if thoughts else 0 :].strip()):
        raise Rejected("was empty")
    return words
