"""`savings`, `report` and the status line, as whole processes."""

import json
import lzma
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.closed_files import CORPUS, cost_of, repeats
from benchmarks.measure import Measurement, Skipped
from benchmarks.replay import judge

PROGRAM = ("-m", "better_compact")


def measure() -> list[Measurement]:
    sessions = [lzma.decompress(path.read_bytes()) for path in sorted(CORPUS.glob("*.xz"))]
    if not sessions:
        raise Skipped("the recorded sessions are not in ../shared/corpus/claude-code")
    middling = sorted(sessions, key=len)[len(sessions) // 2]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        return [*scaling(folder, middling), status_line(folder, max(sessions, key=len)), agreement(folder, sessions)]


def scaling(folder: Path, data: bytes) -> Iterator[Measurement]:
    paths = [folder / f"{times}.jsonl" for times in (1, 10)]
    for path in paths:
        path.write_bytes(b"".join(repeats(data, int(path.stem))))
    for command in (("savings",), ("report", "--output", str(folder / "report.html"))):
        short, long = (cost_of(folder, *PROGRAM, *command, str(path)).seconds for path in paths)
        yield Measurement(
            f"{command[0]} at ten times the size", long / short, 12, "x", f"{long:.1f} s and {short:.1f} s"
        )


def status_line(folder: Path, data: bytes) -> Measurement:
    (path := folder / "open.jsonl").write_bytes(data)
    given = json.dumps({"session_id": "open", "transcript_path": str(path)}).encode()

    def seconds(*arguments: str) -> float:
        start = time.perf_counter()
        subprocess.run([sys.executable, *arguments], input=given, env={"HOME": str(folder)}, capture_output=True)
        return time.perf_counter() - start

    runs = [(seconds(*PROGRAM, "statusline"), seconds("-c", "pass")) for _ in range(20)]
    ours, bare = map(min, zip(*runs, strict=True))
    detail = f"{1000 * ours:.0f} ms and {1000 * bare:.0f} ms; the first for a session took {1000 * runs[0][0]:.0f} ms"
    return Measurement("a redraw of the status line", ours / bare, 5, "x Python's start", detail)


def agreement(folder: Path, sessions: list[bytes]) -> Measurement:
    paths = [folder / f"session-{number}.jsonl" for number in range(len(sessions))]
    for path, data in zip(paths, sessions, strict=True):
        path.write_bytes(data)
    printed = subprocess.check_output(
        [sys.executable, *PROGRAM, "savings", "--json", *paths], env={"HOME": str(folder)}
    )
    ours, theirs = json.loads(printed)["totals"]["auto"]["bill_over_paid"], judge("--as-recorded")["bill"]
    return Measurement("savings beside the judge", abs(ours - theirs), 0.03, "of the bill", f"{ours:.3f} and {theirs}")
