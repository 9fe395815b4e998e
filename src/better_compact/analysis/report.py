"""One self-contained HTML page about a session. It has no script, and loads nothing."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from math import floor, log10
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from better_compact.analysis.context import Context, archived_in
from better_compact.analysis.paid import quota_in_words
from better_compact.analysis.recording import Recording
from better_compact.analysis.replay import Replay, as_it_ran, uncut
from better_compact.analysis.rereads import Anchors
from better_compact.analysis.savings import CAVEAT, Comparison, quota_changes
from better_compact.core.history import Attachment, History, Item, Kind
from better_compact.core.ledger import Account, Cut
from better_compact.core.ledger_text import harm, money, percent_range, saving
from better_compact.core.options import Options
from better_compact.core.plan import Plan, Stage
from better_compact.core.refs import listed_in
from better_compact.core.text import one_line
from better_compact.engine.recall import attachments_in
from better_compact.errors import BetterCompactError
from better_compact.store import EVERYWHERE
from better_compact.store.folder import FolderStore

_PICTURE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_LABEL_WIDTH = 110
_SPEAKERS = {Kind.PROMPT: "you", Kind.SPEECH: "agent"}


def report_page(store: FolderStore, now: Context, options: Options) -> bytes:
    recording, anchors = now.recording, Anchors(now.recording.history.items)
    account = now.paid.account
    baseline, replay = as_it_ran(recording, anchors), Replay(recording, anchors, options, account.weights)
    ours, every = replay.run(), range(len(recording.requests))
    comparison = Comparison.of(baseline, ours, every, account.weights, options)
    rereads, never_cut = sum(sent.rereads for sent in ours.sent), not ours.cuts
    if never_cut:
        replay.compact_now()
    # A file with no usage does not say what was sent.
    real = [(at, request.reply.tokens) for at, request in enumerate(recording.requests) if request.reply]
    whole = real or list(enumerate(sent.tokens for sent in uncut(recording, anchors).sent))
    freed = sum((Counter(cut.stages) for cut in ours.cuts), Counter[str]())
    shown = list(entries_of(now.history, now.plan, store))
    is_cut = any(entry.originals for entry in shown)
    templates = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    templates.filters |= {"number": "{:,}".format, "money": money, "when": _when}
    page = templates.get_template("report.html").render(
        name=now.file.path.name,
        now=now,
        today=time.time(),
        bill=now.paid.bill,
        saving=saving(account.balance, account.weights),
        harm=harm(account.balance.refetched),
        refetches=account.balance.refetched.calls,
        refetches_after=_refetches_after(account),
        is_subscription=account.weights is not None,
        quota_change=percent_range(quota_changes(now.paid.bill, [comparison], account.weights)),
        quota_used=quota_in_words(now.paid.quota),
        real_cuts=list(_placed(account.cuts, recording)),
        recording=recording,
        caveat=CAVEAT,
        preset=options.preset.name,
        whole=whole,
        baseline=baseline,
        ours=ours,
        comparison=comparison,
        rereads=rereads,
        never_cut=never_cut,
        chart=Chart(len(ours.sent), max([0, *(size for _, size in whole), *(sent.tokens for sent in ours.sent)])),
        freed={stage.value: freed[stage] for stage in Stage if freed[stage]},
        shown=shown,
        stubs=[] if is_cut else [each for each in entries_of(replay.history, replay.plan, store) if each.originals],
        picture_types=_PICTURE_TYPES,
    )
    return page.encode("utf-8", "backslashreplace")


def _refetches_after(account: Account) -> list[int]:
    """For each cut. A cut's own count is of the stretch before it."""
    counts = [cut.refetched.calls for cut in account.cuts[1:]]
    return [*counts, max(account.balance.refetched.calls - sum(counts), 0)]


def _placed(cuts: Iterable[Cut], recording: Recording) -> Iterator[tuple[int, Cut]]:
    """Each with the first request that followed it, or else the last."""
    requests, at = recording.requests, 0
    for cut in cuts:
        # A host may stamp a reply just before it asks us for the request.
        while at < len(requests) - 1 and requests[at].at < cut.at and not _follows(recording, at, cut):
            at += 1
        yield at, cut


def _follows(recording: Recording, at: int, cut: Cut) -> bool:
    reply = recording.requests[at].reply
    return recording.requests[at + 1].at > cut.at and reply is not None and reply.tokens < (cut.before + cut.after) / 2


def _when(seconds: float) -> str:
    return f"{datetime.fromtimestamp(min(max(seconds, 0), 1e11)):%Y-%m-%d %H:%M}"


# Where things go in the chart of context size by request, in percent, so that its text keeps its size.


@dataclass(frozen=True)
class Chart:
    requests: int
    most_tokens: int

    def x(self, request: int) -> float:
        return round(100 * request / max(self.requests - 1, 1), 2)

    def y(self, tokens: float) -> float:
        return round(100 * (1 - tokens / (1.08 * max(self.most_tokens, 1))), 2)

    def points(self, sizes: Iterable[tuple[int, int]]) -> str:
        return " ".join(f"{self.x(request)},{self.y(tokens)}" for request, tokens in sizes)

    @property
    def token_ticks(self) -> range:
        return range(0, self.most_tokens + 1, _round_step(self.most_tokens / 5))

    @property
    def request_ticks(self) -> range:
        step = _round_step(self.requests / 6)
        return range(step, self.requests + 1, step)


def _round_step(least: float) -> int:
    power: int = 10 ** floor(log10(max(least, 1)))
    return next(power * digit for digit in (1, 2, 5, 10) if power * digit >= least)


# A context in order, with what each stub and record stands for.


class Original(NamedTuple):
    label: str
    ref: str
    text: str
    attachments: tuple[Attachment, ...] = ()


class Entry(NamedTuple):
    label: str
    shown: str
    """What the model sees. Empty for what was removed outright."""
    originals: list[Original]
    """Empty for what stands as it was."""
    is_conversation: bool = False


def entries_of(history: History, plan: Plan | None, store: FolderStore) -> Iterator[Entry]:
    """With the stubs of `plan`, and those that the history already holds."""
    items, removed = history.items, list[Original]()
    edits = {edit.item: edit for edit in plan.edits} if plan else {}
    folds = {fold.items[-1 if fold.rolling else 0]: fold for fold in plan.folds} if plan else {}
    folded = {index for fold in folds.values() for index in fold.items}

    def archived(item: Item) -> list[Original]:
        return [original for ref in archived_in(item) for original in _from_archive(store, ref, _label(item))]

    def originals_of(item: Item) -> list[Original]:
        return archived(item) or [Original(_label(item), item.ref, item.content, item.body.attachments)]

    for index, item in enumerate(items):
        if plan and index == plan.tail:
            yield Entry("Better Compact's notice", plan.notice, [])
        if fold := folds.get(index):
            originals = [original for at in fold.items if items[at].content for original in originals_of(items[at])]
            yield Entry(fold.text.partition("\n")[0], fold.text, originals)
        elif index in folded or not item.content:
            continue
        elif (edit := edits.get(index)) is None:
            yield Entry(_label(item), item.content, archived(item), item.kind in _SPEAKERS)
        elif edit.text is None:
            removed += originals_of(item)
        else:
            yield Entry(_label(item), edit.text, originals_of(item))
    if removed:
        yield Entry("Removed reasoning and reminders", "", removed)


def _from_archive(store: FolderStore, ref: str, label: str) -> Iterator[Original]:
    """A list gives what it names. A ref that is not in the archive was only mentioned, or has been erased."""
    waiting, seen = [(ref, label)], {ref}
    while waiting:
        ref, label = waiting.pop()
        try:
            text = store.archive.text(ref, EVERYWHERE)
        except BetterCompactError:
            continue
        if (listed := listed_in(text).items()) and all(map(listed_in, text.split("\n"))):
            waiting += reversed([entry for entry in listed if entry[0] not in seen])
            seen.update(entry[0] for entry in listed)
        else:
            yield Original(label, ref, text, tuple(attachments_in(store, text, EVERYWHERE)))


def _label(item: Item) -> str:
    said = f"{_SPEAKERS.get(item.kind, item.kind)}: {item.part.text[:500]}"
    what = f"{item.part.name} {item.action.subject}" if item.kind is Kind.CALL else said
    return one_line(what, _LABEL_WIDTH)
