"""One self-contained HTML page about a session's compaction. It has no script, and loads nothing."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import floor, log10
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from better_compact.analysis.replay import Recording, Replay, Sent
from better_compact.analysis.savings import CAVEAT, assumptions_of, input_bill
from better_compact.core.history import ASSISTANT_KINDS, Attachment, History, Item
from better_compact.core.ladder.ranks import RECORD_LINE
from better_compact.core.ladder.stubs import STUB_LINE
from better_compact.core.plan import Plan, Stage
from better_compact.core.policy import HostState, Options, Policy, Preset
from better_compact.core.text import one_line
from better_compact.engine.recall import attachments_in
from better_compact.errors import BetterCompactError
from better_compact.store.folder import FolderStore

_PICTURE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")

WIDTH, HEIGHT = 880, 280

_LISTED = re.compile(r"^(bc:\d{18}) (.*)", re.MULTILINE)
_LABEL_WIDTH = 110


def report_page(store: FolderStore, recording: Recording, state: HostState, preset: Preset) -> bytes:
    policy = Policy(Options(preset=preset), state)
    whole, ours = (Replay(recording, state, options).run() for options in (Options(automatic=False), policy.options))
    bills = [input_bill(replay.sent, state.model, state.cache_ttl or 0) for replay in (whole, ours)]
    never_cut = not ours.cuts
    if never_cut:
        ours.compact_now()
    freed = sum((Counter(cut.stages) for cut in ours.cuts), Counter[str]())
    templates = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    templates.filters["number"] = "{:,}".format
    page = templates.get_template("report.html").render(
        name=recording.file.path.name,
        assumptions=assumptions_of(state),
        caveat=CAVEAT,
        policy=policy,
        whole=whole,
        ours=ours,
        bills=bills,
        never_cut=never_cut,
        chart=Chart(len(ours.sent), max((sent.tokens for sent in whole.sent), default=0)),
        width=WIDTH,
        height=HEIGHT,
        freed={stage.value: freed[stage] for stage in Stage if freed[stage]},
        stubs=stubs_of(recording.history, ours.plan, store),
        picture_types=_PICTURE_TYPES,
    )
    return page.encode("utf-8", "backslashreplace")


# Where things go in the chart of context size by request.


@dataclass(frozen=True)
class Chart:
    requests: int
    most_tokens: int

    def x(self, request: int) -> float:
        return round(WIDTH * request / max(self.requests - 1, 1), 1)

    def y(self, tokens: float) -> float:
        return round(HEIGHT * (1 - tokens / (1.08 * max(self.most_tokens, 1))), 1)

    def points(self, series: Sequence[Sent]) -> str:
        return " ".join(f"{self.x(request)},{self.y(sent.tokens)}" for request, sent in enumerate(series))

    @property
    def token_ticks(self) -> range:
        return range(0, self.most_tokens + 1, _round_step(self.most_tokens / 5))

    @property
    def request_ticks(self) -> range:
        step = _round_step(self.requests / 10)
        return range(step, self.requests + 1, step)


def _round_step(least: float) -> int:
    power: int = 10 ** floor(log10(max(least, 1)))
    return next(power * digit for digit in (1, 2, 5, 10) if power * digit >= least)


# Stubs and records, each with what it stands for.


class Original(NamedTuple):
    label: str
    ref: str
    text: str
    attachments: tuple[Attachment, ...] = ()


class Stub(NamedTuple):
    label: str
    shown: str
    """What the model sees. Empty for what was removed outright."""
    originals: list[Original]


def archived_in(item: Item) -> list[str]:
    """The refs of the stubs that an earlier compaction left in the item."""
    text = "" if item.body.kind in ASSISTANT_KINDS else item.body.text
    return STUB_LINE.findall(text) + RECORD_LINE.findall(text)


def stubs_of(history: History, plan: Plan | None, store: FolderStore) -> list[Stub]:
    """Those of `plan`, and those that the history already holds, in the order of the conversation."""
    items, stubs = history.items, {}
    for index, item in enumerate(items):
        if originals := [original for ref in archived_in(item) for original in _from_archive(store, ref, _label(item))]:
            stubs[index] = Stub(_label(item), item.body.text, originals)

    def originals_of(index: int) -> list[Original]:
        item = items[index]
        earlier = stubs.pop(index, None)
        return earlier.originals if earlier else [Original(_label(item), item.ref, item.content, item.body.attachments)]

    removed: list[Original] = []
    for edit in plan.edits if plan else ():
        if edit.text is not None:
            stubs[edit.item] = Stub(_label(items[edit.item]), edit.text, originals_of(edit.item))
        elif items[edit.item].content:
            removed += originals_of(edit.item)
    for fold in plan.folds if plan else ():
        originals = [original for index in fold.items if items[index].content for original in originals_of(index)]
        stubs[fold.items[0]] = Stub(fold.text.partition("\n")[0], fold.text, originals)
    last = [Stub("Removed reasoning and reminders", "", removed)] if removed else []
    return [stubs[index] for index in sorted(stubs)] + last


def _from_archive(store: FolderStore, ref: str, label: str) -> Iterator[Original]:
    """A list gives what it names. A ref that is not in the archive was only mentioned, or has been erased."""
    waiting, seen = [(ref, label)], {ref}
    while waiting:
        ref, label = waiting.pop()
        try:
            text = store.archive.text(ref)
        except BetterCompactError:
            continue
        if (listed := _LISTED.findall(text)) and len(listed) == text.count("\n") + 1:
            waiting += reversed([entry for entry in listed if entry[0] not in seen])
            seen.update(entry[0] for entry in listed)
        else:
            yield Original(label, ref, text, tuple(attachments_in(store, text)))


def _label(item: Item) -> str:
    what = f"{item.part.name} {item.action.subject}" if item.result else f"{item.kind}: {item.part.text[:500]}"
    return one_line(what, _LABEL_WIDTH)
