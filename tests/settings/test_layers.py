import json

import pytest

from better_compact import InvalidInput
from better_compact.core.host_state import HostState
from better_compact.core.policy import Policy
from better_compact.settings import SettingsSource
from better_compact.settings.files import claude_code_files, opencode_files, pi_files
from better_compact.settings.model import Settings


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return path


@pytest.fixture
def ours(tmp_path):
    return tmp_path / "home/settings.jsonc"


@pytest.fixture
def user(tmp_path):
    return tmp_path / "agent/better-compact.json"


@pytest.fixture
def project(tmp_path):
    return tmp_path / "project/.pi/better-compact.json"


@pytest.fixture
def source(tmp_path):
    return SettingsSource(pi_files(tmp_path / "agent", tmp_path / "project"), home=tmp_path / "home")


def test_no_files_mean_the_defaults(source):
    loaded = source.load()
    assert (loaded.settings, loaded.problems, loaded.files) == (Settings(), (), ())


def test_later_files_win_field_by_field(source, ours, user, project):
    write(ours, {"preset": "max", "summaryEffort": "low", "custom": {"recentToolTokens": 5}})
    write(user, {"preset": "custom", "custom": {"triggerPercent": 70, "targetPercent": 30}})
    write(project, {"custom": {"targetPercent": 20}, "automatic": False})
    loaded = source.load()
    policy = Policy(loaded.settings.options, HostState(window=100_000))
    assert (policy.trigger, policy.target(), policy.options.preset.recent_tool_tokens) == (70_000, 20_000, 5)
    assert (policy.options.automatic, loaded.settings.summary_effort) == (False, "low")
    assert (loaded.files, loaded.problems) == ((ours, user, project), ())


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ({"preset": "huge"}, 'preset must be one of "auto", "light", "moderate", "max", "custom", not "huge"'),
        ({"automatic": "yes"}, "automatic must be true or false"),
        ({"custom": {"triggerPercent": True}}, "custom.triggerPercent must be a number from 1 to 100"),
        ({"custom": {"triggerPercent": float("nan")}}, "custom.triggerPercent must be a number"),
        ({"custom": {"recentToolTokens": 1.5}}, "custom.recentToolTokens must be a whole number"),
        ({"custom": {"triggerPercent": 30}}, "custom.triggerPercent must leave the target (35%) below"),
        ({"custom": 3}, "custom must be an object"),
        ({"presets": "light"}, "Did you mean preset?"),
        ({"idle.enabled": False}, "Write nested objects"),
        ({"sideModel": {"baseUrl": "http://127.0.0.1:1"}}, "sideModel is read only at the top of the global"),
        ({"version": 2, "preset": "light"}, "Upgrade"),
        ([], "must be an object"),
        (b'{\n"preset" "max"}', "Expecting ':' at line 2, column 10"),
        ('{"preset": "light"}'.encode("utf-16"), "UTF-8"),
        pytest.param(b"[" * 5000, "Nested more than 100", id="deep"),
        pytest.param(b" " * 1_000_001, "at most 1,000,000 bytes", id="large"),
    ],
)
def test_a_bad_value_is_named_and_the_layer_beneath_stands(source, user, project, content, words):
    write(user, {"preset": "max"})
    write(project, content)
    loaded = source.load()
    assert loaded.settings == Settings(preset="max")
    [problem] = loaded.problems
    assert problem.startswith(f"{project}: ") and words in problem


def test_a_key_pasted_in_place_of_its_variable_is_not_shown(source, ours):
    write(ours, {"sideModel": {"model": "small", "apiKeyEnv": "sk-dummy"}})
    loaded = source.load()
    assert loaded.settings.side_model == "small"
    assert "sideModel.apiKeyEnv" in loaded.problems[0] and "sk-dummy" not in loaded.problems[0]


def test_files_are_read_again_only_after_a_change(source, user):
    first = source.load()
    assert source.load() is first
    write(user, {"preset": "max"})
    assert source.load().settings.preset == "max"
    user.unlink()
    assert source.load().settings.preset == "auto"


def test_saving_goes_where_it_takes_effect(source, ours, user, project):
    write(ours, {"preset": "max"})
    write(project, {"automatic": False})
    assert source.save("preset", "moderate") == user
    assert source.save("automatic", True) == project
    assert source.load().settings == Settings(preset="moderate")


def test_saving_keeps_comments_other_keys_links_and_modes(source, user, tmp_path):
    real = write(tmp_path / "dotfiles/bc.json", b'{\r\n\t// mine\r\n\t"other": 1, // why\r\n}\r\n')
    real.chmod(0o644)
    user.parent.mkdir()
    user.symlink_to(real)
    source.save("preset", "max")
    assert real.read_bytes() == b'{\r\n\t// mine\r\n\t"other": 1, // why\r\n\t"preset": "max",\r\n}\r\n'
    assert user.is_symlink() and real.stat().st_mode & 0o777 == 0o644


@pytest.mark.parametrize(("name", "value"), [("preset", "huge"), ("target_percent", 90)])
def test_a_bad_value_is_not_saved(source, user, name, value):
    with pytest.raises(InvalidInput, match="Nothing was changed"):
        source.save(name, value)
    assert not user.exists()


def test_a_broken_file_is_not_overwritten(source, user):
    write(user, b'{"preset": ')
    with pytest.raises(InvalidInput, match="line 1"):
        source.save("preset", "max")
    assert user.read_bytes() == b'{"preset": '


def test_claude_codes_preset_leaves_other_hosts_alone(source, ours):
    write(ours, {"preset": "moderate", "sideModel": {"model": "small"}})
    claude = SettingsSource(claude_code_files(ours.parent), home=ours.parent)
    assert claude.save("preset", "max") == ours
    assert (claude.load().settings.preset, claude.load().problems, claude.load().files) == ("max", (), (ours,))
    assert (source.load().settings.preset, source.load().problems) == ("moderate", ())


def test_opencodes_keys(tmp_path):
    text = b"""{ // all of them
      "$schema": "x", "enabled": false, "debug": true, "autoUpdate": true, "commands": {"enabled": false,},
      "compaction": {"automatic": false, "preset": "custom", "summaryEffort": "max", "custom":
        {"triggerPercent": 50, "targetPercent": 10, "recentToolTokens": 9, "summarizerConcurrency": 2}},
      "experimental": {"allowSubAgents": true}, /* and */ "compress": {"permission": "ask"},
    }"""
    write(tmp_path / "a/better-compact.jsonc", text)
    write(tmp_path / "a/better-compact.json", {"debug": False})
    write(tmp_path / "b/better-compact.json", {"compress": {"permission": "deny"}})
    loaded = SettingsSource(opencode_files([tmp_path / "a", tmp_path / "b"]), home=tmp_path).load()
    [shadowed] = loaded.problems
    assert shadowed.startswith(f"{tmp_path / 'a/better-compact.json'} is not read")
    assert loaded.settings == Settings(
        enabled=False,
        debug=True,
        auto_update=True,
        commands_enabled=False,
        automatic=False,
        preset="custom",
        summary_effort="max",
        trigger_percent=50,
        target_percent=10,
        recent_tool_tokens=9,
        summarizer_concurrency=2,
        allow_subagents=True,
        permission="deny",
    )
