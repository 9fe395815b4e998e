"""Where the tokens of a context are."""

from collections.abc import Iterable
from dataclasses import dataclass
from heapq import nlargest
from typing import NamedTuple

from better_compact.core.calibration import Calibration
from better_compact.core.history import History, Item, Kind
from better_compact.core.plan import Plan, size_under, sizes_under
from better_compact.core.text import one_line

_KINDS = {
    Kind.SYSTEM: "system prompt and tools",
    Kind.PROMPT: "typed text",
    Kind.RECORD: "archive records",
    Kind.REMINDER: "reminders",
    Kind.SKILL: "skills",
    Kind.EVENT: "files and notices",
    Kind.SPEECH: "assistant text",
    Kind.REASONING: "reasoning",
    Kind.CALL: "tool traffic",
    Kind.RESULT: "tool traffic",
}
_LONGEST_NAME = 80


class Share(NamedTuple):
    name: str
    """Session text, on one line. It may still hold control characters."""
    raw: int
    sent: int
    """Under the plan. With none, the same as `raw`."""
    items: int = 0


@dataclass(frozen=True)
class Breakdown:
    """Where the tokens are. Each list is ordered by what is sent, largest first."""

    kinds: tuple[Share, ...]
    """They add up to the whole request."""
    tools: tuple[Share, ...]
    largest: tuple[Share, ...]

    @property
    def raw(self) -> int:
        return sum(share.raw for share in self.kinds)

    @property
    def sent(self) -> int:
        return sum(share.sent for share in self.kinds)


def break_down(
    history: History,
    plan: Plan | None = None,
    *,
    overhead: int = 0,
    calibration: Calibration = Calibration(),  # noqa: B008
    largest: int = 8,
) -> Breakdown:
    """`plan` must fit `history`. `overhead` is that of `HostState`."""

    def share(name: str, raw: int, sent: int, items: int = 1) -> Share:
        return Share(name, round(raw * calibration.scale), round(sent * calibration.scale), items)

    sized = list(zip(history.items, sizes_under(history, plan), strict=True))
    fixed = calibration.real(overhead)
    records = plan.note_tokens if plan else 0
    kinds = [Share(_KINDS[item.kind], item.tokens, sent, 1) for item, sent in sized]
    unseen = (
        round(size_under(history, each).thoughts * calibration.thought / calibration.scale) for each in (None, plan)
    )
    kinds += [Share(_KINDS[Kind.REASONING], *unseen)]
    kinds += [Share(_KINDS[Kind.RECORD], 0, records, len(plan.folds) + 1 if plan else 0)]
    tools = (Share(item.part.name, item.tokens, sent, 1) for item, sent in sized if item.kind is Kind.CALL)
    biggest = nlargest(largest, sized, key=lambda each: (each[1], each[0].tokens))
    return Breakdown(
        kinds=_totals([*(share(*total) for total in _totals(kinds)), Share(_KINDS[Kind.SYSTEM], fixed, fixed)]),
        tools=tuple(share(one_line(name, _LONGEST_NAME), *sizes) for name, *sizes in _totals(tools)),
        largest=tuple(share(_label(item), item.tokens, sent) for item, sent in biggest),
    )


def _totals(shares: Iterable[Share]) -> tuple[Share, ...]:
    sums: dict[str, Share] = {}
    for name, raw, sent, items in shares:
        old = sums.get(name, Share(name, 0, 0))
        sums[name] = Share(name, old.raw + raw, old.sent + sent, old.items + items)
    return tuple(sorted((each for each in sums.values() if each.raw or each.sent), key=lambda s: (-s.sent, -s.raw)))


def _label(item: Item) -> str:
    if item.kind is Kind.CALL:
        return one_line(f"{item.part.name} {item.action.subject}", _LONGEST_NAME)
    return one_line(f"{_KINDS[item.kind]}: {item.part.content[: _LONGEST_NAME * 4]}", _LONGEST_NAME)
