import pytest
from ruamel.yaml import YAML

from better_compact import InvalidInput
from better_compact.hosts.hermes.host import HOST

MINE = """\
# My settings.
model:
  default: "scripted"   # For now.
context:
  engine: compressor
plugins:
  enabled:
    - notes
toolsets: [file, 'terminal']
"""


@pytest.fixture
def config(throwaway_home, monkeypatch):
    monkeypatch.delenv("HERMES_HOME", raising=False)
    (throwaway_home / ".hermes").mkdir()
    return throwaway_home / ".hermes" / "config.yaml"


@pytest.mark.parametrize("text", [MINE, "\ufeff" + MINE.replace("\n", "\r\n")], ids=["plain", "windows"])
def test_install_and_uninstall_change_only_our_lines(config, text):
    config.write_bytes(text.encode())
    end = "\r\n" if "\r" in text else "\n"

    HOST.install()

    selected = text.replace("compressor", "better-compact").replace("- notes", f"- notes{end}    - better-compact")
    assert config.read_bytes().decode() == selected
    assert "already" in HOST.install()[0]
    HOST.uninstall()
    assert config.read_bytes().decode() == text
    assert list(config.parent.glob("plugins/*")) == []
    assert "not installed" in HOST.uninstall()[0]


@pytest.mark.parametrize(
    "text",
    [
        None,
        "# Nothing yet.\n",
        "model: scripted\n# The end.\n",
        "context:\nplugins:\n",
        "context:\n  other: 1\n\n# Mine.\nplugins:\n  enabled: []\n",
    ],
)
def test_uninstall_leaves_no_key_that_install_added(config, text):
    if text is not None:
        config.write_text(text)
    HOST.install()
    HOST.install()

    HOST.uninstall()

    assert (config.read_text() if config.exists() else None) == text


def test_uninstall_keeps_what_was_added_since_and_needs_no_record_of_before(config):
    HOST.install()
    (config.parent / "plugins/better-compact/config-before.json").unlink()
    config.write_text(config.read_text() + "  disabled: [better-compact]\nmodel: scripted\n")

    HOST.uninstall()

    assert config.read_text() == "model: scripted\n"


@pytest.mark.parametrize(
    "text", [None, "", "# Nothing yet.", "context:\nplugins:\n", "plugins: {enabled: [], disabled: [better-compact]}"]
)
def test_sparse_config_selects_the_plugin(config, text):
    if text is not None:
        config.write_text(text)

    HOST.install()

    settings = YAML().load(config)
    assert (settings["context"]["engine"], settings["plugins"]["enabled"]) == ("better-compact", ["better-compact"])
    assert not settings["plugins"].get("disabled")
    assert ("# Nothing yet." in config.read_text()) is (text == "# Nothing yet.")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("context:\n  engine: lcm\n", "only one engine"),
        ("model: a\napi_key: 'secret\n", "not valid YAML at line"),
        ("- a list\n", "mapping"),
        ("plugins:\n  enabled: notes\n", "must be a list"),
    ],
)
def test_config_that_cannot_be_used_is_left_alone(config, text, cause):
    config.write_text(text)

    with pytest.raises(InvalidInput, match=cause) as refusal:
        HOST.install()

    assert "secret" not in str(refusal.value)
    assert (config.read_text(), HOST.is_installed()) == (text, False)


def test_active_profile_is_used_and_doctor_sees_the_plugin_turned_off(config):
    config.with_name("active_profile").write_text("work\n")
    HOST.install()
    config.parent.joinpath("profiles/work/config.yaml").write_text("plugins:\n  enabled: []\n")

    findings = HOST.check()

    assert not config.exists()
    assert "reaches Python" in findings[0].text
    assert ["turned off" in finding.text for finding in findings if finding.remedy] == [True]
