"""Compacting a closed Claude Code file, and undoing it."""

import json
import stat

import pytest

from better_compact.core.history import Kind
from better_compact.core.markup import NOTICE_OPENING
from better_compact.core.refs import REF
from better_compact.demo.recorder import Call
from better_compact.files.reading import read_session
from better_compact.store import EVERYWHERE
from better_compact.store.backups import Backups
from better_compact.store.folder import FolderStore
from support.closed import (
    SESSION,
    carry_on,
    cli,
    compact,
    contents,
    items,
    output_of,
    reachable,
    recorded,
    run_call,
    saved,
    typed,
    work,
)

MODES = pytest.mark.parametrize("flags", [(), ("--aggressive",)], ids=["default", "aggressive"])
NAMES = ("one", "two", "three", "four")


@pytest.fixture
def path(tmp_path):
    return saved(recorded(*NAMES), tmp_path)


def entries(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def with_opening(tmp_path, add):
    recorder = recorded("zero")
    add(recorder)
    return saved(work(work(recorder, "one"), "two", 14), tmp_path)


@MODES
def test_typed_words_and_the_tail_stay_and_the_rest_can_be_recalled(path, flags):
    before = items(path)
    report = compact(path, *flags)
    assert report["tokens_after"] < 0.6 * report["tokens_before"]
    assert typed(path) == [f"Please do {name}" for name in NAMES]
    assert contents(path)[-25:] == [item.content for item in before[-25:]]
    within_reach = reachable(path)
    assert all(item.body.content in within_reach for item in before)


def test_by_default_every_message_stays_and_only_changed_lines_differ(path):
    old = path.read_bytes().splitlines()
    compact(path)
    new = {json.loads(line)["uuid"]: line for line in path.read_bytes().splitlines()}
    live = {entry["uuid"] for entry in read_session(path).messages}
    assert live == set(new) and len(new) == len(old) + 1
    for line in old:
        entry = json.loads(line)
        assert (new[entry["uuid"]] == line) == (json.loads(new[entry["uuid"]]) == entry)


def test_aggressive_appends_a_native_boundary(path):
    old = path.read_bytes()
    compact(path, "--aggressive")
    boundary, summary, *rest = read_session(path).messages
    assert path.read_bytes().startswith(old)
    assert (boundary["subtype"], boundary["parentUuid"]) == ("compact_boundary", None)
    assert boundary["logicalParentUuid"] == json.loads(old.splitlines()[-1])["uuid"]
    # Auto mode's classifier reads a summary and no hidden line, and the notice quotes files.
    (notice,) = (line for line in rest if NOTICE_OPENING in str(line.get("message")))
    assert summary["isCompactSummary"] and NOTICE_OPENING not in summary["message"]["content"]
    assert notice["isMeta"] and FolderStore().archive.folder.name in notice["message"]["content"]
    assert entries(path)[-1]["leafUuid"] == rest[-1]["uuid"]
    assert contents(path, Kind.RECORD)


@MODES
@pytest.mark.parametrize("then", [(), ("--aggressive",)], ids=["default", "aggressive"])
def test_a_second_compaction_straight_after_keeps_the_records_tail_and_refs(path, flags, then):
    before = items(path)
    compact(path, *flags)
    records, tail, refs = contents(path, Kind.RECORD), contents(path)[-25:], REF.findall("\n".join(contents(path)))
    compact(path, *then)
    assert set(records) <= set(contents(path, Kind.RECORD))
    assert contents(path)[-25:] == tail
    assert typed(path) == [f"Please do {name}" for name in NAMES]
    within_reach = reachable(path)
    assert all(ref in within_reach for ref in refs)
    assert all(item.body.content in within_reach for item in before)


@MODES
def test_later_compactions_leave_one_notice_and_no_stub_of_a_stub(path, flags):
    compact(path, *flags)
    for name in ("five", "six"):
        carry_on(path, name, steps=14)
        assert compact(path)["compacted"]
    assert sum("plain-text transcript" in text for text in contents(path)) == 1
    stubs = [item.body.text for item in items(path) if item.body.text.startswith("[archived")]
    assert stubs and not any(
        "[archived" in FolderStore().archive.text(REF.findall(stub)[0], EVERYWHERE) for stub in stubs
    )


def test_a_detailed_stub_keeps_its_ref_through_a_deeper_compaction(path):
    compact(path, "--target-tokens", 60_000)
    stubs = [item.body.text for item in items(path) if item.body.text.startswith("[archived")]
    assert compact(path)["compacted"]
    assert any("\n" in stub for stub in stubs) and set(stubs) <= {item.body.text for item in items(path)}


@MODES
def test_the_meter_is_corrected_and_older_usage_stays_true(path, flags):
    def usages():
        found = {}
        for entry in entries(path):
            if entry["type"] == "assistant":
                found.setdefault(entry["message"]["id"], entry["message"]["usage"])
        return found

    true = usages()
    last = list(true)[-1]
    report = compact(path, *flags)
    usage = read_session(path).messages[-1]["message"]["usage"]
    assert sum(usage[key] for key in usage if key.endswith("input_tokens")) == report["tokens_after"]
    assert usage["iterations"] == []
    assert usages() | {last: true[last]} == true
    carry_on(path, "five", steps=14)
    compact(path, *flags)
    assert true.items() <= usages().items()


def test_an_absurd_recorded_usage_does_not_reach_the_meter(tmp_path):
    recorder = recorded(*NAMES)
    for entry in recorder.entries:
        if entry["type"] == "assistant":
            entry["message"]["usage"] = {"input_tokens": 960_000, "iterations": [{"input_tokens": 960_000}]}
    assert compact(saved(recorder, tmp_path))["tokens_after"] < 80_000


def test_a_pruned_read_leaves_no_copy_for_the_host_to_trust_and_a_short_write_stays_whole(tmp_path):
    def add(recorder):
        read = Call("Read", {"file_path": "/a.py"}, output_of("read", 900))
        recorder.reply("", read, Call("Write", {"file_path": "/b.py", "content": output_of("written", 9)}, "Done"))
        for entry in recorder.entries[-2:]:
            entry["toolUseResult"] = {"file": "read's" if "read line" in json.dumps(entry) else "written"}

    path = with_opening(tmp_path, add)
    compact(path)
    assert b"read's" not in path.read_bytes() and path.read_bytes().count(b"toolUseResult") == 1
    assert {"file_path": "/b.py", "content": output_of("written", 9)} in [item.part.arguments for item in items(path)]


def test_a_large_call_leaves_whole_with_its_step_and_every_line_keeps_its_place(tmp_path):
    def add(recorder):
        script = Call("Bash", {"command": f"psql <<SQL\n{output_of('script', 300)}\nSQL"}, "DROP TABLE")
        recorder.reply("Migrating now", script, run_call("beside"))

    path = with_opening(tmp_path, add)
    original, uuids = path.read_bytes(), [entry["uuid"] for entry in entries(path)]
    compact(path)
    (record,) = contents(path, Kind.RECORD)
    assert "Migrating now" in record and "psql" in record and "script line 150" not in "\n".join(contents(path))
    assert "script line 150" in reachable(path) and "Step 0 of zero" in contents(path, Kind.SPEECH)
    assert [entry["uuid"] for entry in entries(path) if entry["uuid"] in uuids] == uuids
    cli("restore", path)
    assert path.read_bytes() == original


@pytest.mark.parametrize("is_rendered", [True, False])
def test_an_attachment_loses_both_its_rendering_and_its_payload(tmp_path, is_rendered):
    text = output_of("mentioned")
    rendering = {"rendered": [{"content": text}]} if is_rendered else {}
    payload = {"type": "file", "filename": "/n.txt", "content": {"file": {"content": text}}}
    path = with_opening(tmp_path, lambda recorder: recorder.add("attachment", attachment=payload, **rendering))
    compact(path)
    assert b"mentioned line 100" not in path.read_bytes()
    assert text in reachable(path)


@MODES
def test_loaded_tools_queued_prompts_and_standing_instructions_stay(tmp_path, flags):
    def add(recorder):
        recorder.reply("", Call("ToolSearch", {"query": "x"}, [{"type": "tool_reference", "tool_name": "Wanted"}] * 40))
        recorder.add("attachment", attachment={"type": "queued_command", "prompt": "No, use tabs"})
        recorder.add("attachment", attachment={"type": "nested_memory"}, rendered=[{"content": output_of("rule")}])
        recorder.add("attachment", attachment={"type": "deferred_tools_record", "entries": ["Recorded"]})

    path = with_opening(tmp_path, add)
    assert compact(path, *flags)["compacted"]
    live = json.dumps(read_session(path).messages)
    assert all(text in live for text in ("tool_reference", "No, use tabs", "rule line 199", "Recorded"))


@MODES
def test_a_model_that_binds_thinking_loses_all_of_it(tmp_path, flags):
    path = saved(recorded(*NAMES, model="claude-opus-5-6"), tmp_path)
    compact(path, *flags)
    assert contents(path, Kind.REASONING) == []


@MODES
def test_a_compaction_reaches_into_what_a_boundary_preserved(tmp_path, flags):
    recorder = recorded(*NAMES)
    kept, ended, recorder.leaf = [entry["uuid"] for entry in recorder.entries], recorder.leaf, None
    line = recorder.add("system", subtype="compact_boundary", logicalParentUuid=ended)
    summary = recorder.add("user", isCompactSummary=True, message={"role": "user", "content": "So far"})
    line["compactMetadata"] = {"preservedMessages": {"anchorUuid": summary["uuid"], "uuids": kept}}
    path = saved(recorder, tmp_path)
    assert compact(path, *flags)["compacted"]
    assert "So far" in contents(path) and len(typed(path)) == 4
    cli("restore", path)
    assert path.read_bytes() == recorder.data()


@MODES
def test_odd_bytes_come_back_as_they_were(path, flags):
    lines = path.read_bytes().splitlines(keepends=True)
    lines[0] = lines[0].replace(b'"Please do', b'  "Half \\ud83d \xff \\u00e9 \xe2\x80\xa8 do')
    lines[4] = lines[4].replace(b"one-0 line 3 ", b"cut \\ud83d ")
    odd = [lines[0], b"not json\n", b"\n", b"[1]\n", b'{"type": "novel", "n": 1.0e2}\r\n']
    torn = b'{"type":"user","uuid":"torn","mess'
    original = b"".join([*odd, *lines[1:], torn])
    path.write_bytes(original)
    path.chmod(0o640)
    assert compact(path, *flags)["warnings"] == ["Line 2 and 2 more could not be read as JSON, and will stay."]
    assert path.read_bytes().startswith(b"".join(odd)) and torn in path.read_bytes().splitlines()
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    assert "cut \ud83d " in reachable(path)
    cli("restore", SESSION)
    assert path.read_bytes() == original


@MODES
def test_lines_of_an_odd_shape_stay_and_the_rest_is_compacted(path, flags):
    lines = entries(path)
    lines[2]["message"]["content"] = [{"type": "text", "text": None}]
    lines[6]["message"], lines[8]["message"]["content"] = None, ["bare"]
    lines.insert(9, {"type": "attachment", "uuid": "odd", "attachment": {}})
    path.write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    assert compact(path, *flags)["compacted"]
    assert len(typed(path)) == 4 and all(lines[at] in entries(path) for at in (2, 6, 8, 9))


def test_torn_lines_that_would_join_into_json_stay_unreadable(path):
    before = contents(path)
    path.write_bytes(b'{"a":[1\n2]}\n{},0,{}\n' + path.read_bytes())
    assert contents(path) == before and read_session(path).source.unreadable == [1, 2, 3]


@MODES
@pytest.mark.parametrize(
    "resaved",
    [lambda data: b"\xef\xbb\xbf" + data, lambda data: data.replace(b"\n", b"\r\n"), bytes.rstrip],
    ids=["bom", "crlf", "no last newline"],
)
def test_a_resaved_file_gives_the_same_result(path, flags, resaved):
    clean = compact(path, "--dry-run", *flags)["tokens_after"]
    path.write_bytes(original := resaved(path.read_bytes()))
    assert compact(path, *flags)["tokens_after"] == clean
    cli("restore", path)
    assert path.read_bytes() == original


@pytest.mark.parametrize("modes", ["d", "a", "dd", "da", "ad", "aa", "ada"])
def test_restore_undoes_every_compaction_and_keeps_every_later_turn(path, tmp_path, modes):
    original, never_compacted = path.read_bytes(), saved(recorded(*NAMES), tmp_path / "twin")
    for number, mode in enumerate(modes):
        assert compact(path, *["--aggressive"] * (mode == "a"))["compacted"]
        for each in (path, never_compacted):
            carry_on(each, f"later{number}", steps=14)
    assert "Restored" in cli("restore", SESSION[:8]).output
    assert path.read_bytes().startswith(original)
    assert path.read_bytes() == never_compacted.read_bytes()
    assert "no compaction to undo" in cli("restore", path).output


@MODES
def test_restore_keeps_later_turns_when_the_host_removed_a_line_meanwhile(path, flags):
    before = contents(path)
    path.write_bytes(b'{"type":"mode"}\n' + path.read_bytes())
    compact(path, *flags)
    path.write_bytes(path.read_bytes().partition(b"\n")[2])
    carry_on(path, "five")
    cli("restore", path)
    assert contents(path)[: len(before)] == before and typed(path)[-1] == "Please do five"


def test_a_file_that_was_replaced_is_not_mixed_with_the_old_backup(path):
    compact(path)
    path.write_bytes(other := recorded("five", "six", "seven").data())
    assert "older backup" in compact(path)["warnings"][0]
    cli("restore", path)
    assert path.read_bytes() == other


def test_a_boundary_is_undone_even_with_no_backup(path, tmp_path):
    compact(path, "--aggressive", "--output", copy := tmp_path / "copy.jsonl")
    for each in (path, copy):
        carry_on(each, "five")
    cli("restore", copy)
    assert copy.read_bytes() == path.read_bytes()


def test_a_compacted_copy_with_no_backup_is_not_called_uncompacted(path, tmp_path):
    assert "no compaction to undo" in cli("restore", path).output
    compact(path, "--output", copy := tmp_path / "copy.jsonl")
    assert "holds no backup" in cli("restore", copy, fails=True).output


def test_a_moved_file_finds_its_backup(path, tmp_path):
    original = path.read_bytes()
    compact(path)
    cli("restore", moved := path.rename(tmp_path / "moved.jsonl"))
    assert moved.read_bytes() == original


def test_a_link_stays_a_link(path, tmp_path):
    (link := tmp_path / "link.jsonl").symlink_to(path)
    compact(link)
    assert link.is_symlink() and b"[archived" in path.read_bytes()


def test_the_store_knows_each_file_and_keeps_one_private_backup(path, tmp_path):
    for name in ("five", "six"):
        compact(path)
        carry_on(path, name, steps=14)
    compact(path, "--output", copy := tmp_path / "copy.jsonl")
    store = FolderStore()
    record = store.sessions.get(SESSION)
    assert (record.source, record.copies) == (str(path), (str(copy),))
    assert len(list(Backups(store.home).folder_of(SESSION).glob("*.zst"))) == 1
    assert all(not each.stat().st_mode & 0o077 for each in [store.home, *store.home.rglob("*")])


@pytest.mark.parametrize("command", ["restore", "compact"])
def test_a_damaged_backup_is_named_and_nothing_changes(path, command):
    backup = Backups(FolderStore().home).path_of(SESSION, path)
    compact(path)
    carry_on(path, "five", steps=14)
    backup.write_bytes(backup.read_bytes()[:-50])
    data = path.read_bytes()
    assert f"{backup} is damaged" in cli(command, path, fails=True).output
    assert path.read_bytes() == data


def test_a_mark_from_a_later_release_is_refused(path):
    compact(path)
    path.write_bytes(path.read_bytes().replace(b'"betterCompact":{"version":1', b'"betterCompact":{"version":2'))
    assert "later release" in cli("compact", path, fails=True).output


def test_a_file_that_would_not_read_back_is_never_written(path, monkeypatch):
    original = path.read_bytes()
    file_type = type(read_session(path))
    compacted = file_type.compacted
    monkeypatch.setattr(file_type, "compacted", lambda *given, **named: compacted(*given, **named)[1:])
    assert "did not read back" in cli("compact", path, fails=True).output
    assert path.read_bytes() == original


def test_one_long_result_at_the_end_is_cut_to_fit_a_hard_target(tmp_path):
    recorder = recorded("one")
    recorder.reply("", run_call("huge", 9_000))
    path = saved(recorder, tmp_path)
    assert compact(path, "--target-tokens", 30_000)["tokens_after"] <= 30_000
    assert output_of("huge", 9_000) in reachable(path)
