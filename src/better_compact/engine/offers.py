"""Offers what a new prompt clearly refers to, where that has left the view. Models seldom search unprompted."""

import re
from collections.abc import Container, Iterable, Iterator
from hashlib import blake2b
from itertools import islice

from better_compact.core import markup
from better_compact.core.history import History, Kind
from better_compact.core.plan import Plan
from better_compact.core.text import one_line
from better_compact.engine.recall import origin_of
from better_compact.formats import apply_patches
from better_compact.formats.conversation import Conversation
from better_compact.store import Hit, Query, SessionRecord, Store
from better_compact.store.descent import receipt

_MOST_HITS = 3
_ROOM_NEEDED = 1_500
"""In tokens, which is the most that `_MOST_HITS` can take in any script."""
_MOST_CUES = 6
_MOST_MATCHES = 20
"""A cue with more matches does not point at anything."""
_LONGEST_PROMPT = 4_000
_PHRASE_WORDS, _PHRASE_LETTERS = 4, 20

_CUES = (
    r"\b(?:\w{0,40}Error|\w{0,40}Exception|error|panic|fatal|FAIL(?:ED)?): +([^\n]{12,120})",
    r"\b((?=[a-f]*\d)(?=\d*[a-f])[0-9a-f]{7,64})\b",
    r"(?<![\w/.:-])(?:\.?/)?((?:[\w.-]{1,60}/){0,12}[\w-]{3,60}\.[a-z]{1,5})\b",
    r"[`\"“「]([^`\"”」\n]{6,120})[`\"”」]",
    r"\b((?=\w{0,60}(?:[a-z][A-Z]|[^\W_]_[^\W_]))[A-Za-z_]\w{5,60})\b",
)
"""Errors, hashes, paths, quotations and identifiers: the most telling first."""


def offer_for(store: Store, transcript: str, prompt: str, view: str, among: Container[str] | None = None) -> str:
    """A few lines to follow `prompt`, or none. `view` is all else that the model sees, and `among` the refs allowed."""
    prompt, view = prompt[:_LONGEST_PROMPT], _plain(view)
    hits: dict[str, Hit] = {}
    for cue in islice((cue for cue in _cues(prompt) if _plain(cue) not in view), _MOST_CUES):
        found = store.archive.search(Query(cue), [transcript], _MOST_MATCHES + 1)
        exact = [hit for hit in found if hit.exact]
        if len(exact) <= _MOST_MATCHES and (best := next(_usable(exact, among), None)):
            hits.setdefault(best.ref, best)
    if not hits and (phrases := [phrase for phrase in _phrases(prompt) if phrase not in view]):
        for hit in _usable(store.archive.search(Query(prompt), [transcript], _MOST_HITS), among):
            if any(phrase in _plain(hit.snippet) for phrase in phrases):
                hits[hit.ref] = hit
    places = [(f"{hit.ref} line {hit.line} ({one_line(origin_of(hit), 120)})", hit.snippet) for hit in hits.values()]
    return markup.offer(places[:_MOST_HITS]) if places else ""


def _cues(prompt: str) -> Iterable[str]:
    found = (cue.strip() for pattern in _CUES for cue in re.findall(pattern, prompt, re.ASCII))
    return dict.fromkeys(filter(None, found))


def _phrases(prompt: str) -> set[str]:
    words = _plain(prompt).split()
    runs = (words[at : at + _PHRASE_WORDS] for at in range(len(words) - _PHRASE_WORDS + 1))
    return {" ".join(run) for run in runs if sum(map(len, run)) >= _PHRASE_LETTERS}


def _plain(text: str) -> str:
    return " ".join(text.lower().split())


def _usable(hits: Iterable[Hit], among: Container[str] | None) -> Iterator[Hit]:
    """The prompt itself may have been archived already."""
    return (hit for hit in hits if hit.source != Kind.PROMPT and (among is None or hit.ref in among))


class Offers:
    """Those of a live session. Each is stored before it is sent, and replayed for as long as its plan is in force."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._known: dict[str, str] = {}
        """By the hash of the history up to the prompt, under `_plan`. Empty where there is none."""
        self._plan: Plan | None = None

    def place(self, conversation: Conversation, plan: Plan | None, record: SessionRecord, room: int) -> None:
        """Put in those that were sent before. A prompt with no reply yet may get one, if there is `room` for it."""
        if plan is not self._plan:
            self._plan, self._known = plan, {}
        if plan is None:
            return
        history, offers = conversation.history, {}
        prompts = [at for at in range(plan.tail, len(history.items)) if history.items[at].kind is Kind.PROMPT]
        is_new = bool(prompts) and all(item.step is None for item in history.items[prompts[-1] :])
        for at in prompts:
            digest = history.digest(at + 1)
            if digest not in self._known or (is_new and at == prompts[-1]):
                self._known[digest] = self._stored(plan, digest, record)
            if self._known[digest]:
                offers[history.items[at].place.message] = self._known[digest]
        conversation.offer(plan, offers)
        if not is_new or room < _ROOM_NEEDED or (message := history.items[prompts[-1]].place.message) in offers:
            return
        if text := self._made(conversation, plan, message, record):
            digest = history.digest(prompts[-1] + 1)
            # So that it is known for ours, should a caller hand it back among its own messages.
            self._store.archive.add(record.transcript, (), [receipt("record", text)])
            self._store.summaries.put(_key(record.transcript, plan, digest), text, record.transcript)
            self._known[digest] = text
            conversation.offer(plan, {**offers, message: text})

    def _stored(self, plan: Plan, digest: str, record: SessionRecord) -> str:
        """A fork takes over its parent's, as it does the plan."""
        summaries, key = self._store.summaries, _key(record.transcript, plan, digest)
        if text := summaries.get(key):
            return text
        for parent in record.parents:
            if text := summaries.get(_key(parent, plan, digest)):
                summaries.put(key, text, record.transcript)
                return text
        return ""

    def _made(self, conversation: Conversation, plan: Plan, message: int, record: SessionRecord) -> str:
        history = conversation.history
        prompt = "\n".join(i.part.text for i in history.items if i.kind is Kind.PROMPT and i.place.message == message)
        sent = apply_patches(conversation.messages, conversation.patches(plan))
        parts = [part for each in sent for part in conversation.format.parts(each)]
        view = "\n".join(part.content for part in parts if part.kind is not Kind.PROMPT or part.text not in prompt)
        return offer_for(self._store, record.transcript, prompt, view, _refs_of(history))


def _refs_of(history: History) -> set[str]:
    """A branch that was wound back stays in the transcript, and is not what a prompt refers to."""
    return {ref for item in history.items for ref in (item.ref, item.body.ref)}


def _key(transcript: str, plan: Plan, digest: str) -> str:
    named = f"offer 1 {transcript} {plan.digest} {plan.tail} {plan.tokens_saved} {digest}"
    return blake2b(named.encode(), digest_size=16).hexdigest()
