"""The store on PostgreSQL beside the folder: what a request takes, and what a search finds."""

import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.measure import Measurement, Skipped
from better_compact import Compactor

ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared"
MODEL, REPLAYS, HITS = "claude-sonnet-4-5", 60, 5


def measure() -> list[Measurement]:
    sys.path.insert(0, str(ROOT / "tests"))
    from support.postgres import MISSING, Postgres, programs

    if not programs():
        raise Skipped(MISSING)
    with Postgres(fsync=True) as server, tempfile.TemporaryDirectory() as home:
        places = {"store": server.url}, {"home": home}
        short, long = (replays(places, steps) for steps in (20, 300))
        return [short, long, *(searches(places) if (SHARED / "judge" / "probes.jsonl").exists() else ())]


def replays(places: tuple[dict[str, Any], ...], steps: int) -> Measurement:
    """Each request is one step longer than the last. The stores take turns, so that both meet the same noise."""
    from support.dialects import AnthropicDialect
    from support.proxy import Talk

    compactors = [Compactor(MODEL, preset="light", **place) for place in places]
    talk = Talk(AnthropicDialect, f"Run {steps} jobs.").work(steps)
    for compactor in compactors:
        assert compactor.prepare(talk.history, f"{steps}", force=True).plan
    times = []
    for _ in range(REPLAYS):
        talk.work(1, lines=5)
        times.append([_seconds(partial(each.prepare, talk.history, f"{steps}")) for each in compactors])
    return _ratio(f"a replayed request, after {steps} steps", times, 3)


def searches(places: tuple[dict[str, Any], ...]) -> Iterator[Measurement]:
    """Each recorded session is cut once, at its end, and asked the judge's questions about what was archived."""
    sys.path.insert(0, str(SHARED / "judge"))
    from recorded import load

    probes = [json.loads(line) for line in (SHARED / "judge" / "probes.jsonl").read_text().splitlines()]
    compactors = [Compactor(MODEL, window=1_000_000, **place) for place in places]
    cuts, times, failed, differing = [], [], [0, 0], 0
    for path in sorted((SHARED / "corpus" / "claude-code").glob("*.xz")):
        recording = load(path)
        messages, name = recording.messages, recording.name
        cuts.append([_seconds(partial(each.prepare, messages, name, force=True)) for each in compactors])
        for probe in (probe for probe in probes if probe["session"] == name):
            asks = [partial(each.search, probe["query"], session=name, limit=HITS) for each in compactors]
            answers = [[each.recall(hit.ref) for hit in ask()] for each, ask in zip(compactors, asks, strict=True)]
            times.append(list(map(_seconds, asks)))
            differing += answers[0] != answers[1]
            for n, texts in enumerate(answers):
                failed[n] += not any(evidence in text for text in texts for evidence in probe["evidence"])
    ours, theirs = (100 * count / len(times) for count in failed)
    detail = f"the limit is the folder's; the top {HITS} differ for {differing} of {len(times)} questions"
    yield Measurement("searches failed", ours, theirs, "%", detail)
    yield _ratio("a search of one session", times, 3)
    yield _ratio("a cut of a whole session", cuts, 3)


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _ratio(name: str, times: list[list[float]], limit: float) -> Measurement:
    ours, theirs = map(statistics.median, zip(*times, strict=True))
    return Measurement(name, ours / theirs, limit, "x the folder", f"{1000 * ours:.2f} ms and {1000 * theirs:.2f} ms")
