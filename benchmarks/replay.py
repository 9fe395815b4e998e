"""Cost, loss and delay on recorded sessions, as scored by the replay judge in ../shared."""

import json
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path
from statistics import median

from benchmarks.measure import Measurement, Skipped

SHARED = Path(__file__).resolve().parents[2] / "shared"
LOSSES = {"replies lost %": 1, "facts missed %": 6.5, "figures missed %": 0.7, "edits missed %": 2.5}
RUNS = {
    "as recorded": (
        ["--as-recorded"],
        {"bill": 0.64, "worst bill": 1.08, **LOSSES, "searches failed %": 25, "cuts in a turn": 30},
    ),
    "as recorded, on a subscription": (
        ["--as-recorded", "--read-weight", "0.01"],
        {"bill": 0.76, "worst bill": 1.15, **LOSSES, "cuts in a turn": 20},
    ),
    # Reads are half the price, so there is less to save: the bill need only be under the host's.
    "as recorded, claude-opus-5-5": (
        ["--as-recorded", "--model", "claude-opus-5-5"],
        {"bill": 1, "replies lost %": 1, "facts missed %": 8, "edits missed %": 4},
    ),
    "max, 100,000 window": (["--preset", "max"], {"searches failed %": 25}),
    "light, 100,000 window": (
        ["--preset", "light"],
        {"bill": 0.45, "replies lost %": 2, "facts missed %": 12, "edits missed %": 8},
    ),
}
FAULTS = ("prompts lost %", "results lost %", "over window", "malformed", "forged", "partial calls", "stale thinking")
PEERS = {"the host alone": "host", "CliffCompaction": "peers:Cliff"}


def measure() -> list[Measurement]:
    if not (SHARED / "judge" / "replay.py").exists():
        raise Skipped("the judge and its recordings are not in ../shared")
    runs = {name: judge(*options) for name, (options, _) in RUNS.items()}
    figures = [
        Measurement(f"{name}, {figure.removesuffix(' %')}", runs[name][figure], limit, _unit(figure))
        for name, (_, limits) in RUNS.items()
        for figure, limit in limits.items()
    ]
    for name in ("as recorded", "as recorded, on a subscription"):
        shown = ", ".join(f"{figure} {runs[name][figure]}" for figure in ("median bill", "median whole bill", "cuts"))
        figures.append(Measurement(f"{name}, whole bill", runs[name]["whole bill"], 1, "x", shown))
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


def _unit(figure: str) -> str:
    return "%" if "%" in figure else "x" if "bill" in figure else "cuts"


@cache
def judge(*options: str) -> dict[str, float]:
    sessions = sorted((SHARED / "corpus" / "claude-code").iterdir())
    with tempfile.TemporaryDirectory() as home:
        command = [sys.executable, "-B", Path(__file__).with_name("_judge.py"), "--each", *options, *sessions]
        printed = subprocess.run(command, env={"HOME": home}, capture_output=True, check=True).stdout
    *bills, figures = map(json.loads, printed.splitlines())
    ours, bare, output = map(sum, zip(*bills, strict=True))
    return figures | {
        "median bill": round(median(each / baseline for each, baseline, _ in bills), 3),
        "whole bill": round((ours + output) / (bare + output), 3),
        "median whole bill": round(median((each + out) / (baseline + out) for each, baseline, out in bills), 3),
    }
