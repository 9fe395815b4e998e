"""What version 1 of each stored format wrote still opens. The files beside this one must never be written afresh."""

import json
import shutil
import zlib
from pathlib import Path

import pytest

from better_compact import Compactor
from support.closed import SESSION, cli, contents, output_of, reachable
from support.steps import log


@pytest.fixture
def stored(tmp_path, monkeypatch):
    folder = shutil.copytree(Path(__file__).with_name("version-1"), tmp_path / "stored")
    monkeypatch.setenv("BETTER_COMPACT_HOME", str(folder / "home"))
    return folder


def test_a_plan_is_replayed_to_the_byte(stored):
    live = json.loads((stored / "live.json").read_text())
    result = Compactor(window=2_400).prepare(live["history"], "main")
    assert not result.report.compacted
    assert result.messages == live["sent"]


def test_a_plan_that_left_arguments_out_is_made_anew_and_its_archive_still_opens(stored):
    live = json.loads((stored / "live.json").read_text())
    (path,) = (stored / "home" / "plans").iterdir()
    plan = json.loads(zlib.decompress(path.read_bytes()))
    plan["edits"].append([plan["tail"], plan["folds"][0][1], "[archived: left out command]", ["command"], 20, False])
    path.write_bytes(zlib.compress(json.dumps(plan).encode()))
    compactor = Compactor(window=2_400)
    result = compactor.prepare(live["history"], "main")
    assert result.report.compacted and not result.report.warnings
    assert "left out command" not in json.dumps(result.messages)
    assert compactor.recall(compactor.search(log(0, 14).split("\n")[7], session="main")[0].ref) == log(0, 14)


def test_an_archive_is_searched_and_recalled(stored):
    compactor = Compactor(window=2_400)
    (hit, *_) = compactor.search(log(0, 14).split("\n")[7], session="main")
    assert compactor.recall(hit.ref) == log(0, 14)


def test_a_compacted_file_keeps_its_refs_and_is_restored(stored):
    file = stored / f"{SESSION}.jsonl"
    assert output_of("parser-0", 25) not in "".join(contents(file))
    assert output_of("parser-0", 25) in reachable(file)
    cli("restore", file)
    assert file.read_bytes() == (stored / "original.jsonl").read_bytes()
