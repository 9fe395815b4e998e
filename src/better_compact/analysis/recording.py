"""A session file as the series of requests that it amounts to, under the conditions in which it really ran."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from copy import copy
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise
from statistics import median
from typing import NamedTuple

from better_compact.analysis.catalog import Found
from better_compact.analysis.paid import usage_in
from better_compact.analysis.usage import Reply, Summary
from better_compact.core.history import History, Kind, Part
from better_compact.core.host_state import HostState
from better_compact.core.prices import LONG_TTL, SHORT_TTL, Prices
from better_compact.core.tokens import block_tokens
from better_compact.errors import BetterCompactError
from better_compact.files.reading import SessionFile, reading_errors
from better_compact.files.restoring import uncompacted
from better_compact.files.rewriting import USUAL_WINDOW
from better_compact.formats import Format, Message
from better_compact.formats.conversation import Conversation
from better_compact.formats.model_table import list_prices
from better_compact.formats.models import usual_cache_ttl
from better_compact.store.folder import FolderStore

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
        return list_prices(self.state.model, self.ttl, self.state.speed) or Prices.usual(self.ttl)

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
            speed=next((speed for speed, _ in Counter(reply.speed for reply in replies).most_common()), ""),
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
