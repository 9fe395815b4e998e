"""What rides on every request, by source: its size, its cost, its last use, and what moving it out of view saved."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from math import inf
from typing import NamedTuple

from better_compact.analysis.bill import charge_for
from better_compact.analysis.usage import Reply, Usage
from better_compact.core.history import Kind
from better_compact.core.ledger_text import age, money
from better_compact.files.reading import SessionFile

SYSTEM_PROMPT, TOOLS, SKILLS, AGENTS, HOOKS = "system prompt", "built-in tools", "skills", "agents", "hooks' output"
_MOST_REST, _MOST_OPENING = 70_000, 10_000
"""Past these, a first request is no measure of the fixed part: it carries on some earlier conversation."""
_LEAST_SCALE, _MOST_SCALE = 0.7, 2
_MOST_UNUSED, _LONGEST_NAME = 5, 38


class Switch(NamedTuple):
    """What the person can turn off as one."""

    name: str
    how: str


class Source(NamedTuple):
    """It rode on the requests after `since`, up to `until`."""

    group: str
    tokens: int
    since: float = -inf
    until: float = inf
    item: str = ""
    """What a use of it goes by. Empty for what is never called, such as instructions."""
    switch: Switch | None = None
    moved: int = 0
    """The tokens that we keep out of view. Below 0 for what we brought back."""


class Told(NamedTuple):
    """What one file shows."""

    sources: Sequence[Source] = ()
    uses: Mapping[str, float] = {}
    """By item, when it was last used."""
    is_whole: bool = False
    """Whether the sources hold the system prompt and the tools."""


class Line(NamedTuple):
    name: str
    tokens: int
    dollars: float
    last_used: float | None
    """0 where no use was seen. None for what is never called."""
    how: str = ""

    @property
    def shown(self) -> str:
        """The end of a path says more than its start."""
        name = " ".join(self.name.split())
        return name if len(name) <= _LONGEST_NAME else f"…{name[1 - _LONGEST_NAME :]}"

    def use_in_words(self, now: float) -> str:
        return "" if self.last_used is None else f"{age(now - self.last_used)} ago" if self.last_used else "no use seen"


_Key = tuple[str, str, Switch | None]


@dataclass
class FixedPart:
    """Of one session or many, with their subagents. US dollars are at list prices."""

    sizes: dict[_Key, tuple[float, int]] = field(default_factory=dict)
    """When each source was last in a main conversation's request, and its tokens there."""
    costs: defaultdict[_Key, float] = field(default_factory=lambda: defaultdict(float))
    uses: dict[str, float] = field(default_factory=dict)
    saved: float = 0
    unsent: int = 0

    def add_file(
        self, file: SessionFile, usage: Usage, told: Told, is_new: Callable[[Reply], bool], *, is_main: bool
    ) -> None:
        """Only the replies that are `is_new` are charged."""
        self.note_uses(told.uses)
        replies = sorted((each for each in usage.replies if not each.thread), key=lambda each: each.at)
        if not any(map(is_new, replies)):
            return
        sources, times = _calibrated(file, usage, told, replies[0]), [reply.at for reply in replies]
        size = sum(source.tokens for source in sources if source.since < times[0] <= source.until)
        rates = [0.0, *accumulate(_rate(reply, size) if is_new(reply) else 0 for reply in replies)]
        counts, sizes = [0, *accumulate(map(is_new, replies))], Counter[_Key]()
        for source in sources:
            start, stop = bisect_right(times, source.since), bisect_right(times, source.until)
            key = source.group, source.item, source.switch
            self.costs[key] += source.tokens * (rates[stop] - rates[start])
            self.saved += source.moved * (rates[stop] - rates[start])
            self.unsent += source.moved * (counts[stop] - counts[start])
            sizes[key] += source.tokens if is_main and source.until >= times[-1] > source.since else 0
        self._note_sizes({key: (times[-1], tokens) for key, tokens in sizes.items() if tokens})

    def add(self, other: "FixedPart") -> None:
        self._note_sizes(other.sizes)
        self.note_uses(other.uses)
        for key, dollars in other.costs.items():
            self.costs[key] += dollars
        self.saved, self.unsent = self.saved + other.saved, self.unsent + other.unsent

    def note_uses(self, uses: Mapping[str, float]) -> None:
        self.uses |= {item: at for item, at in uses.items() if at > self.uses.get(item, 0)}

    def _note_sizes(self, sizes: Mapping[_Key, tuple[float, int]]) -> None:
        self.sizes |= {key: size for key, size in sizes.items() if size > self.sizes.get(key, (-inf, 0))}

    @property
    def dollars(self) -> float:
        return sum(self.costs.values())

    def by_source(self) -> list[Line]:
        """Costliest first."""
        groups = defaultdict(list)
        for key in self.costs:
            groups[key[0]].append(key)
        return _in_order(self._line(group, keys) for group, keys in groups.items())

    def unused(self) -> list[Line]:
        """The costliest of what is still there and can be turned off."""
        switches = defaultdict(list)
        for key in self.costs:
            if switch := key[2]:
                switches[switch].append(key)
        lines = (self._line(switch.name, keys, switch.how) for switch, keys in switches.items())
        return _in_order(line for line in lines if line.last_used == 0 and line.tokens)[:_MOST_UNUSED]

    def _line(self, name: str, keys: Sequence[_Key], how: str = "") -> Line:
        """Its tokens are those of the latest request that had any of it."""
        sizes = [self.sizes[key] for key in keys if key in self.sizes]
        latest = max(sizes, default=(0, 0))[0]
        last_used = max((self.uses.get(item, 0) for _, item, _ in keys if item), default=None)
        dollars = sum(self.costs[key] for key in keys)
        return Line(name, sum(tokens for at, tokens in sizes if at == latest), dollars, last_used, how)

    def in_words(self, now: float) -> list[str]:
        """Plain text. Its names come from the session, and may hold control characters."""
        sections = {"The fixed part, by source": self.by_source(), "The largest with no use seen": self.unused()}
        width, words = max((len(line.shown) + 2 for lines in sections.values() for line in lines), default=0), []
        width = max(width, *map(len, sections))
        for (title, lines), last in zip(sections.items(), ("Last used", "To turn it off"), strict=True):
            words += ["", f"{title:<{width}}{'Tokens':>8}{'Cost':>9}  {last}"] if lines else []
            for line in lines:
                cost, remark = money(line.dollars) if line.dollars else "", line.how or line.use_in_words(now)
                words.append(f"  {line.shown:<{width - 2}}{line.tokens:>8,}{cost:>9}  {remark}".rstrip())
        return words[1:]

    def saving(self, *, in_money: bool = True) -> str:
        """Empty where nothing was moved."""
        if self.unsent <= 0:
            return ""
        worth = f", about {money(self.saved)}" if in_money and self.saved >= 0.005 else ""
        return f"Moving what is unused out of view has saved {self.unsent:,} tokens{worth}, apart from any cut."


def _in_order(lines: Iterable[Line]) -> list[Line]:
    return sorted(
        (line for line in lines if line.tokens or line.dollars), key=lambda line: (-line.dollars, -line.tokens)
    )


def _rate(reply: Reply, size: int) -> float:
    """What a token of the fixed part cost. It opens the request, so it is the first to be read from the cache."""
    if not (size and (charge := charge_for(reply))):
        return 0
    cached = min(reply.read / size, 1)
    return cached * charge.read / max(reply.read, 1) + (1 - cached) * charge.missed / max(
        reply.fresh + reply.written, 1
    )


def _calibrated(file: SessionFile, usage: Usage, told: Told, first: Reply) -> Sequence[Source]:
    """The first request, less its conversation, is the whole fixed part in the provider's own count."""
    opening = 0
    for message in file.recorded():
        if usage.reply_of(message) or opening > _MOST_OPENING:
            break
        opening += sum(
            part.tokens for part in file.format.parts(message) if part.kind not in (Kind.SYSTEM, Kind.REMINDER)
        )
    itemized = sum(source.tokens for source in told.sources if source.since < first.at <= source.until)
    rest = first.tokens - opening - itemized
    if opening > _MOST_OPENING or rest > _MOST_REST:
        return told.sources
    if not told.is_whole:
        has_prompt = any(source.group == SYSTEM_PROMPT for source in told.sources)
        return [*told.sources, Source(f"{'' if has_prompt else 'system prompt, '}tools and the rest", max(rest, 0))]
    scale = min(max(first.tokens / max(itemized + opening, 1), _LEAST_SCALE), _MOST_SCALE)
    return [each._replace(tokens=round(each.tokens * scale), moved=round(each.moved * scale)) for each in told.sources]
