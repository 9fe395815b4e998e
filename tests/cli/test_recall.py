"""`recall` and `search` from the shell."""

import base64
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from better_compact import Compactor
from better_compact.core.refs import REF
from better_compact.demo.recorder import Call
from support.closed import SESSION, cli, compact, items, output_of, recorded, saved, work
from support.dialects import AnthropicDialect
from support.proxy import Talk

LOG = f"\x1b[31mred\x1b[0m print(x)\r\n{output_of('log')}\nzebra crossing ✓ \n"
PICTURE = b"\x89PNG\r\n\x1a\n" + bytes(range(256))


@pytest.fixture
def refs(tmp_path, monkeypatch):
    """Of a log and of a screenshot, archived in the current folder's project."""
    monkeypatch.chdir(tmp_path)
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(PICTURE).decode()}
    recorder = recorded(folder=tmp_path)
    recorder.reply("", Call("Bash", {"command": "log"}, LOG), Call("Shot", {}, [{"type": "image", "source": source}]))
    compact(path := saved(work(recorder, "one", 14), tmp_path))
    return [REF.findall(item.body.text)[0] for item in items(path)[:2]]


def test_a_pipe_and_a_file_get_the_exact_bytes(refs, tmp_path):
    cli("recall", refs[0], "--output", tmp_path / "out")
    assert cli("recall", refs[0]).stdout_bytes == (tmp_path / "out").read_bytes() == LOG.encode()


def test_a_terminal_gets_no_control_characters(refs):
    screen, terminal = os.openpty()
    with os.fdopen(screen, "rb", buffering=0) as reader, os.fdopen(terminal, "wb") as writer:
        subprocess.run([sys.executable, "-m", "better_compact", "recall", refs[0], "--lines", "1"], stdout=writer)
        assert reader.read(1000).startswith(rb"\x1b[31mred")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (("--lines", "2-3"), output_of("log", 2)),
        (("--lines", "202-"), "zebra crossing ✓ \n"),
        (("--grep", "^ze.ra"), "202: zebra crossing ✓ \n"),
        (("--grep", "line 1", "--lines", "3:4"), "3: log line 1 holds some words of its own\n"),
        (("--grep", "absent("), ""),
    ],
)
def test_part_of_a_large_text(refs, flags, expected):
    assert cli("recall", refs[0], *flags).stdout == expected


def test_a_picture_is_written_to_a_file(refs):
    result = cli("recall", refs[1])
    assert Path(result.stderr.split(" is in ")[1].strip()).read_bytes() == PICTURE
    named = Path(cli("recall", REF.findall(result.stdout)[0]).stdout.strip())
    assert named.suffix == ".png" and named.read_bytes() == PICTURE


def test_erasing_the_session_erases_its_recalled_pictures(refs, tmp_path):
    picture = Path(cli("recall", refs[1]).stderr.split(" is in ")[1].strip())
    assert picture.exists()
    cli("gc", "--erase", next(tmp_path.glob("*.jsonl")), "--yes")
    assert not picture.exists()


def test_the_output_of_a_result_that_is_only_a_picture_is_that_picture(refs, tmp_path):
    cli("recall", refs[1], "--output", tmp_path / "shot.png")
    assert (tmp_path / "shot.png").read_bytes() == PICTURE


def test_mistakes_are_explained(refs):
    assert "Nothing is archived under" in cli("recall", "bc:123", fails=True).output
    assert "lines 1 to 203" in cli("recall", refs[0], "--lines", "900-", fails=True).output
    assert "not a line range" in cli("recall", refs[0], "--lines", "some", fails=True).output


def test_search_gives_refs_and_snippets_best_first(refs):
    assert cli("search", "crossing", "zebra").stdout.startswith(f"{refs[0]} line 202")
    hits = json.loads(cli("search", "one-1 line 7 holds", "--json", "--limit", 3).stdout)
    assert len(hits) == 3 and hits[0]["snippet"].startswith("one-1 line 7 holds")
    assert "\x1b" not in cli("search", "print(x)").stdout


def test_search_tells_when_and_where_and_takes_filters(refs):
    first, line, last = cli("search", "crossing zebras", "--tool", "bash").stdout.splitlines()
    assert re.fullmatch(rf"{refs[0]} line 202 \(\d{{4}}-\d\d-\d\d \d\d:\d\d UTC, Bash log\)", first)
    assert (line, last[:24]) == ("  202: zebra crossing ✓", "1 match. No exact match:")
    assert "for the file 'a.py'" in cli("search", "zebra", "--file", "a.py").stderr
    (hit,) = json.loads(cli("search", "--tool", "Shot", "--json").stdout)
    assert (hit["ref"], hit["tool"], hit["total"]) == (refs[1], "Shot", 1)
    assert not cli("search", "zebra", "--session", "").stdout


def test_several_refs_are_printed_under_headings(refs, tmp_path):
    first, second = cli("recall", *refs, "--lines", "1").stdout.split("\n\n")
    assert first.startswith(f"=== {refs[0]} ===\n") and "print(x)" in first
    assert second.startswith(f"=== {refs[1]} ===\n[image/png")
    assert "one ref" in cli("recall", *refs, "-o", tmp_path / "out", fails=True).output


def test_search_keeps_to_this_project_unless_asked(refs, throwaway_home, monkeypatch):
    monkeypatch.chdir(throwaway_home)
    result = cli("search", "zebra")
    assert not result.stdout and "--all" in result.stderr
    assert refs[0] in cli("search", "zebra", "--all").stdout


def test_a_session_from_another_machine_is_searched_where_it_was_compacted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    compact(saved(recorded("one", "two", folder="/nowhere/project"), tmp_path))
    assert "one-0 line 7" in cli("search", "one-0 line 7").stdout


def test_search_takes_a_session_as_it_is_listed_and_says_when_there_is_none(refs):
    assert refs[0] in cli("search", "zebra", "--session", SESSION[:8]).stdout
    Compactor(window=8_000, preset="light").prepare(Talk(AnthropicDialect).work(20).history, "user-20")
    assert cli("search", "job", "--session", "user-20").stdout
    result = cli("search", "job", "--session", "user-2")
    assert not result.stdout and "No session 'user-2'" in result.stderr
