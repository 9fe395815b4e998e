"""Whatever happens while a file is compacted or restored, nothing is lost."""

import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from better_compact.files import writing
from better_compact.store.folder import FolderStore
from support import interrupter
from support.closed import carry_on, cli, compact, output_of, reachable, recorded, saved, typed, work

SMALL = ("--window", "20000")
COMMAND = (sys.executable, "-m", "better_compact")


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("BETTER_COMPACT_HOME", str(tmp_path / "work" / "home"))
    return saved(work(recorded(), "one", 4), tmp_path / "work").rename(tmp_path / "work" / "session.jsonl")


def aftermaths(path, mishap, *arguments):
    """Puts what each run left in the place of the file and the store, and gives its exit status."""
    folder = path.parent.parent
    subprocess.run([sys.executable, interrupter.__file__, mishap, folder, *arguments], check=True, capture_output=True)
    runs = sorted(folder.glob("[0-9]*"))
    assert len(runs) > 8
    # Many steps leave the same files behind.
    for run in {(each.name.partition("-")[2], files_in(each)): each for each in runs}.values():
        run.rename(path.parent)
        yield int(run.name.partition("-")[2])
        path.parent.rename(run)


def files_in(folder):
    return frozenset((file.relative_to(folder), file.read_bytes()) for file in folder.rglob("*") if file.is_file())


def assert_nothing_is_lost(path, original, names=("one",)):
    within_reach = reachable(path)
    assert all(output_of(f"{name}-{step}") in within_reach for name in names for step in range(4))
    cli("restore", path)
    assert path.read_bytes() == original


@pytest.mark.parametrize(("mishap", "statuses"), [("kill", {-9}), ("fill", {0, 1})])
@pytest.mark.parametrize("command", ["first", "second", "restore"])
@pytest.mark.extended
def test_a_kill_or_a_full_disk_at_every_step(path, mishap, statuses, command):
    original, names = path.read_bytes(), ["one"]
    if command != "first":
        compact(path, *SMALL)
        original += carry_on(path, "two", steps=4)
        names.append("two")
    if command == "restore":
        assert compact(path, *SMALL)["compacted"]
    arguments = ("restore", path) if command == "restore" else ("compact", path, *SMALL)
    before, changed = path.read_bytes(), set()
    for status in aftermaths(path, mishap, *arguments):
        assert status in statuses
        changed.add(path.read_bytes() != before)
        if list(path.parent.glob(".*.tmp")) or list(path.parent.glob("home/backups/*/.*.tmp")):
            cli(*arguments)
            assert not list(path.parent.glob(".*.tmp")) and not list(path.parent.glob("home/backups/*/.*.tmp"))
        assert_nothing_is_lost(path, original, names)
    assert changed == {False, True}


@pytest.mark.extended
def test_the_host_appending_at_every_step(path):
    original, statuses = path.read_bytes(), set()
    for status in aftermaths(path, "append", "compact", path, *SMALL):
        statuses.add(status)
        assert (b"[archived" in path.read_bytes()) == (status == 0)
        assert_nothing_is_lost(path, original + interrupter.LATE_LINE)
    assert statuses == {0, 1}


def test_a_line_appended_just_before_the_rename_is_kept_where_an_open_file_cannot_be_replaced(path, monkeypatch):
    original, rename = path.read_bytes(), Path.replace

    def as_on_windows(temporary, target):
        if target == path:
            assert str(path) not in [opened.path for opened in psutil.Process().open_files()]
            with path.open("ab") as file:
                file.write(interrupter.LATE_LINE)
        return rename(temporary, target)

    monkeypatch.setattr(writing, "os", SimpleNamespace(**{**vars(os), "name": "nt"}))
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", as_on_windows)
        assert compact(path, *SMALL)["compacted"]
    assert path.read_bytes().endswith(interrupter.LATE_LINE) and not list(path.parent.glob(".*.tmp"))
    assert_nothing_is_lost(path, original + interrupter.LATE_LINE)


@pytest.mark.parametrize("room", [0, 2_000, 20_000, 38_000])
def test_a_disk_that_fills_in_the_middle_of_a_write(path, room):
    original = path.read_bytes()
    result = subprocess.run(
        [*COMMAND, "compact", path, *SMALL, "--aggressive"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)),
        env={"BETTER_COMPACT_HOME": str(FolderStore().home), "PYTHONDONTWRITEBYTECODE": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1 and result.stderr.startswith("Error: Cannot") and "space" in result.stderr
    assert path.read_bytes() == original and not list(path.parent.rglob("*.tmp"))
    assert compact(path, *SMALL)["compacted"]
    assert_nothing_is_lost(path, original)


@pytest.fixture
def unprivileged():
    """A folder, and a user for whom permissions count."""
    user = os.geteuid()
    with tempfile.TemporaryDirectory() as folder:
        # That user may not be able to read the modules, so everything is imported first.
        compact(saved(recorded("warm"), folder), *SMALL)
        if user == 0:
            os.chown(folder, 65534, -1)
            os.seteuid(65534)
        try:
            yield Path(folder, "own")
        finally:
            os.seteuid(user)


@pytest.mark.parametrize("locked", ["home", "project"])
def test_a_read_only_folder(unprivileged, monkeypatch, locked):
    monkeypatch.setenv("BETTER_COMPACT_HOME", str(unprivileged / "home"))
    monkeypatch.setenv("HOME", str(unprivileged))
    path = saved(recorded("one"), unprivileged / "project")
    original = path.read_bytes()
    (unprivileged / "home").mkdir()
    (unprivileged / locked).chmod(0o500)
    said = cli("compact", path, *SMALL, fails=True).output
    assert "Permission denied" in said and str(unprivileged / locked) in said
    assert path.read_bytes() == original
    assert compact(path, *SMALL, "--dry-run")["compacted"]


def test_four_compactions_at_once(path):
    original = path.read_bytes()
    modes = ((), ("--aggressive",)) * 2
    running = [
        subprocess.Popen([*COMMAND, "compact", path, *SMALL, *mode], stdout=subprocess.DEVNULL) for mode in modes
    ]
    assert [each.wait(120) for each in running] == [0] * 4
    assert path.read_bytes() != original and typed(path) == ["Please do one"]
    assert_nothing_is_lost(path, original)
