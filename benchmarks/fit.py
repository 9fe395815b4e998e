"""How closely `fit` meets its default budget on recorded Responses items, and how long it takes."""

import lzma
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.measure import Measurement, Skipped
from better_compact import DoesNotFit, FitConfig, fit
from better_compact.engine.fit import sizes_of
from better_compact.files.source import entry_of

RECORDINGS = Path(__file__).resolve().parents[2] / "shared" / "corpus" / "codex"


def measure() -> list[Measurement]:
    histories = [_items_in(path) for path in sorted(RECORDINGS.glob("*.xz"))]
    if not histories:
        raise Skipped("there are no Codex recordings in ../shared")
    config, reports, seconds = FitConfig(), [], []
    with tempfile.TemporaryDirectory() as home:
        fit([{"role": "user", "content": "Load the vocabulary."}], config=config, home=home)
        for history in histories:
            start = time.process_time()
            try:
                reports.append(fit(history, config=config, home=home).report)
            except DoesNotFit:
                continue
            finally:
                seconds.append(time.process_time() - start)
        start = time.process_time()
        for history in histories:
            sizes_of(history)
        counting = time.process_time() - start
    used = [100 * report.tokens_after / config.context_limit for report in reports if report.compacted]
    largest = max(report.tokens_before for report in reports)
    counts = f"{len(used)} compacted and {len(histories) - len(reports)} refused, of {len(histories)}"
    slowest = f"at most {max(seconds):.1f} s of CPU, for histories of up to {largest:,} tokens"
    return [
        Measurement("largest result", max(used), 100, "% of the budget", counts),
        Measurement("most budget left unused", 100 - min(used), 10, "%"),
        Measurement("time", sum(seconds) / counting, 45, "x counting the tokens", slowest),
    ]


def _items_in(path: Path) -> list[Any]:
    entries = map(entry_of, lzma.decompress(path.read_bytes()).splitlines())
    return [entry["payload"] for entry in entries if entry.get("type") == "response_item"]
