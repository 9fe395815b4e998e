"""Recall and search, and a store that is damaged, full or shared."""

import base64
import errno
import json
import os
import re
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from better_compact import Compactor, InvalidInput, StoreError, UnknownRef
from support.agent import Agent
from support.steps import Prompt, Step, chores, log, shell

TASK = Prompt("Fix the importer.")
NEEDLE = f"{log(77, 30)}\nchecksum mismatch in ledger_2019.csv\n{log(78, 30)}"


@pytest.fixture
def agent(tmp_path):
    agent = Agent(tmp_path / "store")
    agent.play([TASK, Step([shell("./audit", NEEDLE)]), *chores(20)])
    return agent


def files(agent, pattern="*"):
    return [path for path in agent.options["home"].rglob(pattern) if path.is_file()]


def store_warnings(turns):
    """All but the one that each request over the window gets."""
    return [warning for turn in turns for warning in turn.result.report.warnings if "over the window" not in warning]


def nothing_is_lost(agent):
    turn = agent.send()
    reachable = agent.reachable(turn)
    return turn.result.plan and all(call.output in reachable for call in agent.calls.values())


@pytest.mark.parametrize("query", ["checksum mismatch in ledger_2019.csv", "LEDGER_2019 checksum", "sum mism"])
def test_search_finds_a_ref_that_recalls_the_exact_text(agent, query):
    best = agent.compactor.search(query)[0]
    assert agent.compactor.recall(best.ref) == NEEDLE
    assert "ledger_2019" in best.snippet
    line = agent.compactor.recall(best.ref, start_line=best.line, end_line=best.line)
    assert line == "checksum mismatch in ledger_2019.csv"


def test_search_covers_this_project_only(agent, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert agent.compactor.search("checksum")
    agent.restart()
    assert agent.compactor.search("checksum") == []
    assert agent.compactor.search("checksum", session="main")


def test_mistakes_are_named(agent):
    with pytest.raises(UnknownRef, match="Nothing is archived"):
        agent.compactor.recall("bc:../../etc/passwd")
    with pytest.raises(InvalidInput, match="lines 1 to 61"):
        agent.compactor.recall(agent.compactor.search("checksum")[0].ref, start_line=99)
    assert "whole number" in agent.compactor.run_recall_tool({"ref": "bc:1", "page": "next"})


def test_the_report_names_a_plain_text_transcript(agent):
    path = agent.send().result.report.transcript
    assert NEEDLE in Path(path).read_text()


def test_a_picture_comes_back_whole(tmp_path):
    data = base64.b64encode(bytes(range(256)) * 8).decode()
    agent = Agent(tmp_path)
    agent.play([TASK, *chores(1)])
    picture = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    agent.history[-1]["content"][0]["content"] = [picture]
    last = agent.play(chores(20, start=1))
    assert not any(block.images for block in last.request.blocks)
    assert f"data:image/png;base64,{data}" in agent.reachable(last)


def test_the_store_is_private(agent):
    home = agent.options["home"]
    for path in [home, *home.rglob("*")]:
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600)


def test_many_compactions_store_the_history_once(agent):
    agent.play(chores(150, start=20))
    (transcript,) = files(agent, "*.txt")
    assert sum(turn.result.report.compacted for turn in agent.turns) > 20
    assert transcript.read_text().count("checksum mismatch") == 1


def overwrite(path):
    path.write_bytes(b"\xff" * path.stat().st_size)


def cut_short(path):
    os.truncate(path, path.stat().st_size // 2)


def flip_a_word(path):
    path.write_bytes(path.read_bytes().replace(b"checksum", b"chucksum"))


@pytest.mark.parametrize("damage", [overwrite, cut_short, os.unlink, flip_a_word])
@pytest.mark.parametrize("pattern", ["plans/*", "sessions/*", "*.sqlite", "*.txt"])
def test_a_live_session_mends_any_damage_to_the_store(agent, pattern, damage):
    victims = files(agent, pattern)
    assert victims
    for path in victims:
        damage(path)
    agent.restart()
    assert nothing_is_lost(agent)


@pytest.mark.parametrize("damage", [overwrite, cut_short, os.unlink, flip_a_word])
def test_a_transcript_that_is_damaged_under_a_running_session_is_mended(agent, damage):
    damage(*files(agent, "*.txt"))
    assert nothing_is_lost(agent)


def test_damaged_text_is_never_recalled_as_if_it_were_exact(agent):
    ref = agent.compactor.search("checksum")[0].ref
    flip_a_word(*files(agent, "*.txt"))
    with pytest.raises(StoreError, match="damaged"):
        agent.compactor.recall(ref)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_refuses_writes_leaves_the_last_plan_in_force_until_it_recovers(agent, monkeypatch, code):
    def refuse(descriptor):
        raise OSError(code, os.strerror(code))

    plan, count = agent.send().result.plan, len(agent.turns)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", refuse)
        assert agent.play(chores(8, start=20)).result.plan == plan
    (warning,) = store_warnings(agent.turns[count:])
    assert os.strerror(code) in warning
    assert nothing_is_lost(agent)
    assert agent.turns[-1].result.plan != plan


def test_a_home_that_cannot_be_made_sends_the_history_unchanged(tmp_path):
    (tmp_path / "file").touch()
    agent = Agent(tmp_path / "file" / "store")
    assert agent.play([TASK, *chores(10)]).result.messages == agent.history
    assert len(store_warnings(agent.turns)) == 1


def test_four_processes_compact_one_session_at_once(tmp_path):
    agent = Agent(tmp_path / "elsewhere", window=10**6)
    agent.play([TASK, *chores(60)])
    script = (
        "import json, sys, better_compact\n"
        "history = json.load(sys.stdin)\n"
        "result = better_compact.Compactor(window=6000, home=sys.argv[1]).prepare(history)\n"
        "print(result.messages); sys.exit(len(result.report.warnings))"
    )

    def compact(steps):
        history = json.dumps(agent.history[: 1 + 2 * steps])
        return subprocess.check_output([sys.executable, "-c", script, tmp_path], input=history, text=True, env={})

    with ThreadPoolExecutor(4) as pool:
        sent = list(pool.map(compact, (45, 50, 55, 60)))
    compactor = Compactor(window=6_000, home=tmp_path)
    for messages in sent:
        refs = re.findall(r"bc:\d+", messages)
        assert refs
        assert all(compactor.recall(ref) for ref in refs)
