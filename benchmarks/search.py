"""Search in a store of 500 sessions, the size of its index, and what offers are worth on recorded sessions."""

import json
import re
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from benchmarks.measure import Measurement, Skipped
from better_compact import Compactor
from better_compact.core.markup import OFFER_HEADING
from better_compact.core.text import strings_in
from better_compact.engine.recall import search_archive
from better_compact.store.folder import FolderStore

SHARED = Path(__file__).resolve().parents[2] / "shared"
SESSIONS, MESSAGES = 500, 120
QUERIES = (
    "why did the test fail after the merge",
    "which flag sets the timeout",
    "checkpoint",
    "internal/sem/provider.go",
    "no such file or directory",
    "7c0ffee51",
)
_NUMBERED = re.compile(r"^\S*\d+[:→]? ?")
_NAME = re.compile(r"[\w/-]{3,}\.[a-z]{1,5}\b|\b\w*(?:[a-z][A-Z]|[a-z]_[a-z])\w{3,}|\b[0-9a-f]{7,40}\b")


def measure() -> list[Measurement]:
    recordings = _recordings()
    return [questions(recordings), *in_a_full_store(recordings), *offers(recordings)]


def _recordings() -> list[Any]:
    if not (SHARED / "judge" / "recorded.py").exists() or not shutil.which("grep"):
        raise Skipped("it needs grep, and the judge and its recordings in ../shared")
    sys.path.insert(0, str(SHARED / "judge"))
    from recorded import load

    return [load(path) for path in sorted((SHARED / "corpus" / "claude-code").glob("*.xz"))]


def questions(recordings: list[Any]) -> Measurement:
    """Each session is cut once, at its end, and asked all of the judge's questions about it."""
    probes = [json.loads(line) for line in (SHARED / "judge" / "probes.jsonl").read_text().splitlines()]
    failed = 0
    with tempfile.TemporaryDirectory() as home:
        compactor = Compactor("claude-sonnet-4-5", window=1_000_000, home=home)
        for recording in recordings:
            compactor.prepare(recording.messages, recording.name, force=True)
        for probe in probes:
            hits = compactor.search(probe["query"], session=probe["session"], limit=5)
            failed += not any(evidence in compactor.recall(hit.ref) for hit in hits for evidence in probe["evidence"])
    return Measurement("searches failed", 100 * failed / len(probes), 33, "%", f"{failed} of {len(probes)}")


def in_a_full_store(recordings: list[Any]) -> Iterator[Measurement]:
    """Sessions are short, which is the hard case beside grep."""
    parts = [each.messages[at : at + MESSAGES] for each in recordings for at in range(1, len(each.messages), MESSAGES)]
    with tempfile.TemporaryDirectory() as full, tempfile.TemporaryDirectory() as empty:
        crowded, alone, history = Compactor(window=200_000, home=full), Compactor(window=200_000, home=empty), 0
        for number, part in enumerate(islice(cycle(parts), SESSIONS)):
            messages = [{"role": "user", "content": f"Task {number}."}, *part]
            history += len(json.dumps(messages, ensure_ascii=False).encode("utf-8", "replace"))
            for compactor in (crowded, alone) if number == SESSIONS // 2 else (crowded,):
                compactor.prepare(messages, f"s{number}", force=True)

        one = f"s{SESSIONS // 2}"
        times = _side_by_side(lambda q: crowded.search(q, session=one), lambda q: alone.search(q, session=one))
        slower = sum(times[0]) / sum(times[1])
        yield Measurement("a search of one session among 500", slower, 2, "x the same alone", _each(*times))

        def grep(query: str) -> object:
            return subprocess.run(["grep", "-rF", query, f"{full}/transcripts"], capture_output=True, check=False)

        times = _side_by_side(lambda query: search_archive(FolderStore(full), query), grep)
        yield _ratio("a search of all 500", *times)
        yield _ratio("a search of their project", *_side_by_side(crowded.search, grep))
        size = sum(path.stat().st_size for path in Path(full).rglob("*"))
        index, text = (sum(p.stat().st_size for p in Path(full).rglob(name)) for name in ("words-*", "*.txt"))
        detail = f"{text / 1e6:.0f} MB of transcripts, {index / 1e6:.0f} MB of words"
        yield Measurement("the store", size / history, 2, "x the histories", detail)


def _side_by_side(*searches: Callable[[str], object]) -> list[list[float]]:
    """For each search, its best CPU time for each query."""

    def seconds(search: Callable[[str], object], query: str) -> float:
        start = _cpu()
        search(query)
        return _cpu() - start

    rounds = [[[seconds(search, query) for search in searches] for _ in range(7)] for query in QUERIES]
    return [[min(times[n] for times in each) for each in rounds] for n in range(len(searches))]


def _cpu() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def _ratio(name: str, ours: list[float], grep: list[float]) -> Measurement:
    return Measurement(name, sum(ours) / sum(grep), 1, "x grep -r", _each(ours, grep))


def _each(ours: list[float], theirs: list[float]) -> str:
    return "ms by query: " + ", ".join(f"{1000 * a:.0f}/{1000 * b:.0f}" for a, b in zip(ours, theirs, strict=True))


def offers(recordings: list[Any]) -> Iterator[Measurement]:
    """The agent's actions are as recorded, so an offer counts as used where it went on to get the same unaided."""
    tally = Counter[str]()
    for recording in recordings:
        messages, typed = recording.messages, sorted({at for at, _ in recording.typed})
        with tempfile.TemporaryDirectory() as home:
            compactor = Compactor(recording.model, cache_ttl=300, home=home, offer_recall=True)
            for at in range(0, len(messages) - 1, 2):
                result = compactor.prepare(messages[: at + 1], now=recording.times[at])
                if at not in typed or not result.plan:
                    continue
                tally["prompts"] += 1
                *view, last = ("\n".join(strings_in(message["content"])) for message in result.messages)
                if last.removeprefix("text\n").startswith(OFFER_HEADING):
                    turn = messages[at + 1 : next((later for later in typed if later > at), None)]
                    tally["offers"] += 1
                    tally["used"] += _is_used(last, "\n".join(view), turn)
    detail = f"{tally['offers']} of {tally['prompts']} prompts after a cut, and {tally['used']} of those were used"
    yield Measurement("prompts that get an offer", 100 * tally["offers"] / tally["prompts"], 20, "%", detail)


def _is_used(offer: str, view: str, turn: list[Any]) -> bool:
    """Whether the turn names something that only the offer showed, or fetches one of its lines again."""
    said, fetched = (
        "\n".join(s for m in turn if m["role"] == role for s in strings_in(m)) for role in ("assistant", "user")
    )
    fetched = " ".join(fetched.split())
    lines = [_NUMBERED.sub("", line[2:]).strip("…") for line in offer.split("\n") if line.startswith("> ")]
    names = {name for name in _NAME.findall(re.sub(r"bc:\d+", "", offer)) if name not in view}
    return any(name in said for name in names) or any(len(line) >= 20 and line in fetched for line in lines)
