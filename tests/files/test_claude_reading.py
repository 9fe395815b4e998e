"""Which lines of a Claude Code file are the conversation, and who is speaking in each."""

import copy

import pytest

from better_compact import Compactor
from better_compact.core.history import Kind
from better_compact.files.reading import read_session
from support.closed import SESSION, carry_on, compact, contents, items, recorded, run_call, saved, typed, work


def boundary(recorder, **metadata):
    ended, recorder.leaf = recorder.leaf, None
    line = recorder.add("system", subtype="compact_boundary", logicalParentUuid=ended, compactMetadata=metadata)
    summary = recorder.add("user", isCompactSummary=True, message={"role": "user", "content": "So far"})
    return line, summary


def test_a_file_tells_its_session_project_model_and_times(tmp_path):
    recorder = recorded("one")
    recorder.pause(60)
    recorder.prompt("Later")
    file = read_session(saved(recorder, tmp_path))
    assert (file.format.name, file.session, file.project) == ("claude-code", SESSION, "/home/dev/project")
    assert (file.model, file.window, file.cache_ttl) == ("claude-sonnet-4-5", 200_000, 300)
    assert file.time_of(file.messages[-1]) - file.time_of(file.messages[-2]) == 3600


def test_the_long_cache_lifetime_is_read_from_usage(tmp_path):
    recorder = recorded("one")
    recorder.entries[-1]["message"]["usage"]["cache_creation"] = {"ephemeral_1h_input_tokens": 9}
    assert read_session(saved(recorder, tmp_path)).cache_ttl == 3600


@pytest.mark.parametrize("noted", [False, True])
def test_the_noted_leaf_beats_the_newest_line(tmp_path, noted):
    recorder = recorded("one")
    fork = recorder.leaf
    first = work(recorder, "first", 1).leaf
    recorder.leaf = fork
    work(recorder, "second", 1)
    if noted:
        recorder.entries.append({"type": "last-prompt", "leafUuid": first})
    assert typed(saved(recorder, tmp_path)) == ["Please do one", f"Please do {'first' if noted else 'second'}"]


def test_a_leaf_that_was_noted_in_mid_turn_leads_on(tmp_path):
    recorder = recorded("one")
    recorder.entries.append({"type": "last-prompt", "leafUuid": recorder.leaf})
    boundary(recorder)
    assert typed(saved(work(recorder, "two", 1), tmp_path)) == ["Please do two"]


def test_parallel_results_off_the_chain_are_paired(tmp_path):
    recorder = recorded("one")
    recorder.reply("All at once", run_call("a", 1), run_call("b", 1), run_call("c", 1))
    recorder.entries[-3:] = reversed(recorder.entries[-3:])
    recorder.leaf = recorder.entries[-1]["uuid"]
    recorder.reply("Seen")
    calls = [item for item in items(saved(recorder, tmp_path)) if item.kind is Kind.CALL][-3:]
    assert [call.result.text[0] for call in calls] == ["a", "b", "c"]
    assert len({call.step for call in calls}) == 1


def test_sidechains_and_bookkeeping_are_not_conversation(tmp_path):
    recorder = recorded("one")
    recorder.add("user", isSidechain=True, message={"role": "user", "content": "For a subagent"})
    recorder.entries.append({"type": "api-request-blob", "message": {"role": "user", "content": "A copy"}})
    assert typed(saved(recorder, tmp_path)) == ["Please do one"]


def test_a_later_line_with_the_same_uuid_replaces_the_earlier(tmp_path):
    recorder = recorded("one", "two")
    recorder.entries.append(recorder.entries[0] | {"message": {"role": "user", "content": "Reworded"}})
    assert typed(saved(recorder, tmp_path)) == ["Reworded", "Please do two"]


def test_a_lost_parent_is_bridged_and_a_loop_ends(tmp_path):
    recorder = recorded("one", "two")
    del recorder.entries[5]
    recorder.entries[0]["parentUuid"] = recorder.entries[3]["uuid"]
    assert typed(saved(recorder, tmp_path)) == ["Please do one", "Please do two"]


@pytest.mark.parametrize("field", ["preservedMessages", "preservedSegment"])
@pytest.mark.parametrize("goes_on", [False, True])
def test_what_a_boundary_preserved_follows_its_summary(tmp_path, field, goes_on):
    recorder = recorded("one")
    kept = [entry["uuid"] for entry in recorder.entries[-3:]]
    line, summary = boundary(recorder)
    listed = {"uuids": kept} if field == "preservedMessages" else {"headUuid": kept[0], "tailUuid": kept[-1]}
    line["compactMetadata"][field] = {"anchorUuid": summary["uuid"], **listed}
    if goes_on:
        recorder.prompt("Next")
    seen = [text.split("\n")[0] for text in contents(saved(recorder, tmp_path))]
    assert seen == ["So far", "Bash", "Finished one", *["Next"] * goes_on]


def test_a_copied_result_that_names_its_old_parent_stays_behind_the_boundary(tmp_path):
    recorder = recorded("old")
    old_call = recorder.entries[3]["uuid"]
    boundary(recorder)
    work(recorder, "new", 1).entries[-2]["parentUuid"] = old_call
    assert typed(saved(recorder, tmp_path)) == ["Please do new"]


def test_the_recorded_history_spans_boundaries_and_repeats_nothing(tmp_path):
    recorder = recorded("one")
    boundary(recorder)
    path = saved(work(work(recorder, "two"), "three"), tmp_path)
    compact(path, "--aggressive")
    carry_on(path, "four")
    said = [entry["message"]["content"] for entry in read_session(path).recorded()]
    assert [text for text in said if isinstance(text, str)] == [
        f"Please do {n}" for n in ("one", "two", "three", "four")
    ]


@pytest.mark.parametrize(
    ("fields", "kind"),
    [
        ({"attachment": {"type": "queued_command", "prompt": "Stop that", "commandMode": "prompt"}}, Kind.PROMPT),
        ({"attachment": {"type": "queued_command", "prompt": "x", "commandMode": "task-notification"}}, Kind.EVENT),
        ({"attachment": {"type": "task_reminder", "content": []}}, Kind.REMINDER),
        ({"attachment": {"type": "from_the_future"}, "rendered": [{"content": "New"}]}, Kind.SYSTEM),
        ({"attachment": {"type": "prompt_snapshot", "text": "Never sent"}}, None),
        ({"message": {"content": "Skill text"}, "isMeta": True, "sourceToolUseID": "toolu_1"}, Kind.SKILL),
        ({"message": {"content": "[Archive record from Better Compact, not a message]"}}, Kind.PROMPT),
    ],
)
def test_who_is_speaking(tmp_path, fields, kind):
    recorder = recorded()
    recorder.add("attachment" if "attachment" in fields else "user", **fields)
    assert [item.kind for item in items(saved(recorder, tmp_path))] == [kind] * bool(kind)


def test_the_library_takes_the_lines_as_messages():
    lines = recorded("one", "two", "three").entries
    given = copy.deepcopy(lines)
    first, again = (Compactor(window=40_000).prepare(lines, session="s", format="claude-code") for _ in range(2))
    assert first.report.compacted and not again.report.compacted
    assert first.messages == again.messages != lines == given
