import pytest

from better_compact import InvalidInput
from better_compact.hosts import host_named
from better_compact.settings.jsonc import read_file

HOST = host_named("opencode")


@pytest.fixture
def config(throwaway_home):
    folder = throwaway_home / ".config/opencode"
    folder.mkdir(parents=True)
    return folder


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("unrelated.txt", ""),
        ("tui.json", '{\n  // my theme\n  "theme": "nord" // dark\n}\n'),
        ("tui.jsonc", '\ufeff{\r\n\t"plugin": [\r\n\t\t["other", {}], /* keep */\r\n\t],\r\n}'),
        ("tui.jsonc", '{\n  "plugin": [\n    // "off for now"\n  ]\n}\n'),
    ],
)
def test_uninstall_gives_back_every_byte(config, name, text):
    (config / name).write_bytes(text.encode())
    (config / "opencode.jsonc").write_text('{ /* mine */ "plugin": ["other"], }')
    before = contents(config)

    assert "Restart OpenCode" in HOST.install()[0] and HOST.is_installed()
    once = contents(config)
    assert "./better-compact/tui.mjs" in read_file(config / (name if "tui" in name else "tui.json"))["plugin"]
    assert "Already installed" in HOST.install()[0] and contents(config) == once

    assert "Removed" in HOST.uninstall()[0] and not HOST.is_installed()
    assert contents(config) == before
    assert "not installed" in HOST.uninstall()[0]


@pytest.mark.parametrize(
    ("name", "text"),
    [("tui.json", '{"theme": '), ("tui.json", '{"plugin": "one"}'), ("plugins/better-compact.js", "// someone's own")],
)
def test_install_changes_nothing_that_it_does_not_understand(config, name, text):
    (config / name).parent.mkdir(exist_ok=True)
    (config / name).write_text(text)
    before = contents(config)
    with pytest.raises(InvalidInput, match=name):
        HOST.install()
    assert contents(config) == before


def test_uninstall_removes_the_entry_that_version_2_copied(config):
    HOST.install()
    (config / "cli.json").write_text('{"mouse": true, "plugins": ["./better-compact/tui.mjs"]}')
    HOST.uninstall()
    assert read_file(config / "cli.json") == {"mouse": True}


@pytest.mark.parametrize(("version", "is_moved"), [("1.19.5", False), ("opencode v2.2.5", True)])
def test_only_version_2_gives_up_the_usual_folder_for_a_moved_one(config, tmp_path, monkeypatch, version, is_moved):
    (tmp_path / "opencode").write_text(f"#!/bin/sh\necho {version}\n")
    (tmp_path / "opencode").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("OPENCODE_CONFIG_DIR", str(tmp_path / "moved"))
    HOST.install()
    assert ((tmp_path / "moved" if is_moved else config) / "plugins/better-compact.js").is_file()


def test_check_names_the_settings_and_each_fault(config, tmp_path, monkeypatch):
    HOST.install()
    project = tmp_path / "repository"
    for folder in (
        config,
        tmp_path / "extra",
        tmp_path / ".opencode",
        project / ".opencode",
        project / "app/.opencode",
    ):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "better-compact.json").write_text("{}")
    (project / ".git").mkdir()
    monkeypatch.setenv("OPENCODE_CONFIG_DIR", str(tmp_path / "extra"))
    monkeypatch.setenv("PATH", "")
    monkeypatch.chdir(project / "app")
    reached, *settings = HOST.check()
    assert "reaches Python" in reached.text and not reached.remedy
    in_order = (config, tmp_path / "extra", project / ".opencode", project / "app/.opencode")
    assert [each.text for each in settings] == [f"Settings from {each}/better-compact.json." for each in in_order]

    (config / "plugins/better-compact.js").unlink()
    (config / "opencode.json").write_text('{"plugin": ["better-compact@latest"]}')
    (config / "better-compact.json").write_text('{"debug": 1}')
    faults = " ".join(finding.text for finding in HOST.check() if finding.remedy)
    assert all(words in faults for words in ("does not load", "npm plugin", "debug must be"))
