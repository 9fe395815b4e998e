"""A project's sessions are those that ran in its folder, whatever a host calls the place where it keeps them."""

import json
import os
import unicodedata
import uuid

import pytest

from better_compact.demo.recorder import Recorder
from better_compact.hosts import host_named
from support.closed import cli, project_folder, recorded, saved

COMPOSED, DECOMPOSED = (unicodedata.normalize(form, "café") for form in ("NFC", "NFD"))


def folders(root, *names):
    for name in names:
        (root / name).mkdir(parents=True)
    return [root / name for name in names]


def claude_session(home, *worked_in, kept_for=None):
    recorder = Recorder(str(uuid.uuid4()), "")
    for folder in worked_in:
        start = len(recorder.entries)
        recorder.prompt("Hello")
        recorder.reply("Hello")
        for entry in recorder.entries[start:]:
            entry["cwd"] = str(folder)
    return saved(recorder, project_folder(home / ".claude", kept_for or worked_in[0]))


def write_line(path, entry):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(entry) + "\n")
    return path


def pi_session(home, folder):
    id = str(uuid.uuid4())
    header = {"type": "session", "version": 3, "id": id, "cwd": str(folder)}
    return write_line(home / f".pi/agent/sessions/--shared--/{id}.jsonl", header)


def codex_session(home, folder):
    id = str(uuid.uuid4())
    meta = {"type": "session_meta", "payload": {"id": id, "cwd": str(folder)}}
    return write_line(home / f".codex/sessions/2026/01/01/rollout-2026-01-01T00-00-00-{id}.jsonl", meta)


SESSIONS = {"claude-code": claude_session, "pi": pi_session, "codex": codex_session}


@pytest.mark.parametrize("host_name", SESSIONS)
@pytest.mark.parametrize("names", [("shop/api", "shop-api"), ("账单", "博客"), (COMPOSED, DECOMPOSED)])
def test_folders_with_like_names_keep_their_own_sessions(throwaway_home, tmp_path, host_name, names):
    projects = folders(tmp_path, *names)
    files = [SESSIONS[host_name](throwaway_home, project) for project in projects]
    assert [host_named(host_name).session_files(project) for project in projects] == [[file] for file in files]


@pytest.mark.parametrize("host_name", SESSIONS)
@pytest.mark.parametrize(("on_disk", "written"), [(COMPOSED, DECOMPOSED), (DECOMPOSED, COMPOSED)])
def test_a_folder_is_found_in_either_unicode_form(throwaway_home, tmp_path, host_name, on_disk, written):
    file = SESSIONS[host_name](throwaway_home, tmp_path / written)
    assert host_named(host_name).session_files(*folders(tmp_path, on_disk)) == [file]


def test_a_session_belongs_where_it_started_and_a_fork_where_it_was_made(throwaway_home, tmp_path):
    api, other, elsewhere = folders(tmp_path, "shop/api", "shop-api", "elsewhere")
    wandered = claude_session(throwaway_home, api, other)
    fork = claude_session(throwaway_home, elsewhere, other, kept_for=other)
    assert [host_named("claude-code").session_files(each) for each in (api, other, elsewhere)] == [
        [wandered],
        [fork],
        [],
    ]


def test_the_command_leaves_the_other_projects_newer_session_alone(throwaway_home, tmp_path, monkeypatch):
    projects = folders(tmp_path, "shop/api", "shop-api")
    folder = project_folder(throwaway_home / ".claude", projects[0])
    mine, theirs = (saved(recorded("a", "b", folder=each, session=str(uuid.uuid4())), folder) for each in projects)
    os.utime(mine, (1e9, 1e9))
    monkeypatch.chdir(projects[0])
    assert json.loads(cli("claude", "--json").stdout)["written"] == str(mine)
    assert [row["id"] for row in json.loads(cli("sessions", "--json").stdout)] == [mine.stem]
    assert b"bc:" not in theirs.read_bytes()


@pytest.mark.host
@pytest.mark.parametrize("host", ["claude_code"], indirect=True)
def test_the_real_host_is_found_in_a_decomposed_folder(host, sandbox):
    mine, other = folders(sandbox.root, f"{DECOMPOSED}/账单", f"{DECOMPOSED}/博客")
    for folder in (mine, other):
        host.prompt("Hello", cwd=folder)
    listed = json.loads(sandbox.run("better-compact", "sessions", "--json", cwd=mine).stdout)
    assert [row["id"] for row in listed] == [host.session_files()[0].stem]
