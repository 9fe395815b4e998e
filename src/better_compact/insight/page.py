"""One self-contained HTML page about a session's compaction. It has no script, and loads nothing."""

from collections import Counter
from dataclasses import replace

from jinja2 import Environment, PackageLoader, StrictUndefined

from better_compact.engine.policy import Policy
from better_compact.insight.archived import stubs_of
from better_compact.insight.chart import HEIGHT, WIDTH, Chart
from better_compact.insight.prices import input_bill
from better_compact.insight.recording import Recording
from better_compact.insight.replay import Replay
from better_compact.insight.savings import CAVEAT, assumptions_of
from better_compact.plan.model import Stage
from better_compact.store import Store

_PICTURE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")


def report_page(store: Store, recording: Recording, policy: Policy) -> bytes:
    whole, ours = Replay(recording, replace(policy, automatic=False)).run(), Replay(recording, policy).run()
    bills = [input_bill(replay.sent, policy.model, policy.cache_ttl or 0) for replay in (whole, ours)]
    never_cut = not ours.cuts
    if never_cut:
        ours.compact_now()
    freed = sum((Counter(cut.stages) for cut in ours.cuts), Counter[str]())
    templates = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    templates.filters["number"] = "{:,}".format
    page = templates.get_template("page.html").render(
        name=recording.file.path.name,
        assumptions=assumptions_of(policy),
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
