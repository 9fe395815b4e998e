"""`compact FILE` on messages as the providers' APIs take them."""

import json

import pytest

from better_compact.store.folder import FolderStore
from support import corpus
from support.closed import cli, compact, output_of, reachable, recorded, saved, typed, work

SMALL = ("--window", 40_000)


def anthropic(call, output):
    return [
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": call, "name": "bash", "input": {"command": "ls"}}],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call, "content": output}]},
    ]


def chat(call, output):
    calls = [{"id": call, "type": "function", "function": {"name": "bash", "arguments": "{}"}}]
    return [{"role": "assistant", "tool_calls": calls}, {"role": "tool", "tool_call_id": call, "content": output}]


def responses(call, output):
    return [
        {"type": "function_call", "call_id": call, "name": "bash", "arguments": "{}"},
        {"type": "function_call_output", "call_id": call, "output": output},
    ]


STEPS = {"anthropic": anthropic, "openai-chat": chat, "openai-responses": responses}
LAYOUTS = {
    "list": lambda messages: json.dumps(messages),
    "body": lambda messages: json.dumps({"stream": True, "messages": messages}, indent=2),
    "lines": lambda messages: "".join(f"{json.dumps(message)}\n" for message in messages),
}


def turn(name, step=chat):
    steps = (message for at in range(12) for message in step(f"{name}{at}", output_of(f"{name}{at}")))
    return [{"role": "user", "content": f"Do {name}"}, *steps]


def messages_in(path, layout):
    if layout == "lines":
        return [json.loads(line) for line in path.read_text().splitlines()]
    return json.loads(path.read_text())["messages"] if layout == "body" else json.loads(path.read_text())


@pytest.fixture
def path(tmp_path):
    (tmp_path / "in.json").write_text(LAYOUTS["body"](turn("one")))
    return tmp_path / "in.json"


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("format", STEPS)
def test_each_is_detected_compacted_and_restored(path, format, layout):
    path.write_text(original := LAYOUTS[layout](turn("one", STEPS[format])))
    report = compact(path, *SMALL)
    assert report["format"] == format and report["tokens_after"] < report["tokens_before"] / 3
    assert messages_in(path, layout)[0] == {"role": "user", "content": "Do one"}
    assert all(output_of(f"one{at}") in reachable(path) for at in range(12))
    cli("restore", path)
    assert path.read_text() == original


@pytest.mark.parametrize("layout", LAYOUTS)
def test_restore_keeps_later_turns_even_one_that_repeats_an_old_line(path, layout):
    path.write_text(LAYOUTS[layout](turn("one")))
    for more in (turn("two"), turn("one")[:1]):
        compact(path, *SMALL)
        path.write_text(LAYOUTS[layout](messages_in(path, layout) + more))
    cli("restore", path)
    assert messages_in(path, layout) == turn("one") + turn("two") + turn("one")[:1]


def test_a_file_that_was_edited_is_not_restored_over_and_its_backup_is_kept(path):
    compact(path, *SMALL)
    path.write_text(edited := LAYOUTS["body"](turn("other")))
    assert "no longer fits" in cli("restore", path, fails=True).output
    assert path.read_text() == edited
    assert "older backup" in compact(path, *SMALL)["warnings"][0]
    assert len(list(FolderStore().home.glob("backups/*/*.zst"))) == 2


def test_notices_do_not_pile_up(path):
    for name in ("two", "three"):
        compact(path, *SMALL)
        path.write_text(LAYOUTS["body"](messages_in(path, "body") + turn(name)))
    assert sum(text.startswith("[Archive record") for text in typed(path)) == 1


def test_a_body_keeps_its_other_keys_and_names_its_model(path):
    body = {"model": "gpt-4o", "tools": [{"description": output_of("tool")}], "messages": turn("one")}
    path.write_text(json.dumps(body, indent=4))
    report = compact(path)
    assert report["window"] == 128_000
    assert json.loads(path.read_text()) | {"messages": body["messages"]} == body
    assert path.read_text().startswith('{\n    "model"')


@pytest.mark.parametrize("has_much", [True, False])
def test_output_is_always_written_and_the_input_never(path, tmp_path, has_much):
    path.write_text(original := json.dumps(turn("one")[: None if has_much else 3]))
    report = compact(path, *SMALL, "--output", out := tmp_path / "out.json")
    assert (report["compacted"], report["written"]) == (has_much, str(out))
    assert path.read_text() == original
    assert (out.read_text() == original) != has_much


def test_the_input_is_refused_as_output(path):
    assert "The output is the input" in cli("compact", path, "--output", path, fails=True).output


def test_a_dry_run_writes_nothing(path, tmp_path):
    original = path.read_text()
    assert "nothing was written" in cli("compact", path, *SMALL, "--dry-run", "--output", tmp_path / "out").output
    assert path.read_text() == original and list(tmp_path.iterdir()) == [path] and not FolderStore().home.exists()


def test_the_output_shows_the_figures_that_json_gives(path):
    report, shown = compact(path, *SMALL, "--dry-run"), cli("compact", path, *SMALL).output
    assert report["stages"]
    for figure in (report["tokens_before"], report["tokens_after"], report["target"], *report["stages"].values()):
        assert f"{figure:,}" in shown


def test_a_target_lets_every_stage_run(path):
    report = compact(path, "--target-tokens", 700)
    assert report["tokens_after"] <= 700 and not report["warnings"]
    assert {"collapsed runs", "rolling summary"} & set(report["stages"])


def test_a_target_that_is_out_of_reach_says_why(path):
    path.write_text(json.dumps([*turn("one"), {"role": "user", "content": output_of("pasted")}]))
    (too_large,) = compact(path, "--target-tokens", 700)["warnings"]
    assert "limit is 700: typed text" in too_large


def test_a_session_of_many_steps_blames_the_old_stubs_and_names_the_way_out(tmp_path):
    path = saved(work(recorded(), "many", 500, lines=20), tmp_path)
    for _ in range(2):
        warning = compact(path, "--window", 25_000)["warnings"][-1]
        assert "limit is 25,000: old calls and their stubs" in warning and "--aggressive" in warning
    assert not compact(path, "--window", 25_000, "--aggressive")["warnings"]


def test_the_global_preset_applies_unless_one_is_named(path):
    FolderStore().home.mkdir()
    (FolderStore().home / "settings.json").write_text('{"preset": "max"}')
    triggers = [compact(path, *SMALL, "--dry-run", *flags)["trigger"] for flags in ((), ("--preset", "light"))]
    assert triggers == [24_000, 34_000]


@pytest.mark.parametrize("name", corpus.names("openai-chat/*"))
def test_a_recorded_trajectory(name, tmp_path):
    path = corpus.unpack(name, tmp_path)
    original = path.read_bytes()
    assert compact(path, "--target-tokens", 4_000)["tokens_after"] <= 4_000
    cli("restore", path)
    assert path.read_bytes() == original


def test_a_cap_by_flag_lowers_the_target_and_wins_over_the_setting(path, throwaway_home):
    (throwaway_home / ".better-compact").mkdir()
    (throwaway_home / ".better-compact/settings.json").write_text('{"maxTokens": 90000}')

    assert compact(path, "--dry-run")["trigger"] == 90_000
    report = compact(path, "--max-tokens", 4_000)
    assert report["trigger"] == 4_000 and report["tokens_after"] <= 4_000 < report["tokens_before"]
