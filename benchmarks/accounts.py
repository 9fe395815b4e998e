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
        return [
            *scaling(folder, middling),
            status_line(folder, max(sessions, key=len)),
            *on_the_corpus(folder, sessions),
        ]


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


def on_the_corpus(folder: Path, sessions: list[bytes]) -> Iterator[Measurement]:
    paths = [folder / f"session-{number}.jsonl" for number in range(len(sessions))]
    for path, data in zip(paths, sessions, strict=True):
        path.write_bytes(data)
    command = *PROGRAM, "savings", "--json", "--no-subscription", *map(str, paths)
    first, second = (cost_of(folder, *command).seconds for _ in range(2))
    yield Measurement(
        "a second run of savings", second / first, 0.2, "of the first", f"{second:.1f} s and {first:.1f} s"
    )
    yield Measurement("savings, with hand-over notes", _bill(folder, command), 1, "of the bill")
    # The judge has no model, and so charges no hand-over note.
    (folder / "home" / "settings.json").write_text('{"handover": false}')
    ours, theirs = _bill(folder, command), judge("--as-recorded")["bill"]
    yield Measurement("savings beside the judge", abs(ours - theirs), 0.03, "of the bill", f"{ours:.3f} and {theirs}")


def _bill(folder: Path, command: tuple[str, ...]) -> float:
    env = {"HOME": str(folder), "BETTER_COMPACT_HOME": str(folder / "home")}
    printed = subprocess.check_output([sys.executable, *command], env=env)
    return float(json.loads(printed)["totals"]["auto"]["bill_over_paid"])
