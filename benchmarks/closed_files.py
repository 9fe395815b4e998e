"""`compact` on closed Claude Code sessions, as a whole process: its time, its memory and the store's size."""

import json
import lzma
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.measure import Measurement, Skipped

CORPUS = Path(__file__).resolve().parents[2] / "shared" / "corpus" / "claude-code"
_MB = 1 << 20
_PARSE = "import json, sys\nfor line in open(sys.argv[1], 'rb'): json.loads(line)"
_COMPACT = ("-m", "better_compact", "compact")
_ROUNDS = 12
# A child's peak memory starts from its parent's, so a small process starts each one.
_LAUNCH = """import os, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawn(sys.executable, [sys.executable, *sys.argv[1:]], os.environ), 0)
print(time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
sys.exit(bool(status))"""


class Cost(NamedTuple):
    seconds: float
    peak_bytes: float


def measure() -> list[Measurement]:
    everything = {path.name.partition(".")[0]: lzma.decompress(path.read_bytes()) for path in CORPUS.glob("*.xz")}
    sessions = {name: data for name, data in sorted(everything.items()) if 3 * _MB <= len(data) <= 4 * _MB}
    if not sessions or os.name != "posix":
        raise Skipped("it needs a POSIX system, and the recorded sessions in ../shared/corpus/claude-code")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        ratios = {name: _ratio(folder, data) for name, data in sessions.items()}
        slowest = max(ratios, key=ratios.__getitem__)
        each = ", ".join(f"{ratio:.1f}" for ratio in sorted(ratios.values()))
        return [
            Measurement("compact, the median 3-4 MB session", statistics.median(ratios.values()), 7, "x parsing", each),
            Measurement("compact, the slowest of them", ratios[slowest], 7, "x parsing", slowest),
            *_scaling(folder, sessions[slowest]),
            _store_size(folder, sessions[slowest]),
        ]


def _ratio(folder: Path, data: bytes) -> float:
    """The best of several runs, taken in turns so that both meet the same load."""
    runs = [(_afresh(folder, data, *_COMPACT).seconds, _afresh(folder, data, "-c", _PARSE).seconds) for _ in range(7)]
    compact, parse = map(min, zip(*runs, strict=True))
    return compact / parse


def _scaling(folder: Path, data: bytes) -> Iterator[Measurement]:
    once = min(_afresh(folder, data, *_COMPACT) for _ in range(5))
    for times in (10, 30):
        longer = b"".join(repeats(data, times))
        cost = min(_afresh(folder, longer, *_COMPACT) for _ in range(2))
        detail = f"{cost.seconds:.2f} s for {len(longer) / _MB:.0f} MB, {once.seconds:.2f} s for one"
        yield Measurement(f"time at {times} times the size", cost.seconds / once.seconds, times, "x", detail)
        yield Measurement(f"memory at {times} times the size", cost.peak_bytes / _MB, 6 * len(longer) / _MB + 60, "MB")


def _store_size(folder: Path, data: bytes) -> Measurement:
    """The session grows, and is compacted twice after each spell of work."""
    shutil.rmtree(folder / "home")
    path, history, worst = folder / "growing.jsonl", 0, 0.0
    for number, more in enumerate(repeats(data, _ROUNDS // 2)):
        with path.open("ab") as file:
            history += file.write(more)
        for flags in ((), ("--aggressive",) if number == _ROUNDS // 2 - 1 else ()):
            cost_of(folder, *_COMPACT, str(path), *flags)
            worst = max(worst, sum(each.stat().st_size for each in (folder / "home").rglob("*")) / history)
    return Measurement(f"store, at its largest over {_ROUNDS} compactions", worst, 1.5, "x the session's file")


def repeats(data: bytes, times: int) -> Iterator[bytes]:
    """The session over and over as one conversation. No id or long text recurs, so nothing is stored for free."""
    entries, leaf = [json.loads(line) for line in data.splitlines()], None
    for number in range(times):
        lines = []
        for entry in (_varied(entry, "", number) for entry in entries if entry["type"] != "last-prompt"):
            if "uuid" in entry:
                entry["parentUuid"], leaf = entry.get("parentUuid") or leaf, entry["uuid"]
            lines.append(json.dumps(entry, ensure_ascii=False, separators=(",", ":")) + "\n")
        yield "".join(lines).encode("utf-8", "backslashreplace")


def _varied(value: Any, key: str, number: int) -> Any:
    if isinstance(value, dict):
        return {name: _varied(inner, name, number) for name, inner in value.items()}
    if isinstance(value, list):
        return [_varied(inner, key, number) for inner in value]
    if isinstance(value, str) and key.lower().endswith("uuid"):
        return str(uuid.uuid5(uuid.NAMESPACE_OID, f"{number} {value}"))
    return (
        f"{value}_{number}" if isinstance(value, str) and (key in ("id", "tool_use_id") or len(value) > 80) else value
    )


def _afresh(folder: Path, data: bytes, *arguments: str) -> Cost:
    shutil.rmtree(folder / "home", ignore_errors=True)
    with (folder / "session.jsonl").open("wb") as file:
        file.write(data)
        # Or the command's own flushes would wait for this write.
        os.fsync(file.fileno())
    return cost_of(folder, *arguments, str(folder / "session.jsonl"))


def cost_of(folder: Path, *arguments: str) -> Cost:
    env = {"HOME": str(folder), "BETTER_COMPACT_HOME": str(folder / "home")}
    result = subprocess.run([sys.executable, "-c", _LAUNCH, *arguments], env=env, capture_output=True, check=True)
    return Cost(*map(float, result.stdout.splitlines()[-1].split()))
