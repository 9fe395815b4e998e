"""What sessions cost, and what each preset would have cost in their place."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from better_compact.analysis.paid import Bill, Catalog, Found, Paid, Till, charge_for, paid_for
from better_compact.analysis.replay import Anchors, Recording, Replay, Series, as_it_ran, uncut
from better_compact.core.policy import PRESETS, Options

NO_COMPACTION = "none"
"""The session as it ran. A file with no usage does not tell, so there it is the whole history every time."""
CAVEAT = (
    "This is a replay that holds the agent's actions fixed. It estimates cost and loss, "
    "and is not a measure of task success."
)


class Comparison(NamedTuple):
    """The input of the requests that were replayed: what it cost, and what it would have."""

    paid: float = 0
    replayed: float = 0

    @classmethod
    def of(cls, recording: Recording, baseline: float, replayed: float, counted: Sequence[int]) -> "Comparison":
        """The two costs are of one model of the cache. Their ratio is applied to what was really paid."""
        replies = filter(None, (recording.requests[at].reply for at in counted))
        charges = filter(None, map(charge_for, replies if recording.is_priced else ()))
        paid = sum(charge.read + charge.missed for charge in charges) or baseline
        return cls(paid, paid * replayed / baseline if baseline else 0)

    def plus(self, other: "Comparison") -> "Comparison":
        return Comparison(self.paid + other.paid, self.replayed + other.replayed)

    @property
    def ratio(self) -> float | None:
        return self.replayed / self.paid if self.paid else None


@dataclass
class Total:
    tokens: int = 0
    """Input tokens over all requests, cached ones too."""
    largest_request: int = 0
    dollars: float = 0
    """For that input."""
    compactions: int = 0
    rereads: int = 0
    priced: Comparison = Comparison()  # noqa: RUF009
    unpriced: Comparison = Comparison()  # noqa: RUF009
    """In proportion only."""
    dearer_sessions: int = 0

    @property
    def bill_over_paid(self) -> float | None:
        return self.priced.ratio or self.unpriced.ratio


class Row(NamedTuple):
    paid: Paid
    estimated: float
    """What a file with no usage is taken to have cost."""
    presets: dict[str, Comparison]
    is_priced: bool
    model: str
    conditions: str

    @property
    def dollars(self) -> float:
        return self.paid.bill.dollars + self.estimated

    def dollars_under(self, preset: str) -> float:
        change = self.presets[preset]
        return self.dollars + (change.replayed - change.paid if self.is_priced else 0)


@dataclass
class Savings:
    """It holds one session's content at a time."""

    catalog: Catalog
    window: int | None = None
    ttl: float | None = None
    totals: dict[str, Total] = field(default_factory=lambda: {name: Total() for name in (NO_COMPACTION, *PRESETS)})
    rows: list[Row] = field(default_factory=list)
    bill: Bill = field(default_factory=Bill)
    requests: int = 0
    """Those replayed."""
    edits: int = 0
    """Those that replace text, and so can need a re-read."""
    _till: Till = field(default_factory=Till)

    @property
    def dollars(self) -> float:
        return sum(row.dollars for row in self.rows)

    def dollars_under(self, preset: str) -> float:
        return sum(row.dollars_under(preset) for row in self.rows)

    def add(self, found: Found, on_progress: Callable[[float], object] = lambda share: None) -> None:
        """`on_progress` is given shares of this session's work, which add up to one."""
        file = found.open()
        recording = Recording(self.catalog.store, found, file, window=self.window, ttl=self.ttl)
        counted = self._not_yet_counted(recording)
        paid = paid_for(self.catalog, found, file, recording.usage, self._till)
        anchors, share = Anchors(recording.history.items), 1 / max(len(recording.requests) * len(PRESETS), 1)
        ran = as_it_ran(recording, anchors)
        baseline = input_cost(ran, counted)
        comparisons = {}
        for name, total in self.totals.items():
            if name in PRESETS and counted:
                series = Replay(recording, anchors, Options(preset=PRESETS[name])).run(lambda: on_progress(share))
            else:
                series = ran if recording.replies else uncut(recording, anchors)
            comparisons[name] = Comparison.of(recording, baseline, input_cost(series, counted), counted)
            _add(total, series, counted, comparisons[name])
        estimated = baseline if recording.is_priced and not recording.usage.replies else 0
        model = recording.state.model or ""
        self.rows.append(Row(paid, estimated, comparisons, recording.is_priced, model, recording.conditions))
        self.bill.add(paid.bill)
        self.requests += len(counted)
        self.edits += sum(index >= recording.requests[counted[0]].items for index in anchors.lines) if counted else 0

    def _not_yet_counted(self, recording: Recording) -> list[int]:
        """A fork is replayed from its start, and answers only for the requests that it made itself."""
        counted, is_own = [], True
        for at, request in enumerate(recording.requests):
            if reply := request.reply:
                is_own = self._till.is_new(reply) and reply.id not in recording.usage.inherited
            counted += [at] * is_own
        return counted


def input_cost(series: Series, counted: Sequence[int]) -> float:
    return sum(series.sent[at].cost for at in counted)


def _add(total: Total, series: Series, counted: Sequence[int], comparison: Comparison) -> None:
    sizes, own = [series.sent[at].tokens for at in counted], set(counted)
    total.tokens += sum(sizes)
    total.largest_request = max([total.largest_request, *sizes])
    total.compactions += sum(cut.request in own for cut in series.cuts)
    total.rereads += sum(series.sent[at].rereads for at in counted)
    total.dearer_sessions += round(comparison.ratio or 0, 2) > 1
    if series.recording.is_priced:
        total.dollars += comparison.replayed
        total.priced = total.priced.plus(comparison)
    else:
        total.unpriced = total.unpriced.plus(comparison)
