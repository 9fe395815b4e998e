"""Replays a recorded session through a `Session`, holding the agent's actions fixed, and prices what is sent."""

import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise
from statistics import median
from typing import NamedTuple

from msgspec import structs

from better_compact.analysis.paid import Found, usage_in
from better_compact.analysis.usage import Reply, Summary
from better_compact.core.history import NOTICE_TOPIC, History, Item, Kind, Part, Verb
from better_compact.core.ledger import LONG_TTL, SHORT_TTL, SUMMARY_TOKENS, Prices
from better_compact.core.plan import Plan
from better_compact.core.policy import HostState, Options, Reason
from better_compact.core.text import block_tokens, strings_in
from better_compact.engine.earlier_cuts import with_parts
from better_compact.engine.session import Session
from better_compact.errors import BetterCompactError, DoesNotFit
from better_compact.files.reading import SessionFile, reading_errors
from better_compact.files.rewriting import USUAL_WINDOW, uncompacted
from better_compact.formats import Conversation, Format, Message, apply_patches
from better_compact.formats.models import list_prices, usual_cache_ttl
from better_compact.store.folder import FolderStore
from better_compact.store.scratch import ScratchStore

# A session file as the series of requests that it amounts to, under the conditions in which it really ran.

_STEPS_MEASURED = 15
_CALLS_REMEMBERED = 100_000
_LEAST_SCALE, _MOST_SCALE = 0.5, 3.0
_STRAY_SHARE = 0.1
"""Of the writes to the cache. A subscriber's come with five minutes at times, and an hour is never got unasked."""


class Request(NamedTuple):
    items: int
    """It held the items before this index."""
    messages: int
    at: float
    """The clock stands still where the file has no times, and never runs back."""
    reply: Reply | None = None
    summary: Summary | None = None
    """The host's own, made since the request before."""


class Recording:
    """The session as it stood before our own compactions, where those can be undone, and before the host's."""

    def __init__(
        self,
        store: FolderStore,
        found: Found,
        file: SessionFile,
        *,
        window: int | None = None,
        ttl: float | None = None,
    ) -> None:
        """`window` and `ttl` replace the session's own."""
        self.usage = usage_in(found, file)
        with reading_errors(file.path):
            with suppress(BetterCompactError):
                if (lines := uncompacted(store, file)) is not None:
                    file = file.with_lines(lines)
            self.file = file
            messages = found.reader.replayed(file) if found.reader else file.recorded()
            self.conversation = Conversation(_reading_once(file.format, messages), messages)
            self.requests = list(self._requests())
            self.replies = [request.reply for request in self.requests if request.reply]
            self.state = self._state(window, ttl)
        self.scale = 1.0
        """The provider's tokens for one of our estimate."""
        self.sizes = self._sizes()
        """Of each item, in the provider's tokens."""
        self.totals = [0, *accumulate(self.sizes)]
        """Of the items before each index."""
        first = next((request for request in self.requests if request.reply), None)
        self.fixed = max(first.reply.tokens - self.totals[first.items], 0) if first and first.reply else file.overhead
        """The system prompt and tools."""

    @property
    def history(self) -> History:
        return self.conversation.history

    @cached_property
    def index_of(self) -> dict[tuple[Part, Part | None], int]:
        """Each item, by its part and its result."""
        return {(item.part, item.result): index for index, item in enumerate(self.history.items)}

    @property
    def ttl(self) -> float:
        return self.state.cache_ttl or SHORT_TTL

    @cached_property
    def prices(self) -> Prices:
        """Only in proportion to one another, unless `is_priced`."""
        return list_prices(self.state.model, self.ttl) or Prices.usual(self.ttl)

    @property
    def is_priced(self) -> bool:
        return list_prices(self.state.model, self.ttl) is not None

    @property
    def conditions(self) -> str:
        return f"{self.state.model or 'unknown model'}, {self.state.window:,}-token window, {self.ttl:g} s cache"

    def _requests(self) -> Iterator[Request]:
        """One before each reply."""
        summaries = sorted(self.usage.summaries)
        times, clock, last, previous, passed = [summary.at for summary in summaries], 0.0, None, None, 0
        for step in self.history.steps:
            at = self.history.items[step].place.message
            message = self.conversation.messages[at]
            reply = self.usage.reply_of(message)
            if reply and (reply is previous or reply.is_summary):
                continue
            summary = None
            if (time := self.file.time_of(message)) is not None:
                due = bisect_right(times, time)
                summary = summaries[due - 1] if due > passed and last is not None else None
                clock, last, passed = time if last is None else clock + max(time - last, 0), time, max(due, passed)
            previous = reply
            yield Request(step, at, clock, reply, summary)

    def _state(self, window: int | None, ttl: float | None) -> HostState:
        file, replies = self.file, self.replies
        model = next((name for name, _ in Counter(reply.model for reply in replies).most_common()), "") or file.model
        writes = [reply.ttl for reply in replies if reply.ttl]
        is_long = writes.count(LONG_TTL) > len(writes) * _STRAY_SHARE
        lifetime = LONG_TTL if is_long else usual_cache_ttl(model) if writes else file.cache_ttl
        largest = max((reply.tokens for reply in replies), default=0)
        return HostState(
            window=window or max(file.window or USUAL_WINDOW, largest),
            model=model,
            cache_ttl=ttl or lifetime or SHORT_TTL,
            overhead=file.overhead,
        )

    def _sizes(self) -> list[int]:
        """Read off how much each request outgrew the one before. What the text leaves unexplained is reasoning."""
        items, steps = self.history.items, []
        metered = [(request.items, request.reply.tokens) for request in self.requests if request.reply]
        for (start, before), (stop, after) in pairwise(metered):
            thoughts = [at for at in range(start, stop) if items[at].kind is Kind.REASONING]
            text = sum(item.tokens for item in items[start:stop] if item.kind is not Kind.REASONING)
            if after > before and text:
                steps.append((not thoughts, text, after - before, thoughts))
        if steps:
            clearest = sorted(steps)[-_STEPS_MEASURED:]
            self.scale = min(max(median(grown / text for _, text, grown, _ in clearest), _LEAST_SCALE), _MOST_SCALE)
        sizes = [round(item.tokens * self.scale) for item in items]
        for _, text, grown, thoughts in steps:
            for at in thoughts:
                least = block_tokens(items[at].part.text) * self.scale
                sizes[at] = round(max((grown - text * self.scale) / len(thoughts), least))
        return sizes


def _reading_once(format: Format, messages: Sequence[Message]) -> Format:
    """Every replay gets the same parts for these messages, and with them their sizes and hashes."""
    known: dict[int, Sequence[Part] | None] = dict.fromkeys(map(id, messages))

    def parts(message: Message) -> Sequence[Part]:
        if (found := known.get(id(message))) is None:
            found = format.parts(message)
            if id(message) in known:
                known[id(message)] = found
        return found

    once = copy(format)
    once.parts = parts  # type: ignore[method-assign]
    once.interpret = lru_cache(_CALLS_REMEMBERED)(format.interpret)  # type: ignore[method-assign]
    return once


REREAD_TOKENS = 1_500
_SHORTEST_ANCHOR = 20
_LINE_PREFIX = re.compile(r"^(?: *\d+[→\t:]|\+)", re.MULTILINE)
_LONGEST = 400
"""Items of raw history."""
_SHRUNK = 0.7
"""A request that holds less than this of the one before follows a compaction."""


# Edits whose replaced text had left the view. The agent would have had to read the file again.


class View(NamedTuple):
    """What a cut left of the items before `stop`."""

    stop: int = 0
    whole: frozenset[int] = frozenset()
    text: str = ""
    """All else that is shown: stubs and their calls, records, and the files as they stand."""


class Anchors:
    """Each edit's longest replaced line, and the earlier items that showed it."""

    def __init__(self, items: Sequence[Item]) -> None:
        self.lines = {index: line for index, item in enumerate(items) if (line := _anchor_of(item))}
        wanted = set(self.lines.values())
        self._places: defaultdict[str, list[int]] = defaultdict(list)
        for index, item in enumerate(items if wanted else ()):
            text = "\n".join([*strings_in(item.part.arguments), item.body.text])
            for line in wanted.intersection(map(str.strip, _LINE_PREFIX.sub("", text).split("\n"))):
                self._places[line].append(index)

    def missed(self, view: View, start: int, stop: int) -> int:
        """How many of the edits in this step needed a line that they had seen, and could no longer."""
        count = 0
        for line in filter(None, map(self.lines.get, range(start, stop))):
            places = self._places[line]
            earlier = (index for index in reversed(places) if index < start)
            is_shown = any(index >= view.stop or index in view.whole for index in earlier) or line in view.text
            count += bool(places) and places[0] < start and not is_shown
        return count


def _anchor_of(item: Item) -> str:
    if item.action.verb is not Verb.EDIT:
        return ""
    arguments = item.part.arguments
    if any(edit.old for edit in item.action.edits):
        lines = "\n".join(edit.old or "" for edit in item.action.edits).split("\n")
    else:
        text = "\n".join(strings_in(arguments))
        lines = re.findall(r"(?m)^-(.*)", text) if "*** Update File:" in text else []
    longest = max(map(str.strip, lines), key=len, default="")
    return longest if len(longest) >= _SHORTEST_ANCHOR else ""


# A series of requests, and what each costs. Sizes are in the provider's tokens.


class Sent(NamedTuple):
    tokens: int
    cost: float
    """Of its input, with the host's summary before it and any re-read after it. In the recording's `prices`."""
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

    def send(self, request: Request, extra: float = 0) -> None:
        recording, tokens = self.recording, self.size(request)
        price, expired = recording.prices.at(tokens), bool(self.sent) and request.at - self._at > recording.ttl
        # Providers keep the messages before a cut only up to a breakpoint, so none of them counts as cached.
        cached = 0 if expired or not self.sent else recording.fixed if self._is_broken else self.sent[-1].tokens
        cost = extra + cached * price.read + (tokens - cached) * price.write
        step = recording.history.steps.get(request.items)
        if missed := self.anchors.missed(self._view, step[0], step[-1] + 1) if step else 0:
            cost += tokens * price.read + REREAD_TOKENS * price.write
        self.sent.append(Sent(tokens, cost, expired, missed))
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
        reply, summary, extra = request.reply, request.summary, 0.0
        is_full = not recording.replies and series.size(request) > recording.state.window
        if series.sent and (summary or is_full):
            written = round(summary.tokens * recording.scale) if summary and summary.tokens else SUMMARY_TOKENS
            price = recording.prices.at(before := series.sent[-1].tokens)
            extra = before * price.read + written * price.output
            size = reply.tokens if reply and summary and not summary.replaces_all else recording.fixed + written
            series.restart(request, size, View(request.items))
        elif reply and reply.tokens < reported * _SHRUNK:
            series.restart(request, reply.tokens, View())
        series.send(request, extra)
        reported = reply.tokens if reply else reported
    return series


class Replay:
    """What one `Session` would have sent. It is told the size of each request, as a provider would tell it.

    A cut goes over the whole raw history. So that time grows no faster than the session, a long history is rewritten
    after a cut, as a host that stores what we return does it.
    """

    def __init__(self, recording: Recording, anchors: Anchors, options: Options, longest: float = _LONGEST) -> None:
        self.series = Series(recording, anchors)
        self._recording, self._longest = recording, longest
        self._notes: dict[str, tuple[Kind, str]] = {}
        format = with_parts(recording.conversation.format, self._recognized)
        self._session = Session(ScratchStore(), "replay", format, options=options)
        self._messages: list[Message] = []
        self._taken = 0

    @property
    def history(self) -> History:
        return self._session.conversation.history

    @property
    def plan(self) -> Plan | None:
        return self._session.plan

    def run(self, on_request: Callable[[], object] = lambda: None) -> Series:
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
        state = replace(recording.state, now=request.at, usage=usage)
        self._messages += recording.conversation.messages[self._taken : request.messages]
        self._taken = request.messages
        session.update(self._messages, owned=True)
        try:
            outcome = session.prepare(state, reason)
        except DoesNotFit:
            outcome = session.look(state)
        if (why := outcome.report.reason) and (plan := outcome.plan):
            before = series.size(request)
            series.restart(request, *self._under(plan, request))
            series.cuts.append(Cut(len(series.sent), Reason(why), before, series.size(request), outcome.report.stages))
            if len(self.history.items) > self._longest:
                self._notes |= {fold.text: (Kind.RECORD, "") for fold in plan.folds}
                self._notes[plan.notice] = Kind.REMINDER, NOTICE_TOPIC
                self._messages = apply_patches(self._messages, outcome.patches)
        series.send(request)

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
