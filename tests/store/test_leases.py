"""A session that its host does not save leaves nothing once its process has ended."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from better_compact import Compactor
from better_compact.store.folder import FolderStore
from better_compact.store.leases import Lease, Process, end_leases, hold, remove_scratch_homes, scratch_home
from support.dialects import AnthropicDialect
from support.proxy import Talk
from support.recorded import record, run, snapshot
from support.steps import Prompt, chores

HERE = Process.of(os.getpid())


@pytest.fixture
def store():
    return FolderStore()


@pytest.fixture
def ended():
    with subprocess.Popen([sys.executable, "-S", "-c", "input()"], stdin=subprocess.PIPE) as process:
        owner = Process.of(process.pid)
        assert not owner.has_ended
        process.kill()
    return owner


def cut(store, lease):
    hold(store, lease)
    assert Compactor(window=6_000).prepare(Talk(AnthropicDialect).work(12).history, lease.session).plan


def stored(store):
    return sorted(record.id for record in store.sessions.all())


@pytest.mark.parametrize("command", [["gc"], ["search", "batch"], ["sessions", "--json"]])
def test_any_start_erases_what_a_crash_left(store, ended, command):
    cut(store, Lease("crashed", ended))
    run(*command)
    assert not list(store.home.glob("*/*")) and b"wrote batch" not in b"".join(snapshot(store.home).values())


def test_a_lease_lasts_while_its_own_process_runs(store):
    cut(store, Lease("running", HERE))
    cut(store, Lease("pid used again", HERE._replace(started="earlier")))
    end_leases(store)
    assert stored(store) == ["running"]
    end_leases(store, HERE)
    assert stored(store) == []


def test_a_process_that_cannot_be_seen_or_outlives_its_session_is_judged_by_use(store, ended):
    leases = [Lease("elsewhere", ended._replace(machine="another")), Lease("idle", HERE, idle_seconds=3_600)]
    for lease in (*leases, *(lease._replace(session=f"used {lease.session}") for lease in leases)):
        cut(store, lease)
    for path in store.home.glob("leases/*"):
        os.utime(path, (1e9, 1e9))
    for lease in leases:
        hold(store, lease._replace(session=f"used {lease.session}"))
    end_leases(store)
    assert stored(store) == ["used elsewhere", "used idle"]


def test_a_session_that_its_host_did_save_is_kept_and_tied_to_that_file(store, ended, tmp_path):
    for session in ("saved", "unsaved"):
        cut(store, Lease(session, ended, (str(tmp_path), f"*-{session}.jsonl")))
    (file := tmp_path / "rollout-saved.jsonl").touch()
    end_leases(store)
    assert [(record.id, record.source) for record in store.sessions.all()] == [("saved", str(file))]


def test_a_saved_session_outlasts_its_lease_though_its_file_has_been_moved(store, ended, tmp_path):
    cut(store, Lease("fork", ended, (str(tmp_path), "fork.jsonl")))
    # A run that saves nothing may have resumed that file.
    cut(store, Lease("unsaved", ended))
    for each in list(store.sessions.all()):
        store.sessions.put(each.held_by(str(tmp_path / "fork.jsonl")))
    end_leases(store)
    assert stored(store) == ["fork"]


def test_a_lease_never_takes_the_originals_of_a_compacted_file(store, ended, tmp_path):
    file = record(tmp_path / "session.json", [Prompt("Go."), *chores(12)])
    original = file.read_bytes()
    run("compact", file, "--window", 10_000)
    hold(store, Lease(str(file), ended))
    run("restore", file)
    assert file.read_bytes() == original


def test_the_scratch_store_of_a_killed_proxy_is_removed(ended, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with scratch_home() as running, scratch_home() as killed:
        Path(killed, "owner.json").write_text(json.dumps(ended))
        remove_scratch_homes()
        assert list(tmp_path.iterdir()) == [Path(running)]
