"""One self-contained HTML page about a session. It has no script, and loads nothing."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import datetime

from jinja2 import Environment, PackageLoader, StrictUndefined

from better_compact.analysis.chart import Chart
from better_compact.analysis.context import Context
from better_compact.analysis.entries import Reach, entries_of
from better_compact.analysis.paid import quota_in_words
from better_compact.analysis.recording import Recording
from better_compact.analysis.replay import Replay, as_it_ran, uncut
from better_compact.analysis.rereads import Anchors
from better_compact.analysis.savings import CAVEAT, Comparison, quota_changes
from better_compact.core.ledger import Account, Cut
from better_compact.core.ledger_text import harm, money, percent_range, saving
from better_compact.core.options import Options
from better_compact.core.plan import Stage
from better_compact.store.folder import FolderStore

_PICTURE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")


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
    reach = Reach(store, now.file.session, now.history)
    shown = list(entries_of(now.history, now.plan, reach))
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
        stubs=[] if is_cut else [each for each in entries_of(replay.history, replay.plan, reach) if each.originals],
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
