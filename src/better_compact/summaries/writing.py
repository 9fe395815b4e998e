"""Writes one summary: in one call where the steps fit the side model, else in parts that are then merged."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from better_compact.core.tokens import estimate_tokens
from better_compact.summaries import prompts
from better_compact.summaries.exchange import Rejected, SummaryError
from better_compact.summaries.grounding import grounded
from better_compact.summaries.limits import ends_of, limits_for, packed
from better_compact.summaries.summarizer import LEAST_WINDOW, Asker, run_each
from better_compact.summaries.summary import Summary


@dataclass(frozen=True, kw_only=True)
class Brief:
    steps: Sequence[str]
    """Raw and whole."""
    earlier: Summary
    """What is already written of the steps before them."""
    task: str
    """What the person had asked for at the time."""
    keep: str
    """What the person wants a summary to cover."""
    tokens: int


def write(brief: Brief, asker: Asker) -> Summary:
    while True:
        try:
            return _Writing(brief, asker).summary()
        except SummaryError as error:
            if not error.too_long or asker.window <= LEAST_WINDOW:
                raise
            # The window is smaller than we were told. No more than all of the input can have been sent.
            sent = min(asker.window, 2 * sum(map(estimate_tokens, brief.steps)))
            asker = replace(asker, window=max(sent // 2, LEAST_WINDOW))


class _Writing:
    def __init__(self, brief: Brief, asker: Asker) -> None:
        self._brief, self._asker = brief, asker
        self._limits = limits = limits_for(asker.window, brief.tokens, asker.summarizer.effort)
        self._keep = ends_of(brief.keep, limits.task // 2)
        self._task = ends_of(brief.task, limits.task - estimate_tokens(self._keep))

    def summary(self) -> Summary:
        limits, threads_at_once = self._limits, self._asker.concurrency
        earlier = [self._brief.earlier.within(limits.input // 3)] if self._brief.earlier else []
        room = limits.input - sum(estimate_tokens(each.text) for each in earlier)
        parts = ["\n\n".join(batch) for batch in _evenly_packed(self._brief.steps, room)]
        if len(parts) == 1:
            return self._ask(earlier, parts[0])
        summaries = earlier + run_each(lambda part: self._ask([], part), parts, threads_at_once)
        at_once = max(limits.input // (limits.summary + 20) - 1, 2)
        while len(summaries) > 1:
            batches = [summaries[at : at + at_once] for at in range(0, len(summaries), at_once)]
            summaries = run_each(self._merged, batches, threads_at_once)
        return summaries[0]

    def _merged(self, summaries: list[Summary]) -> Summary:
        joined = Summary.joined(summaries)
        if len(summaries) == 1 or estimate_tokens(joined.text) <= self._limits.summary:
            return joined
        try:
            return self._ask(summaries, "")
        except (Rejected, SummaryError):
            # The parts are checked and paid for.
            return joined.within(self._limits.summary)

    def _ask(self, earlier: list[Summary], steps: str) -> Summary:
        tokens, texts = self._limits.summary, [each.text for each in earlier]
        source = "\n".join([*texts, steps])

        def accept(reply: str) -> str:
            summary = Summary.from_reply(reply)
            if estimate_tokens(reply) >= estimate_tokens(source):
                raise Rejected("was no smaller than what it summarizes")
            if not (kept := grounded(summary, f"{self._task}\n{self._keep}\n{source}").within(tokens)):
                raise Rejected("had no point short enough to keep")
            return kept.text

        prompt = prompts.summary_prompt(task=self._task, keep=self._keep, earlier=texts, steps=steps, tokens=tokens)
        return Summary.from_text(self._asker.ask(prompts.SUMMARY_SYSTEM, prompt, self._limits.reply, accept))


def _evenly_packed(steps: Sequence[str], room: int) -> list[list[str]]:
    """No summary would be smaller than a last part of a few lines, so the one before it shares its load."""
    batches = packed(steps, room)
    if len(batches) > 1 and sum(map(estimate_tokens, batches[-1])) < room // 4:
        lines = "\n\n".join(batches[-2] + batches[-1])
        middle = lines.rfind("\n", len(lines) // 3, len(lines) // 2) + 1 or len(lines) // 2
        batches[-2:] = packed([lines[:middle]], room) + packed([lines[middle:]], room)
    return batches
