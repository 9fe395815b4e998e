"""Joins a plan's folds to their summaries: finds those that are written, and sets the rest to be written."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from hashlib import blake2b

from better_compact.core.history import History, Item
from better_compact.core.plan import Fold, Plan, Written, allot, with_summaries, without_summaries
from better_compact.core.policy import Policy
from better_compact.core.text import to_bytes
from better_compact.core.tokens import estimate_tokens
from better_compact.engine.session_archive import SessionArchive
from better_compact.formats.model_table import known_window
from better_compact.store import Store
from better_compact.summaries import relevance
from better_compact.summaries.exchange import Cancellation
from better_compact.summaries.groups import Group, groups_of, present_task, prompts_behind, text_of
from better_compact.summaries.jobs import Job
from better_compact.summaries.summarizer import LEAST_WINDOW, Asker, SpendingTotal, Summarizer
from better_compact.summaries.summary import Summary
from better_compact.summaries.transports import HttpModel
from better_compact.summaries.writing import Brief, write

_UNKNOWN_MODEL_WINDOW = 8_192
_UNKNOWN_CALLABLE_WINDOW = 32_000
_LEAST_NEW_PART = 300


@dataclass(frozen=True)
class Summarizing:
    store: Store
    archive: SessionArchive
    history: History
    policy: Policy

    def written(self, plan: Plan | None) -> list[Written]:
        """What there is for each of the plan's folds: in the store, else in the plan itself."""
        found = []
        for fold in plan.folds if plan else ():
            if fold.summarized != fold.items and (stored := self._stored(fold)):
                found.append(Written(stored, fold.items))
            elif fold.summary:
                found.append(Written(fold.summary, fold.summarized))
        return found

    def has_news(self, plan: Plan | None) -> bool:
        """Whether a summary has been finished since the plan was made."""
        placed = {fold.summarized for fold in plan.folds} if plan else set()
        return any(written.items not in placed for written in self.written(plan))

    def placed(self, plan: Plan, room: int, earlier: Iterable[Written] = ()) -> Plan:
        """`plan` with the summaries that there are, within `room`. A fold takes over those of the folds it absorbed."""
        bare = without_summaries(plan)
        known = {written.items: written for written in (*earlier, *self.written(plan))}
        best = {fold: written for fold in bare.folds if (written := _covering(fold, known))}
        summaries = {}
        for fold, tokens in allot(self.history, best, room).items():
            if text := Summary.from_text(best[fold].text).within(tokens).text:
                summaries[fold] = best[fold]._replace(text=text)
        return with_summaries(bare, summaries)

    def jobs(self, plan: Plan, room: int, summarizer: Summarizer, spent: SpendingTotal) -> dict[str, Job]:
        """The summaries that the plan has room for and lacks."""
        # Under `fit` the window is the budget, which says nothing of any model.
        lender = None if self.policy.host.window == self.policy.options.target_tokens else self.policy.host.window
        asker_with = partial(
            Asker,
            summarizer=summarizer,
            window=window_of_side_model(summarizer, lender),
            concurrency=self.policy.options.preset.summarizer_concurrency,
            spent=spent,
        )
        jobs: dict[str, Job] = {}
        for fold, tokens in allot(self.history, plan.folds, room).items():
            new = sorted(set(fold.items).difference(fold.summarized))
            worth_a_call = sum(self.history.items[index].tokens for index in new) >= _LEAST_NEW_PART
            if worth_a_call and not self._stored(fold):
                asker = asker_with(memory=_Memory(self.store, self.archive.transcript, fold.ref))
                jobs[self._key(fold)] = partial(self._write, fold, new, tokens, asker)
        return jobs

    def off_topic(self) -> frozenset[int]:
        """What records leave out. Planning cannot wait for a model, so this is always by the lexical score."""
        if not self.policy.options.relevance_threshold:
            return frozenset()
        every = groups_of(self.history, range(len(self.history.items)))
        stays = self._verdicts(every, [text_of(self.history, group) for group in every], None)
        return frozenset(index for group, kept in zip(every, stays, strict=True) if not kept for index in group)

    def _write(self, fold: Fold, new: list[int], tokens: int, asker: Asker, cancellation: Cancellation) -> None:
        asker = replace(asker, cancellation=cancellation)
        steps = groups_of(self.history, new)
        texts = [text_of(self.history, step, self._raw) for step in steps]
        brief = Brief(
            steps=[text for text, stays in zip(texts, self._verdicts(steps, texts, asker), strict=True) if stays],
            earlier=Summary.from_text(fold.summary),
            task="\n".join(prompt.part.text for prompt in prompts_behind(self.history, new)),
            keep=self.policy.options.instructions,
            tokens=tokens,
        )
        # Filtering may have left too little to summarize.
        if sum(map(estimate_tokens, brief.steps)) < _LEAST_NEW_PART // 2:
            return
        text = write(brief, asker).text
        asker.memory[self._key(fold)] = text
        if self.policy.options.instructions:
            asker.memory[self._key(fold, is_private=True)] = text

    def _verdicts(self, steps: list[Group], texts: list[str], asker: Asker | None) -> list[bool]:
        task = f"{present_task(self.history)}\n{self.policy.options.instructions}".strip()
        return relevance.verdicts(self.history, steps, texts, task, self.policy.options.relevance_threshold or 0, asker)

    def _raw(self, item: Item) -> str:
        """In a history that was compacted before, a stub stands where the content was."""
        return self.archive.original(item).content

    def _stored(self, fold: Fold) -> str | None:
        """Later plans no longer know the instructions under which a summary was written, and take it all the same."""
        found = self.store.summaries.get(self._key(fold))
        if found or self.policy.options.instructions:
            return found
        return self.store.summaries.get(self._key(fold, is_private=True))

    def _key(self, fold: Fold, *, is_private: bool = False) -> str:
        """A hash of all that the side model is shown, so only a session that has all of it finds the summary.

        A private key leaves out the person's instructions, and names the session in their place.
        """
        items = [*map(self.history.items.__getitem__, fold.items), *prompts_behind(self.history, fold.items)]
        content = "".join(self.archive.original(item).ref for item in items)
        if is_private:
            return blake2b(to_bytes(content + self.archive.transcript), digest_size=16, person=b"own fold").hexdigest()
        return blake2b(to_bytes(content + self.policy.options.instructions), digest_size=16, person=b"fold").hexdigest()


@dataclass(frozen=True)
class _Memory:
    store: Store
    transcript: str
    fold_ref: str
    """What is being summarized. A side model can answer after that was erased, and its answer is then not kept."""

    def get(self, key: str) -> str | None:
        return self.store.summaries.get(key)

    def __setitem__(self, key: str, text: str) -> None:
        if self._is_archived():
            self.store.summaries.put(key, text, self.transcript)
            # An erasure removes the archive and then the summaries, so either it or this check finds the new one.
            if not self._is_archived():
                self.store.summaries.erase(self.transcript)

    def _is_archived(self) -> bool:
        return self.store.archive.holds_all(self.transcript, [self.fold_ref])


def window_of_side_model(summarizer: Summarizer, lender: int | None = None) -> int:
    """A callable is taken to be the conversation's own model, whose window is `lender`."""
    if summarizer.window is None and isinstance(summarizer.transport, HttpModel):
        return known_window(summarizer.transport.model) or _UNKNOWN_MODEL_WINDOW
    return summarizer.window or max(lender or _UNKNOWN_CALLABLE_WINDOW, LEAST_WINDOW)


def _covering(fold: Fold, known: dict[tuple[int, ...], Written]) -> Written | None:
    if fold.items in known:
        return known[fold.items]
    free, inner = set(fold.items), []
    for items in sorted(known, key=len, reverse=True):
        if free.issuperset(items):
            free.difference_update(items)
            inner.append(items)
    if not inner:
        return None
    joined = Summary.joined(Summary.from_text(known[items].text) for items in sorted(inner, key=max))
    return Written(joined.text, tuple(index for index in fold.items if index not in free))
