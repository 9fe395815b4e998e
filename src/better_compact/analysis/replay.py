"""Replays a recorded session through a `Session`, holding the agent's actions fixed, and prices what is sent.

Sizes are in the provider's tokens.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from msgspec import structs

from better_compact.analysis.recording import Recording, Request
from better_compact.analysis.rereads import Anchors, View
from better_compact.core import handover
from better_compact.core.history import History, Kind, Part
from better_compact.core.ledger import SUMMARY_TOKENS
from better_compact.core.markup import NOTICE_TOPIC
from better_compact.core.options import Options
from better_compact.core.plan import Plan
from better_compact.core.policy import Reason
from better_compact.core.prices import CLAUDE_WEIGHTS, Use, Weights
from better_compact.core.text import strings_in
from better_compact.core.timing import Refetching
from better_compact.engine.session import Session
from better_compact.engine.session_archive import with_parts
from better_compact.formats import Message, apply_patches
from better_compact.store.scratch import ScratchStore

REREAD_TOKENS = 1_500
_OBJECTS_PER_COLLECTION = 50_000
_LONGEST = 400
"""Items of raw history."""
_SHRUNK = 0.7
"""A request that holds less than this of the one before follows a compaction."""


class Sent(NamedTuple):
    tokens: int
    cost: float
    """Of its input, with the summary or the cut before it and any re-read after it. In the recording's `prices`."""
    use: Use
    """The same, for any other weight of a cached token."""
    expired: bool
    rereads: int


class Cut(NamedTuple):
    request: int
    reason: Reason
    before: int
    after: int
    stages: dict[str, int]


@dataclass
class Series:
    recording: Recording
    anchors: Anchors
    sent: list[Sent] = field(default_factory=list)
    cuts: list[Cut] = field(default_factory=list)
    _view: View = View()  # noqa: RUF009
    _start: int = 0
    """What to add to the size of the raw items to get that of a request."""
    _is_broken: bool = False
    _at: float = 0

    def __post_init__(self) -> None:
        self._start = self.recording.fixed

    def size(self, request: Request) -> int:
        return self._start + self.recording.totals[request.items]

    def restart(self, request: Request, tokens: int, view: View) -> None:
        self._start, self._view, self._is_broken = tokens - self.recording.totals[request.items], view, True

    def send(self, request: Request, extra: Use = Use()) -> None:  # noqa: B008
        recording, tokens = self.recording, self.size(request)
        price, expired = recording.prices.at(tokens), bool(self.sent) and request.at - self._at > recording.ttl
        # Providers keep the messages before a cut only up to a breakpoint, so none of them counts as cached.
        cached = 0 if expired or not self.sent else recording.fixed if self._is_broken else self.sent[-1].tokens
        use = extra.plus(Use(cached * price.input, (tokens - cached) * price.write))
        step = recording.history.steps.get(request.items)
        if missed := self.anchors.missed(self._view, step[0], step[-1] + 1) if step else 0:
            use = use.plus(Use(tokens * price.input, REREAD_TOKENS * price.write))
        self.sent.append(Sent(tokens, use.at(price.read / price.input), use, expired, missed))
        self._is_broken, self._at = False, request.at


def uncut(recording: Recording, anchors: Anchors) -> Series:
    """The whole history every time, even past the window."""
    series = Series(recording, anchors)
    for request in recording.requests:
        series.send(request)
    return series


def as_it_ran(recording: Recording, anchors: Anchors) -> Series:
    """What a preset is compared with: the same sizes and cache, and the compactions that really took place.

    A file with no usage shows none, so there the host is taken to have summarized whenever its window was full.
    """
    series, reported = Series(recording, anchors), 0
    for request in recording.requests:
        reply, summary, extra = request.reply, request.summary, Use()
        is_full = not recording.replies and series.size(request) > recording.state.window
        if series.sent and (summary or is_full):
            written = round(summary.tokens * recording.scale) if summary and summary.tokens else SUMMARY_TOKENS
            price = recording.prices.at(before := series.sent[-1].tokens)
            extra = Use(before * price.input, written * price.output)
            size = reply.tokens if reply and summary and not summary.replaces_all else recording.fixed + written
            series.restart(request, size, View(request.items))
        elif reply and reply.tokens < reported * _SHRUNK:
            series.restart(request, reply.tokens, View())
        series.send(request, extra)
        reported = reply.tokens if reply else reported
    return series


@contextmanager
def _collecting_seldom() -> Iterator[None]:
    """Otherwise the garbage collector goes over the whole recording again and again."""
    usual = gc.get_threshold()
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


class Replay:
    """What one `Session` would have sent. It is told the size of each request, as a provider would tell it.

    A cut goes over the whole raw history. So that time grows no faster than the session, a long history is rewritten
    after a cut, as a host that stores what we return does it.
    """

    def __init__(
        self,
        recording: Recording,
        anchors: Anchors,
        options: Options,
        weights: Weights | None = None,
        longest: float = _LONGEST,
    ) -> None:
        """`weights` are those of the subscription that pays."""
        self._state = replace(recording.state, subscription=weights == CLAUDE_WEIGHTS, why_no_note="")
        self.series = Series(recording, anchors)
        self._recording, self._longest = recording, longest
        self._notes: dict[str, tuple[Kind, str]] = {}
        format = with_parts(recording.conversation.format, self._recognized)
        self._session = Session(ScratchStore(), "replay", format, options=options)
        self._messages: list[Message] = []
        self._taken = self._note_tokens = 0
        self.plan: Plan | None = None

    @property
    def history(self) -> History:
        return self._session.conversation.history

    def run(self, on_request: Callable[[], object] = lambda: None) -> Series:
        with _collecting_seldom():
            for request in self._recording.requests:
                self._send(request, Reason.MANUAL if request.summary and request.summary.was_asked else None)
                on_request()
        return self.series

    def compact_now(self) -> None:
        """Add the request that would follow the recording, after a compaction that the person asked for."""
        recording = self._recording
        at = recording.requests[-1].at if recording.requests else 0
        self._send(Request(len(recording.history.items), len(recording.conversation.messages), at), Reason.MANUAL)

    def _send(self, request: Request, reason: Reason | None) -> None:
        session, series, recording = self._session, self.series, self._recording
        usage = series.sent[-1].tokens if series.sent and recording.replies else None
        state = replace(self._state, now=request.at, usage=usage)
        self._messages += recording.conversation.messages[self._taken : request.messages]
        self._taken = request.messages
        session.conversation.update(self._messages, owned=True)
        outcome = session.prepare(state, reason)
        self.plan, extra = outcome.plan, Use()
        if (why := outcome.report.reason) and (plan := outcome.plan):
            before = series.size(request)
            # No model is called, so a note of the usual length is charged wherever one would have been asked for.
            if plan.without_note == handover.NO_MODEL_AT_HAND and series.sent:
                extra, self._note_tokens = self._use_of_a_note(series.sent[-1].tokens), handover.USUAL_TOKENS
            tokens, view = self._under(plan, request)
            series.restart(request, tokens + self._note_tokens, view)
            extra = extra.plus(self._use_of_refetching(series.size(request)))
            series.cuts.append(Cut(len(series.sent), Reason(why), before, series.size(request), outcome.report.stages))
            if len(self.history.items) > self._longest:
                self._notes |= {fold.text: (Kind.RECORD, "") for fold in plan.folds}
                self._notes[plan.notice] = Kind.REMINDER, NOTICE_TOPIC
                self._messages = apply_patches(self._messages, outcome.patches)
        series.send(request, extra)

    def _use_of_a_note(self, repeated: int) -> Use:
        price = self._recording.prices.at(repeated)
        return Use(repeated * price.input, handover.REQUEST_TOKENS * price.write + handover.USUAL_TOKENS * price.output)

    def _use_of_refetching(self, tokens: int) -> Use:
        """The recorded agent never saw the cut, so the usual figure stands in for what it would have fetched again."""
        price, usual = self._recording.prices.at(tokens), Refetching()
        return Use(usual.requests * tokens * price.input, usual.tokens * price.write)

    def _recognized(self, part: Part) -> Part:
        note = self._notes.get(part.text) if part.kind is Kind.PROMPT else None
        return structs.replace(part, kind=note[0], name=note[1]) if note else part

    def _under(self, plan: Plan, request: Request) -> tuple[int, View]:
        recording, edits = self._recording, {edit.item: edit for edit in plan.edits}
        folded = {index for fold in plan.folds for index in fold.items}
        whole, ours, texts = set(), plan.note_tokens, [plan.notice, *(fold.text for fold in plan.folds)]
        for index, item in enumerate(self.history.items):
            if edit := edits.get(index):
                ours += edit.tokens
                texts += [] if edit.text is None else [edit.text, *strings_in(item.part.arguments)]
            elif index in folded:
                continue
            elif (recorded := recording.index_of.get((item.part, item.result))) is not None:
                whole.add(recorded)
            else:
                ours += item.tokens
                texts += [item.body.text, *strings_in(item.part.arguments)]
        tokens = recording.fixed + sum(map(recording.sizes.__getitem__, whole)) + round(ours * recording.scale)
        return tokens, View(request.items, frozenset(whole), "\n".join(texts))
