import os
import sys

import pytest

from better_compact.hosts import host_named
from support.closed import cli


@pytest.fixture(params=["pi", "omp"])
def ours(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return host_named(request.param)


def files_in(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


def faults(host):
    return [finding.text for finding in host.check() if finding.remedy]


def test_install_and_uninstall_are_idempotent_and_leave_all_else_alone(ours, throwaway_home):
    for name in ("settings.json", "config.yml", "better-compact.json", "extensions/theirs.js"):
        (ours.agent_dir / name).parent.mkdir(parents=True, exist_ok=True)
        (ours.agent_dir / name).write_text("{}")
    before = files_in(throwaway_home)

    assert "Installed" in cli("install", ours.name).output
    installed = files_in(throwaway_home)
    assert "already installed" in cli("install", ours.name).output
    assert files_in(throwaway_home) == installed
    assert ours.folder.is_relative_to(throwaway_home / f".{ours.name}" / "agent" / "extensions")
    assert sys.executable in (ours.folder / "installed.mjs").read_text()
    assert faults(ours) == []

    assert "Removed" in cli("uninstall", ours.name).output
    assert "not installed" in cli("uninstall", ours.name).output
    assert files_in(throwaway_home) == before
    assert not ours.folder.exists()


def test_both_hosts_can_share_a_moved_agent_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PI_CODING_AGENT_DIR", str(tmp_path / "my agent"))
    cli("install", "pi")
    cli("install", "omp")

    cli("uninstall", "pi")

    assert [path.name for path in tmp_path.glob("my agent/extensions/*")] == ["better-compact-omp"]


def test_folder_that_holds_something_else_is_never_touched(ours):
    ours.folder.mkdir(parents=True)
    (ours.folder / "index.mjs").write_text("Theirs")

    assert "holds something else" in cli("install", ours.name, fails=True).output
    cli("uninstall", ours.name)

    assert (ours.folder / "index.mjs").read_text() == "Theirs"


def test_hidden_file_left_by_a_file_manager_does_not_block_a_new_install(ours):
    cli("install", ours.name)
    (ours.folder / ".DS_Store").touch()
    cli("uninstall", ours.name)

    assert "Installed" in cli("install", ours.name).output


@pytest.mark.parametrize(
    ("name", "damage", "fault"),
    [
        ("installed.mjs", lambda text: text.replace(sys.executable, "/gone/python"), "cannot reach Python at /gone"),
        ("installed.mjs", lambda text: text[:99], "missing or damaged"),
        ("companion.mjs", None, "lacks companion.mjs"),
        ("companion.mjs", lambda text: text[:99], "differs from this release in companion.mjs"),
    ],
    ids=["interpreter", "pin", "missing", "cut short"],
)
def test_doctor_names_the_damage_and_install_mends_it(ours, name, damage, fault, monkeypatch):
    cli("install", ours.name)
    # With the command on the PATH, a Python that has moved is no fault.
    monkeypatch.setenv("PATH", os.defpath)
    path = ours.folder / name
    path.write_text(damage(path.read_text())) if damage else path.unlink()

    (found,) = faults(ours)
    cli("install", ours.name)

    assert fault in found
    assert faults(ours) == []


def test_doctor_names_a_bad_setting(ours):
    cli("install", ours.name)
    (ours.agent_dir / "better-compact.json").write_text('{"preset": "huge"}')

    (found,) = faults(ours)

    assert "better-compact.json" in found
    assert "preset" in found
