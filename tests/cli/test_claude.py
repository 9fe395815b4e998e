"""`better-compact claude`: finding a session, refusing a live one, and reopening it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from better_compact.demo.recorder import Call
from better_compact.files import writing
from better_compact.hosts.claude_code.sessions import resume_arguments
from better_compact.store.folder import FolderStore
from support.closed import SESSION, carry_on, cli, contents, output_of, project_folder, recorded, saved, typed

OTHER = "0a1b2c3d-9999-4222-8333-444455556666"


@pytest.fixture
def config(throwaway_home):
    return throwaway_home / ".claude"


@pytest.fixture
def project(tmp_path, monkeypatch):
    (project := tmp_path / "my_app v1.2").mkdir()
    monkeypatch.chdir(project)
    return project


@pytest.fixture
def path(config, project):
    return saved(recorded("one", "two", "three", folder=project), project_folder(config, project))


def chosen(*arguments):
    return Path(json.loads(cli("claude", "--dry-run", "--json", *arguments).stdout)["file"])


def register(config, pid, **fields):
    (config / "sessions").mkdir(exist_ok=True)
    (note := config / "sessions" / f"{pid}.json").write_text(json.dumps({"sessionId": SESSION, "pid": pid, **fields}))
    return note


def test_with_no_id_it_takes_this_folders_newest_conversation(path, config):
    os.utime(saved(recorded("old", session=OTHER), path.parent), (1, 1))
    os.utime(path, (2, 2))
    (path.parent / "bookkeeping.jsonl").write_text('{"type": "summary", "leafUuid": "x"}\n')
    saved(recorded("newer", session="elsewhere"), project_folder(config, "/other"))
    assert chosen() == path


def test_an_id_or_its_start_works_from_any_folder(path, tmp_path, monkeypatch):
    saved(recorded("old", session=OTHER), path.parent)
    monkeypatch.chdir(tmp_path)
    assert chosen(SESSION) == chosen(SESSION[:10]) == path
    assert "2 sessions start with" in cli("claude", SESSION[:8], fails=True).output
    assert "no session '../*'" in cli("claude", "../*", fails=True).output
    assert "has no session for" in cli("claude", fails=True).output


def test_it_honours_the_config_folder(path, project, tmp_path, monkeypatch):
    monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(tmp_path / "config"))
    other = saved(recorded("one", session=OTHER), project_folder(tmp_path / "config", project))
    assert chosen() == other


def test_an_unknown_flag_is_an_error(path):
    original = path.read_bytes()
    assert "--agressive" in cli("claude", "--agressive", fails=True).output
    assert path.read_bytes() == original


def test_a_dry_run_writes_nothing_and_opens_nothing(path):
    original = path.read_bytes()
    assert "nothing was written" in cli("claude", "--dry-run", "--aggressive", "--from-backup", "--resume").output
    assert path.read_bytes() == original and not FolderStore().home.exists()


@pytest.mark.parametrize(("flags", "raw"), [((), 10), (("--keep-tokens", 8_000), 3), (("--keep-tokens", 10**6), 24)])
def test_the_last_tokens_stay_raw(path, flags, raw):
    cli("claude", *flags)
    assert sum("line 199" in text and "line 100" in text for text in contents(path)) == raw


def test_with_only_small_calls_left_it_names_the_flag_that_goes_further(config, project):
    recorder = recorded(folder=project)
    for step in range(40):
        recorder.prompt(f"Tell me of {step}")
        for part in range(24):
            recorder.reply("", Call("Bash", {"command": f"echo '{output_of(f'talk{step}-{part}', 7)}' | wc"}, ""))
        recorder.reply("Done")
    saved(recorder, project_folder(config, project))
    assert "Nothing to compact. --aggressive" in cli("claude").output
    assert "To undo" in cli("claude", "--aggressive").output


def test_from_backup_restores_keeps_later_turns_and_compacts_again(path):
    original = path.read_bytes()
    cli("claude", "--aggressive", "--keep-tokens", 0)
    carry_on(path, "four")
    cli("claude", "--from-backup", "--keep-tokens", 12_000)
    assert b"compact_boundary" not in path.read_bytes() and b"[archived" in path.read_bytes()
    assert any("three-5 line 100" in text for text in contents(path))
    cli("restore", SESSION)
    assert path.read_bytes().startswith(original) and typed(path)[-1] == "Please do four"


@pytest.mark.parametrize("command", ["claude", "compact", "restore"])
def test_a_live_session_is_refused(path, config, command):
    cli("claude", "--keep-tokens", 40_000)
    before = path.read_bytes()
    register(config, os.getpid())
    assert f"is open (pid {os.getpid()})" in cli(command, path if command == "compact" else SESSION, fails=True).output
    assert path.read_bytes() == before


def test_a_session_that_opens_while_we_work_is_refused(path, config, monkeypatch):
    original, replace_file = path.read_bytes(), writing.replace_file
    monkeypatch.setattr(
        writing,
        "replace_file",
        lambda *given, **named: (register(config, os.getpid()), replace_file(*given, **named)),
    )
    assert "is open" in cli("claude", fails=True).output
    assert path.read_bytes() == original and list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("stale", ["ended", "reused", "reused, with no start time", "damaged"])
def test_a_stale_note_in_the_registry_does_not_count(path, config, stale):
    if stale == "ended":
        with subprocess.Popen(["true"]) as ended:
            register(config, ended.pid)
    elif stale == "damaged":
        register(config, os.getpid()).write_text("{")
    else:
        os.utime(register(config, os.getpid(), **({"procStart": "1"} if stale == "reused" else {})), (1, 1))
    assert "To undo" in cli("claude").output


def test_resume_opens_it_in_its_own_folder(path, project, tmp_path, throwaway_home):
    (stand_in := tmp_path / "claude").write_text('#!/bin/sh\necho "opened $* in $(pwd -P)"\nexit 7\n')
    stand_in.chmod(0o700)
    command = [sys.executable, "-m", "better_compact", "claude", SESSION, "--resume", "--", "--model", "opus", "--run"]
    env = {"HOME": str(throwaway_home), "PATH": str(tmp_path)}
    result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert result.returncode == 7 and result.stdout.endswith(
        f"opened --resume {SESSION} --model opus --run in {project}\n"
    )
    assert "Before" in result.stdout
    assert "only --resume starts" in cli("claude", "--", "--verbose", fails=True).output


def test_resume_without_the_program_says_what_to_type(path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert f"claude --resume {SESSION}" in cli("claude", "--resume", fails=True).output


def test_the_long_context_model_is_chosen_only_where_it_is_needed():
    assert resume_arguments("s", "claude-opus-4-7", 90_000) == ["--resume", "s"]
    assert resume_arguments("s", "claude-opus-4-7", 190_000) == ["--resume", "s", "--model", "claude-opus-4-7[1m]"]
