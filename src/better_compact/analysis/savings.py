"""What sessions cost, and what each preset would have cost in their place."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import NamedTuple

from msgspec import Struct

from better_compact.analysis.bill import Bill, Deduplicator, charge_for
from better_compact.analysis.catalog import Catalog, Found
from better_compact.analysis.paid import Paid, paid_for, usage_in
from better_compact.analysis.recording import Recording
from better_compact.analysis.replay import Replay, Series, as_it_ran, uncut
from better_compact.analysis.replay_cache import ReplayCache
from better_compact.analysis.rereads import Anchors
from better_compact.core.ledger import Balance
from better_compact.core.options import PRESETS, Options, Preset
from better_compact.core.prices import CLAUDE_WEIGHTS, Use, Weights

NO_COMPACTION = "none"
"""The session as it ran. A file with no usage does not tell, so there it is the whole history every time."""
CAVEAT = (
    "This is a replay that holds the agent's actions fixed. It estimates cost and loss, "
    "and is not a measure of task success."
)


class Comparison(Struct, frozen=True):
    """The input of the requests that were replayed: what it cost, and what it would have."""

    paid: float = 0
    replayed: float = 0
    quota: tuple[float, ...] = ()
    """For a subscriber, the difference between the two under each of the weights."""

    @classmethod
    def of(
        cls, baseline: Series, replayed: Series, counted: Sequence[int], weights: Weights | None, options: Options
    ) -> "Comparison":
        """The two series are of one model of the cache. Their ratio is applied to what was really paid."""
        recording = baseline.recording
        replies = filter(None, (recording.requests[at].reply for at in counted if recording.is_priced))
        charges = list(filter(None, map(charge_for, replies)))
        paid = sum(charge.read + charge.missed for charge in charges) or _input_cost(baseline, counted, None)
        use = reduce(Use.plus, (charge.input for charge in charges), Use())

        def ratio(weight: float | None) -> float:
            before = _input_cost(baseline, counted, weight)
            return _input_cost(replayed, counted, weight) / before if before else 1

        weight = options.cache_read_weight
        if weight is None and weights == CLAUDE_WEIGHTS:
            weight = max(CLAUDE_WEIGHTS)
        return cls(paid, paid * ratio(weight), tuple(use.at(each) * (ratio(each) - 1) for each in weights or ()))

    @property
    def ratio(self) -> float | None:
        return self.replayed / self.paid if self.paid else None


class Figures(Struct, frozen=True):
    """One session under one preset."""

    tokens: int
    """Input tokens over all requests, cached ones too."""
    largest_request: int
    compactions: int
    rereads: int
    comparison: Comparison


class Replayed(Struct, frozen=True):
    """One session under every preset. It is cached, and so holds none of the session's content."""

    presets: dict[str, Figures]
    estimated: float
    """What a file with no usage is taken to have cost."""
    is_priced: bool
    model: str
    conditions: str
    requests: int
    edits: int
    """Those that replace text, and so can need a re-read."""


class Row(NamedTuple):
    paid: Paid
    replayed: Replayed

    @property
    def dollars(self) -> float:
        return self.paid.bill.dollars + self.replayed.estimated


@dataclass(frozen=True)
class Total:
    """The sum of some sessions."""

    rows: Sequence[Row]

    @property
    def dollars(self) -> float:
        return sum(row.dollars for row in self.rows)

    @property
    def bill(self) -> Bill:
        bill = Bill()
        for row in self.rows:
            bill.add(row.paid.bill)
        return bill

    @property
    def balance(self) -> Balance:
        """Of the cuts that were really made."""
        return reduce(Balance.plus, (row.paid.account.balance for row in self.rows), Balance())

    def by_payer(self) -> dict[Weights | None, "Total"]:
        """Money and each subscription's quota do not add up, so their sessions are summed apart."""
        payers = dict.fromkeys(row.paid.account.weights for row in self.rows)
        return {each: Total([row for row in self.rows if row.paid.account.weights == each]) for each in payers}

    def figures(self, preset: str) -> list[Figures]:
        return [row.replayed.presets[preset] for row in self.rows]

    def input(self, preset: str, *, is_priced: bool = True) -> Comparison:
        """That of sessions with no price is in proportion only."""
        chosen = [row.replayed.presets[preset].comparison for row in self.rows if row.replayed.is_priced == is_priced]
        return Comparison(sum(each.paid for each in chosen), sum(each.replayed for each in chosen))

    def bill_over_paid(self, preset: str) -> float | None:
        return self.input(preset).ratio or self.input(preset, is_priced=False).ratio

    def dollars_under(self, preset: str) -> float:
        change = self.input(preset)
        return self.dollars + change.replayed - change.paid

    def costlier_sessions(self, preset: str) -> int:
        return sum(round(figures.comparison.ratio or 0, 2) > 1 for figures in self.figures(preset))

    def costlier_by_weight(self, preset: str) -> list[int]:
        """For sessions of one subscription: how many would have used more, under each of its weights."""
        changes = (Total([row]).quota_changes(preset) for row in self.rows)
        return [sum(round(each, 2) > 0 for each in column) for column in zip(*filter(None, changes), strict=False)]

    def quota_changes(self, preset: str) -> list[float]:
        """For sessions of one subscription: the change in all that they used, under each of its weights."""
        comparisons = [figures.comparison for figures in self.figures(preset)]
        return quota_changes(self.bill, comparisons, self.rows[0].paid.account.weights)


def quota_changes(bill: Bill, comparisons: Sequence[Comparison], weights: Weights | None) -> list[float]:
    wholes = [bill.use.at(weight) for weight in weights or ()]
    return [sum(each.quota[at] for each in comparisons) / whole for at, whole in enumerate(wholes) if whole]


@dataclass
class Savings:
    """It holds one session's content at a time."""

    catalog: Catalog
    options: Options
    """The person's. Each preset takes the place of theirs in turn."""
    cache: ReplayCache[Replayed]
    window: int | None = None
    ttl: float | None = None
    since: float = 0
    is_subscription: bool | None = None
    """The person's word, which wins over what the hosts show."""
    rows: list[Row] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._counted = Deduplicator(self.since)

    def add(self, found: Found, on_progress: Callable[[float], object] = lambda share: None) -> None:
        """`on_progress` is given shares of this session's work, which add up to one."""
        file = found.open()
        usage = usage_in(found, file)
        old = frozenset(reply.id for reply in usage.replies if not self._counted.is_new(reply, usage))
        paid = paid_for(self.catalog, found, file, usage, self._counted, self.is_subscription)
        if paid.last_used < self.since and not paid.bill.requests:
            return
        weights = paid.account.weights

        def replay() -> Replayed:
            recording = Recording(self.catalog.store, found, file, window=self.window, ttl=self.ttl)
            return self._replay(recording, _counted_requests(recording, old), weights, on_progress)

        conditions = found.host, sorted(old), self.window, self.ttl, weights, self.options
        self.rows.append(Row(paid, self.cache.get(file.source.lines, repr(conditions), replay)))

    def _replay(
        self,
        recording: Recording,
        counted: Sequence[int],
        weights: Weights | None,
        on_progress: Callable[[float], object],
    ) -> Replayed:
        anchors, share = Anchors(recording.history.items), 1 / max(len(recording.requests) * len(PRESETS), 1)
        baseline, presets = as_it_ran(recording, anchors), {}
        for name in (NO_COMPACTION, *PRESETS):
            if name in PRESETS and counted:
                options = under_preset(self.options, PRESETS[name])
                series = Replay(recording, anchors, options, weights).run(lambda: on_progress(share))
            else:
                series = baseline if recording.replies else uncut(recording, anchors)
            presets[name] = _figures(series, counted, Comparison.of(baseline, series, counted, weights, self.options))
        is_estimated = recording.is_priced and not recording.usage.replies
        return Replayed(
            presets=presets,
            estimated=_input_cost(baseline, counted, None) if is_estimated else 0,
            is_priced=recording.is_priced,
            model=recording.state.model or "",
            conditions=recording.conditions,
            requests=len(counted),
            edits=sum(index >= recording.requests[counted[0]].items for index in anchors.lines) if counted else 0,
        )


def under_preset(options: Options, preset: Preset) -> Options:
    """The person's options, with cuts turned on. A replay has no archive to offer from, and no side model."""
    return replace(options, preset=preset, automatic=True, offers=False, relevance_threshold=None)


def _counted_requests(recording: Recording, old_replies: frozenset[str]) -> list[int]:
    """A fork is replayed from its start, and answers only for the requests that it made itself."""
    counted, is_own = [], True
    for at, request in enumerate(recording.requests):
        if request.reply:
            is_own = request.reply.id not in old_replies
        if is_own:
            counted.append(at)
    return counted


def _input_cost(series: Series, counted: Sequence[int], weight: float | None) -> float:
    """With no `weight` for a cached token, at list prices."""
    return sum(series.sent[at].cost if weight is None else series.sent[at].use.at(weight) for at in counted)


def _figures(series: Series, counted: Sequence[int], comparison: Comparison) -> Figures:
    sizes, own = [series.sent[at].tokens for at in counted], set(counted)
    cuts, rereads = sum(cut.request in own for cut in series.cuts), sum(series.sent[at].rereads for at in counted)
    return Figures(sum(sizes), max(sizes, default=0), cuts, rereads, comparison)
