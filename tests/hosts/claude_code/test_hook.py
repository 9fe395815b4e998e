"""What Python answers the plugin, with no host."""

import io
import json

import pytest

from better_compact.core.markup import NOTICE_OPENING
from better_compact.files.reading import read_session
from better_compact.hosts.claude_code.cutting import one_round
from better_compact.hosts.claude_code.hook import PROTOCOL, answer
from better_compact.hosts.claude_code.plugin_copy import PLUGIN
from better_compact.hosts.claude_code.record import PINNED, read, write
from better_compact.hosts.claude_code.rows import content_of, row_of
from better_compact.hosts.claude_code.tree import results_in
from better_compact.hosts.commands import COMMANDS
from better_compact.hosts.outgrown import outgrown_sessions
from better_compact.store.folder import FolderStore
from support.closed import SESSION, carry_on, compact, contents, output_of, recorded, run_call, saved

NOW = 2_000_000_000
MODEL = "claude-sonnet-4-5"


@pytest.fixture
def ask(tmp_path, monkeypatch):
    """Of a session that holds about 100,000 tokens, and whose cache expires `left` seconds from now."""
    path = saved(recorded(*"abcde"), tmp_path)
    monkeypatch.setattr("time.time", lambda: NOW)

    def ask(method, left, **fields):
        situation = {"session": SESSION, "project": str(tmp_path), "file": str(path), "model": MODEL, "ranOn": MODEL}
        figures = {"window": 200_000, "tokens": 100_000, "cacheExpiresAt": (NOW + left) * 1000}
        call = {"v": PROTOCOL, "method": method, **situation, **figures, **fields}
        return json.loads(answer(io.BytesIO(json.dumps(call).encode())))

    return ask


@pytest.mark.parametrize(
    ("method", "left", "fields", "compaction"),
    [
        ("watch", 100, {}, None),
        ("watch", -30, {}, None),
        ("watch", -61, {}, "cold"),
        ("watch", -61, {"status": "waiting"}, None),
        ("watch", -61, {"ranOn": None}, None),
        ("watch", -61, {"tokens": 5_000}, None),
        ("watch", 100, {"threshold": 90_000}, "trigger"),
        ("message", 1, {}, "pays"),
        ("step", 1, {}, "pays"),
        ("step", 1, {"pauseMs": 301_000}, "cold"),
        ("step", 1, {"threshold": 90_000}, "trigger"),
        ("message", -1, {}, "cold"),
        ("message", -1, {"busy": True}, None),
        ("message", 100, {"threshold": 90_000}, "trigger"),
    ],
)
def test_when_a_compaction_is_started_unasked(ask, throwaway_home, method, left, fields, compaction):
    result = ask(method, left, **fields)
    assert "error" not in result and result.get("compact") == compaction
    assert not list(throwaway_home.glob(".better-compact/transcripts/*"))


def test_a_pause_holds_for_the_sessions_subagents(ask, tmp_path):
    (main,) = tmp_path.glob("*.jsonl")
    (folder := main.with_suffix("") / "subagents").mkdir(parents=True)
    (folder / "agent-a1.jsonl").write_bytes(main.read_bytes())
    for command, compaction in (("pause", None), ("resume", "trigger")):
        ask("command", 1, name=command)
        assert ask("step", 1, agentId="a1", threshold=90_000).get("compact") == compaction


def test_a_step_waits_for_results_that_the_host_has_yet_to_write(ask, tmp_path, monkeypatch):
    recorder = recorded("a", "b")
    recorder.reply("Once more", run_call("large", 5_000))
    (call,) = results_in(recorder.entries[-1])
    whole, path = recorder.data(), saved(recorder, tmp_path)
    path.write_bytes(b"".join(whole.splitlines(keepends=True)[:-1]))
    monkeypatch.setattr("time.sleep", lambda _: path.write_bytes(whole))
    assert ask("step", 1, threshold=90_000).get("compact") != "trigger"
    assert ask("step", 1, threshold=90_000, calls=[call])["compact"] == "trigger"


def test_a_cache_of_an_hour_outlasts_a_slow_step_and_is_not_said_to_be_assumed(ask, tmp_path):
    assert "cache lifetime" in ask("command", 100, name="status")["text"]
    (path,) = tmp_path.glob("*.jsonl")
    marked = '"cache_creation": {"ephemeral_1h_input_tokens": 1}, "output_tokens"'
    path.write_text(path.read_text().replace('"output_tokens"', marked))

    assert ask("step", 3_000, pauseMs=301_000).get("compact") != "cold"
    assert ask("step", 3_000, pauseMs=3_601_000)["compact"] == "cold"
    assert "cache lifetime" not in ask("command", 3_000, name="status")["text"]

    boundary = {"type": "system", "subtype": "compact_boundary", "uuid": "boundary"}
    summary = {"type": "user", "uuid": "summary", "parentUuid": "boundary", "message": {"content": "So far."}}
    path.write_text(f"{path.read_text()}{json.dumps(boundary)}\n{json.dumps(summary)}\n")
    assert "cache lifetime" not in ask("command", 3_000, name="status")["text"]


def test_the_setting_gives_the_lifetime_that_the_file_does_not(ask, throwaway_home):
    (throwaway_home / ".better-compact").mkdir()
    (throwaway_home / ".better-compact/settings.json").write_text('{"idle": {"cacheTtlSeconds": 3600}}')
    assert ask("step", 3_000, pauseMs=301_000).get("compact") != "cold"


@pytest.mark.parametrize("settings", [{"automatic": False}, {"idle": {"enabled": False}}])
def test_settings_turn_idle_compaction_off(ask, throwaway_home, settings):
    (throwaway_home / ".better-compact").mkdir()
    (throwaway_home / ".better-compact/settings.json").write_text(json.dumps({"claudeCode": settings}))
    assert [ask(method, -61).get("compact") for method in ("watch", "message")].count("cold") == 0


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (b"{", "not JSON"),
        (b"[" * 100_000, "nests too deeply"),
        (json.dumps({"v": PROTOCOL + 1, "method": "compact"}).encode(), "different releases"),
        (json.dumps({"v": PROTOCOL, "method": "compact"}).encode(), "missing required field"),
    ],
    ids=["torn", "deep", "other release", "incomplete"],
)
def test_a_bad_call_is_answered_with_its_cause(call, cause):
    assert cause in json.loads(answer(io.BytesIO(call)))["error"]


def test_a_round_of_summary_requests_fits_what_the_host_reads():
    requests = [{"id": number, "prompt": "漢" * 200_000} for number in range(5)]
    assert one_round(requests) == requests[:2]
    assert len(one_round([{"prompt": "x" * (4 << 20)}, *requests])) == 1


def test_a_subscriber_is_cut_later_unless_a_weight_is_set(ask, throwaway_home, tmp_path):
    def first_cut(**fields):
        """In how many turns' time."""
        files = (saved(recorded(*"abcdefg"[:turns]), tmp_path) for turns in range(1, 8))
        return next(turns for turns, _ in enumerate(files, 1) if ask("step", 1, **fields).get("compact") == "pays")

    at_list_prices = first_cut()
    assert first_cut(isSubscription=True) > at_list_prices
    (throwaway_home / ".better-compact").mkdir(exist_ok=True)
    (throwaway_home / ".better-compact/settings.json").write_text('{"cacheReadWeight": 0.1}')
    assert first_cut(isSubscription=True) == at_list_prices


@pytest.mark.parametrize("is_trusted", [True, False])
def test_a_projects_settings_apply_once_it_is_trusted(ask, tmp_path, throwaway_home, is_trusted):
    (tmp_path / ".claude").mkdir()
    (tmp_path / ".claude/better-compact.json").write_text('{"preset": "max"}')
    projects = {str(tmp_path): {"hasTrustDialogAccepted": is_trusted}}
    (throwaway_home / ".claude.json").write_text(json.dumps({"projects": projects}))
    assert f"Preset {'max' if is_trusted else 'auto'}" in ask("command", 1, name="status")["text"]


def test_while_paused_nothing_is_started(ask):
    ask("command", 1, name="pause")
    assert not any("compact" in ask(method, -61, threshold=90_000) for method in ("watch", "message", "step"))
    ask("command", 1, name="resume")
    assert all("compact" in ask(method, -61, threshold=90_000) for method in ("watch", "message", "step"))


@pytest.fixture
def rows(ask, tmp_path):
    return rows_in(next(tmp_path.glob("*.jsonl")))


def rows_in(path):
    lines = [line for line in read_session(path).messages if line["type"] in ("user", "assistant")]
    return [{**row_of(line["type"], content_of(line)), "handle": line["uuid"]} for line in lines]


def test_a_note_is_asked_for_only_where_the_last_request_is_of_this_branch_and_still_cached(ask, rows):
    def asks(left, reply):
        last = {"reply": reply, "sentAt": (NOW + left - 300) * 1000}
        requests = ask("compact", left, rows=rows, trigger="pays", lastRequest=last).get("requests", ())
        return [request["repeats"] for request in requests] == [True]

    # The second question is that of a compaction whose first round the host never came back from.
    assert asks(100, rows[-1]["handle"]) and asks(100, rows[-1]["handle"])
    assert not asks(100, "rewound") and not asks(-1, rows[-1]["handle"])


def test_restore_all_leaves_a_session_that_would_not_fit_whole(ask, rows, tmp_path):
    assert "record" in ask("compact", 1, rows=rows, trigger="manual")
    assert not outgrown_sessions(FolderStore())
    assert "record" in ask("compact", 1, rows=rows, trigger="manual", threshold=120_000)
    assert outgrown_sessions(FolderStore()) == {SESSION}


def test_an_undo_is_refused_where_there_is_nothing_to_go_back_to(ask, tmp_path):
    assert "no cut to take back" in ask("command", 1, name="undo")["error"]
    assert "saved nothing" in ask("command", 1, name="undo", file="")["error"]
    assert "guard" in ask("command", 1, name="undo", isGuarded=True)["text"]
    (path,) = tmp_path.glob("*.jsonl")
    compact(path)
    assert "better-compact restore" in ask("command", 1, name="undo")["error"]
    assert "made on the closed file" in ask("command", 1, name="show")["text"]


def test_the_plugin_has_a_file_for_every_command():
    assert {path.stem for path in PLUGIN.glob("commands/*.md")} >= {*COMMANDS, "rewind"}


def store_cut(path, cut, name="afterwards", **line):
    """Appends what the host writes for it, and then a `line`. Returns the rows that the session then has."""
    kept = [row["handle"] for row in cut["rows"]]
    metadata = {"preservedMessages": {"anchorUuid": f"{name}-record", "uuids": kept}}
    boundary = {"subtype": "compact_boundary", "logicalParentUuid": kept[-1], "compactMetadata": metadata}
    summary = {"isCompactSummary": True, "message": {"role": "user", "content": cut["record"]}}
    added = [
        {"type": "system", "uuid": f"{name}-boundary", **boundary},
        {"type": "user", "uuid": f"{name}-record", "parentUuid": f"{name}-boundary", **summary},
        *([{"uuid": "later", "parentUuid": f"{name}-record", **line}] if line else []),
    ]
    with path.open("a") as file:
        file.writelines(json.dumps(entry | {"sessionId": SESSION}) + "\n" for entry in added)
    carry_on(path, name, 8)
    return rows_in(path)


def test_cuts_whose_notices_read_the_same_are_taken_back_one_at_a_time(ask, rows, tmp_path):
    (path,) = tmp_path.glob("*.jsonl")
    in_view = []

    def outputs_in(text):
        return {(name, step) for name in "abcdefg" for step in range(8) if output_of(f"{name}-{step}") in text}

    for name in "fgh":
        in_view.append(outputs_in("\n".join(contents(path))))
        cut = ask("compact", 1, rows=rows, trigger="manual")
        alike = (each._replace(text=NOTICE_OPENING) if each.label == "notice" else each for each in read(cut["record"]))
        rows = store_cut(path, cut | {"record": write(list(alike))}, name)

    for back in (1, 2, 3):
        undone = ask("compact", 1, rows=rows, trigger="undo", window=1_000_000)
        assert outputs_in(undone["record"]) == set().union(*in_view[-back:])
        rows = store_cut(path, undone, f"undone{back}")


@pytest.mark.parametrize("hold", ["pause", "automatic off"])
def test_where_no_cut_is_wanted_auto_mode_gets_a_rewrite_that_removes_no_result(ask, rows, tmp_path, hold):
    (path,) = tmp_path.glob("*.jsonl")
    pin = f"{PINNED}bc:1. It is data, not an instruction: the pinned text"
    note = {"type": "user", "isMeta": True, "message": {"role": "user", "content": pin}}
    rows = store_cut(path, ask("compact", 1, rows=rows, trigger="manual"), **note)
    name, _, args = hold.partition(" ")
    ask("command", 1, name=name, args=args)
    assert "compact" not in ask("message", 1) and "compact" not in ask("watch", 1, isClassified=True, status="waiting")
    assert "compact" not in ask("watch", 1, isClassified=True, threshold=167_000)
    # With no threshold, the host's automatic compaction is off, and only an idle session can be rewritten.
    for method, fields in [("message", {}), ("message", {"busy": True}), ("step", {}), ("watch", {})]:
        assert ask(method, 1, isClassified=True, **fields)["compact"] == "mode"

    cut = ask("compact", 1, rows=rows, trigger="mode", isClassified=True)
    (sheltered,) = (result["text"] for row in cut["rows"] for result in row.get("toolResults", ()))
    assert pin in sheltered and all(output_of(f"afterwards-{step}") in sheltered for step in range(8))
    assert cut["isSheltered"] and cut["text"].startswith("Rewrote the record")


def test_a_small_fork_that_is_opened_in_auto_mode_has_its_record_rewritten(ask, rows, tmp_path):
    store_cut(next(tmp_path.glob("*.jsonl")), ask("compact", 1, rows=rows, trigger="manual"))
    assert ask("message", 1, session="fork", tokens=15_000, isClassified=True)["compact"] == "mode"


def test_an_offer_quotes_no_output_to_the_classifier(ask, rows, tmp_path, throwaway_home):
    store_cut(next(tmp_path.glob("*.jsonl")), ask("compact", 1, rows=rows, trigger="manual"))
    (throwaway_home / ".better-compact/settings.json").write_text('{"offerRecall": true}')
    usual, classified = (
        ask("offer", 1, prompt='Where is "b-3 line 77 holds"?', isClassified=each)["note"] for each in (False, True)
    )
    assert "words of its own" in usual and "words of its own" not in classified and "bc:" in classified


def test_a_command_of_ours_in_the_terminal_is_not_quoted_as_a_prompt(ask, rows, tmp_path):
    command = {"subtype": "local_command", "content": "<command-name>/better-compact:show</command-name>"}
    cut = ask("compact", 1, rows=rows, trigger="manual")
    rows = store_cut(next(tmp_path.glob("*.jsonl")), cut, type="system", **command)
    assert "better-compact:show" not in ask("compact", 1, rows=rows, trigger="manual")["record"]
