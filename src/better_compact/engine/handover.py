"""Asks the session's own model for a hand-over note, once for each cut."""

import time
from dataclasses import dataclass
from hashlib import blake2b
from typing import NamedTuple

from better_compact.core import handover
from better_compact.core.handover import Note
from better_compact.core.plan import Plan
from better_compact.core.policy import Reason
from better_compact.core.text import one_line, to_bytes
from better_compact.core.tokens import estimate_tokens
from better_compact.engine.planning import Planning
from better_compact.engine.prompt_cache import PromptCache
from better_compact.formats.caching import NOT_MARKED
from better_compact.store import SessionRecord
from better_compact.summaries.exchange import (
    Cancellation,
    Cancelled,
    SummaryError,
    SummaryReply,
    SummaryRequest,
    Transport,
)
from better_compact.summaries.relay import Relay
from better_compact.summaries.spending import Spending

TIMEOUT = 60
_POLL = 0.2
_MOST_OUTPUT = 4_000
_WRITTEN, _FAILED = "note\n", "none\n"
"""How an answer starts in the store. A failure is kept too, so that it is not paid for again."""


class Answer(NamedTuple):
    note: Note | None = None
    failure: str = ""
    spending: Spending = Spending()


def why_never(planning: Planning) -> str:
    """Empty where a warm cut asks for a note."""
    if not planning.policy.options.handover:
        return "the handover setting is off"
    if not planning.conversation.takes_a_question:
        return "this model's API refuses a message that follows a request's last one"
    host = planning.policy.host
    return host.why_no_note if host.has_cache else NOT_MARKED


def why_not_now(planning: Planning, cache: PromptCache, reason: Reason) -> str:
    """Empty if this cut asks for one."""
    if never := why_never(planning):
        return never
    if reason is Reason.COLD_CACHE or not cache.is_warm or not handover.latest_reply(planning.conversation.history):
        return "the prompt cache was cold, so asking would have cost as much as a new request"
    if reason not in (Reason.PAYS, Reason.TRIGGER, Reason.MANUAL, Reason.PIN) or planning.reasoning_is_stale:
        return f"a cut for this reason ({reason}) asks for none"
    return ""


@dataclass(frozen=True)
class Handover:
    planning: Planning
    cache: PromptCache
    model: Transport
    cancellation: Cancellation

    def ask(self, previous: Plan | None, plan: Plan) -> Answer:
        """For the cut from `previous` to `plan`. Raises Unanswered while a relay has yet to bring the answer."""
        conversation, summaries = self.planning.conversation, self.planning.store.summaries
        history, transcript = conversation.history, self.planning.record.transcript
        reply = handover.latest_reply(history) or 0
        prompt = handover.request_for(history, previous, plan)
        # The key stands for the request that is repeated, so a retry, a restart and another worker all find it.
        key = blake2b(to_bytes(f"{transcript} {history.digest(reply)}"), digest_size=16, person=b"note").hexdigest()
        request = SummaryRequest(
            system="",
            prompt=prompt,
            max_tokens=_MOST_OUTPUT,
            patches=conversation.repeated(previous, history.items[reply].place.message, prompt),
            key=key,
            cancellation=self.cancellation,
        )
        if isinstance(self.model, Relay):
            # Only that host can repeat its request. A claim would outlast a round that it never came back from.
            stored = None if self.model.has_answer(request) else summaries.get(key)
        else:
            stored = summaries.get(key) or self._from_another_process(key)
        if stored and stored.startswith(_WRITTEN):
            return Answer(Note(stored.removeprefix(_WRITTEN), is_new=True))
        if stored:
            return Answer(failure=stored.removeprefix(_FAILED))
        answer = self._call(request, self.planning.tokens(previous) - self._tokens_since(reply))
        summaries.put(key, _WRITTEN + answer.note.text if answer.note else _FAILED + answer.failure, transcript)
        return answer

    def _from_another_process(self, key: str) -> str | None:
        """None if it falls to us to ask."""
        claim = key, time.time()

        def claimed(record: SessionRecord) -> SessionRecord:
            return record if record.note_claim[0] == key else record._replace(note_claim=claim)

        self.planning.plans.update(claimed)
        if (standing := self.planning.plans.record.note_claim) == claim:
            return None
        deadline = time.monotonic() + min(standing[1] + TIMEOUT - time.time(), TIMEOUT)
        while time.monotonic() < deadline and not self.cancellation.wait(_POLL):
            if stored := self.planning.store.summaries.get(key):
                return stored
        return f"{_FAILED}it had been asked for before, and never arrived"

    def _call(self, request: SummaryRequest, repeated: int) -> Answer:
        # These are imported on use, because they take a tenth of the time of a cut that calls no model.
        from better_compact.summaries.exchange import Rejected
        from better_compact.summaries.summarizer import Summarizer, words_of

        try:
            reply = Summarizer(self.model, timeout=TIMEOUT, attempts=1).caller.call(request)
        except Cancelled:
            return Answer(None, "it was cancelled", self._spending(SummaryReply(""), request, repeated))
        except SummaryError as error:
            # A request that the provider refused costs nothing. One that broke off has been read.
            spending = Spending() if error.status else self._spending(SummaryReply(""), request, repeated)
            return Answer(None, one_line(str(error), 200).rstrip("."), spending)
        spending = self._spending(reply, request, repeated)
        try:
            text = words_of(reply)
        except Rejected as rejection:
            return Answer(None, f"the model's answer {rejection}", spending)
        if handover.is_too_long(text):
            return Answer(None, "the model's answer was far too long", spending)
        return Answer(Note(text, is_new=True), "", spending)

    def _tokens_since(self, reply: int) -> int:
        items = self.planning.conversation.history.items[reply:]
        return round(sum(item.tokens for item in items) * self.planning.policy.calibration.scale)

    def _spending(self, reply: SummaryReply, request: SummaryRequest, repeated: int) -> Spending:
        """Where the reply does not say, the last request's `repeated` tokens are taken to have come from the cache."""
        sent = reply.input_tokens or repeated + estimate_tokens(request.prompt)
        cached = min(repeated if reply.cached_tokens is None else reply.cached_tokens, sent)
        received, cost = reply.output_tokens or estimate_tokens(reply.text), reply.cost
        if cost is None and (prices := self.cache.list_prices):
            tier = prices.at(sent)
            cost = cached * tier.read + (sent - cached) * tier.write + received * tier.output
        unpriced = 1 if cost is None else 0
        return Spending(calls=1, input_tokens=sent, output_tokens=received, cost=cost or 0.0, unpriced_calls=unpriced)
