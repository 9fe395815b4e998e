"""Cost, loss and delay on recorded sessions, as scored by the replay judge in ../shared."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import Measurement, Skipped

SHARED = Path(__file__).resolve().parents[2] / "shared"
LIMITS = {"light": (0.45, 5, 1), "moderate": (0.36, 8, 1.5), "max": (0.28, 13, 2.5)}
EDITS = "edits missed %"
FIGURES = {"bill": "x", EDITS: "%", "names missed %": "%"}
FAULTS = ("prompts lost %", "results lost %", "over window", "malformed", "forged", "stale thinking")
MODELS = ("claude-sonnet-4-5", "claude-opus-5-5")


class TriggerAlone:
    """A policy for the judge: the product, not told how long the cache lives."""

    def __init__(self, options, home):
        from better_compact import Compactor

        self.compactor = Compactor(options.model, window=options.window, preset=options.preset, home=home)
        self.recall = self.compactor.recall

    def prepare(self, messages, session, now):
        return self.compactor.prepare(messages, session, "anthropic", now).messages


def measure() -> list[Measurement]:
    if not (SHARED / "judge" / "replay.py").exists():
        raise Skipped("the judge and its recordings are not in ../shared")
    runs = {(preset, model): judge("--preset", preset, "--model", model) for preset in LIMITS for model in MODELS}
    figures = [
        Measurement(f"{preset}, {model}, {figure.removesuffix(' %')}", run[figure], limit, unit)
        for (preset, model), run in runs.items()
        for (figure, unit), limit in zip(FIGURES.items(), LIMITS[preset], strict=True)
    ]
    figures.append(Measurement("faults", sum(run[fault] for run in runs.values() for fault in FAULTS), 0, "in all"))

    hour, alone = judge("--ttl", "3600"), judge("--ttl", "3600", "--policy", "benchmarks.replay:TriggerAlone")
    detail = f"the limit is the trigger alone; edits missed {hour[EDITS]}% and {alone[EDITS]}%"
    figures.append(Measurement("light, one-hour cache, bill", hour["bill"], alone["bill"], "x", detail))

    ours, theirs = judge(), judge("--policy", "peers:Cliff")
    for figure, limit in (("median ms", 0.2), ("p99 ms", 1.5)):
        name, detail = f"{figure.removesuffix(' ms')} delay", f"{ours[figure]} ms and {theirs[figure]} ms"
        figures.append(Measurement(name, ours[figure] / theirs[figure], limit, "x CliffCompaction", detail))
    for name, run in (("CliffCompaction", theirs), ("LangChain", judge("--policy", "peers:LangChain"))):
        detail = ", ".join(f"{figure} {run[figure]}" for figure in (*FIGURES, *FAULTS[:3]))
        figures.append(Measurement(f"light, edits missed, beside {name}", ours[EDITS], run[EDITS], "%", detail))
    return figures


def judge(*options: str) -> dict[str, float]:
    sessions = sorted((SHARED / "corpus" / "claude-code").iterdir())
    with tempfile.TemporaryDirectory() as home:
        environment = {"HOME": home, "PYTHONPATH": str(Path(__file__).resolve().parents[1])}
        command = [sys.executable, "-B", SHARED / "judge" / "replay.py", *options, *sessions]
        return json.loads(subprocess.check_output(command, env=environment))
