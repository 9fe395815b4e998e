"""Cost, loss and delay on recorded sessions, as scored by the replay judge in ../shared."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import Measurement, Skipped

SHARED = Path(__file__).resolve().parents[2] / "shared"
LOSSES = {"replies lost %": 1, "facts missed %": 8, "edits missed %": 4}
RUNS = {
    "as recorded": (["--as-recorded"], {"bill": 0.6, "worst bill": 1.05, **LOSSES, "searches failed %": 25}),
    # Reads are half the price, so there is less to save: the bill need only be under the host's.
    "as recorded, claude-opus-5-5": (["--as-recorded", "--model", "claude-opus-5-5"], {"bill": 1, **LOSSES}),
    "max, 100,000 window": (["--preset", "max"], {"searches failed %": 25}),
    "light, 100,000 window": (
        ["--preset", "light"],
        {"bill": 0.45, "replies lost %": 2, "facts missed %": 12, "edits missed %": 8},
    ),
}
FAULTS = ("prompts lost %", "results lost %", "over window", "malformed", "forged", "partial calls", "stale thinking")
PEERS = {"the host alone": "host", "an early summary": "peers:EarlySummary", "CliffCompaction": "peers:Cliff"}


def measure() -> list[Measurement]:
    if not (SHARED / "judge" / "replay.py").exists():
        raise Skipped("the judge and its recordings are not in ../shared")
    runs = {name: judge(*options) for name, (options, _) in RUNS.items()}
    figures = [
        Measurement(f"{name}, {figure.removesuffix(' %')}", runs[name][figure], limit, "%" if "%" in figure else "x")
        for name, (_, limits) in RUNS.items()
        for figure, limit in limits.items()
    ]
    figures.append(Measurement("faults", sum(run[fault] for run in runs.values() for fault in FAULTS), 0, "in all"))

    ours, peers = runs["as recorded"], {name: judge("--as-recorded", "--policy", each) for name, each in PEERS.items()}
    for name, run in peers.items():
        detail = ", ".join(f"{figure} {run[figure]}" for figure in ("worst bill", *LOSSES, *FAULTS[:2]))
        figures.append(Measurement(f"bill, beside {name}", ours["bill"], run["bill"], "x", f"theirs: {detail}"))
    theirs = peers["CliffCompaction"]
    for figure, limit in (("median ms", 0.2), ("p99 ms", 1.5)):
        name, detail = f"{figure.removesuffix(' ms')} delay", f"{ours[figure]} ms and {theirs[figure]} ms"
        figures.append(Measurement(name, ours[figure] / theirs[figure], limit, "x CliffCompaction", detail))
    return figures


def judge(*options: str) -> dict[str, float]:
    sessions = sorted((SHARED / "corpus" / "claude-code").iterdir())
    with tempfile.TemporaryDirectory() as home:
        command = [sys.executable, "-B", SHARED / "judge" / "replay.py", *options, *sessions]
        return json.loads(subprocess.check_output(command, env={"HOME": home}))
