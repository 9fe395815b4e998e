"""Any file at all is compacted and comes back, or is refused with its cause and left alone."""

import json
import os
import resource
import subprocess
import sys
import traceback

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from better_compact.demo.recorder import Call
from better_compact.errors import InvalidInput
from better_compact.files.reading import MAX_NESTING
from better_compact.files.restoring import restore_file
from better_compact.files.rewriting import FileOptions, compact_file
from better_compact.files.source import MAX_BYTES, MAX_LINES
from better_compact.store.folder import FolderStore
from support.closed import cli, compact, output_of, recorded, run_call, saved, work

JUNK = st.sampled_from([None, True, 0, -1, 1e300, 10**30, "", " ", "text", "\ud83d", "user", "assistant", [], {}, [{}]])
FUZZ = settings(suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow])


def claude_lines():
    recorder = work(recorded(), "old", 1, 5)
    kept, ended, recorder.leaf = [recorder.leaf], recorder.leaf, None
    line = recorder.add("system", subtype="compact_boundary", logicalParentUuid=ended)
    summary = recorder.add("user", isCompactSummary=True, message={"role": "user", "content": "So far"})
    line["compactMetadata"] = {"preservedMessages": {"anchorUuid": summary["uuid"], "uuids": kept}}
    for _ in range(2):
        recorder.add("attachment", attachment={"type": "task_reminder", "content": []})
        recorder.add("attachment", attachment={"type": "file"}, rendered=[{"content": output_of("file", 30)}])
        recorder.add("system", subtype="local_command", content="<local-command-stdout>x</local-command-stdout>")
    recorder.reply("Both", run_call("a", 40), run_call("b", 40))
    recorder.entries.append({"type": "last-prompt", "leafUuid": recorder.leaf})
    return work(recorder, "new", 2, 40).entries


def wire_lines():
    calls = ({"id": f"c{at}", "type": "function", "function": {"name": "sh", "arguments": "{}"}} for at in range(4))
    steps = (
        ({"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": call["id"], "content": text})
        for call in calls
        for text in [output_of(call["id"], 40)]
    )
    return [{"role": "user", "content": [{"type": "text", "text": "Go"}]}, *(each for step in steps for each in step)]


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def survives(path, original, aggressive):
    path.write_bytes(original)
    store = FolderStore(path.parent / os.urandom(4).hex())
    try:
        for _ in range(2):
            compact_file(store, path, FileOptions(window=4_000, aggressive=aggressive))
    except InvalidInput as error:
        # Only reading may blame the file. A crash anywhere else is ours, and fails the test.
        frames = traceback.extract_tb(error.__cause__ and error.__cause__.__traceback__)
        assert not [frame for frame in frames if "ladder" in frame.filename or "planning" in frame.filename]
        assert path.read_bytes() == original
        return
    restore_file(store, path)
    assert path.read_bytes() == original


@FUZZ
@given(data=st.data(), aggressive=st.booleans())
@pytest.mark.parametrize("make", [claude_lines, wire_lines])
def test_fields_that_are_missing_swapped_or_of_any_type(tmp_path, make, data, aggressive):
    lines = json.loads(json.dumps(make()))
    chance = data.draw(st.randoms(use_true_random=True))
    for _ in range(data.draw(st.integers(1, 4))):
        holder, key = chance.choice(spots := list(places(lines)))
        alike = [other[name] for other, name in spots if name == key]
        match chance.randrange(3):
            case 0:
                del holder[key]
            case 1:
                holder[key] = json.loads(json.dumps(chance.choice(alike)))
            case 2:
                holder[key] = json.loads(json.dumps(data.draw(JUNK)))
    survives(tmp_path / "s.jsonl", "".join(f"{json.dumps(line)}\n" for line in lines).encode(), aggressive)


def test_a_line_whose_uuid_is_a_list_does_not_hinder_a_restore(tmp_path):
    lines = [*claude_lines(), {"type": "user", "uuid": []}]
    survives(tmp_path / "s.jsonl", "".join(f"{json.dumps(line)}\n" for line in lines).encode(), aggressive=False)


@FUZZ
@given(data=st.data(), aggressive=st.booleans())
@pytest.mark.parametrize("layout", ["lines", "document"])
def test_bytes_that_are_cut_or_overwritten(tmp_path, layout, data, aggressive):
    text = "\n".join(map(json.dumps, claude_lines())) if layout == "lines" else json.dumps(wire_lines(), indent=1)
    damaged, chance = bytearray(text.encode()), data.draw(st.randoms(use_true_random=True))
    for _ in range(data.draw(st.integers(1, 3))):
        at = chance.randrange(len(damaged) + 1)
        damaged[at : at + chance.choice([0, 1, 40, 900])] = data.draw(st.binary(max_size=4))
    survives(tmp_path / "s.jsonl", bytes(damaged), aggressive)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"Some notes\n", "is not a session file"),
        (b'{"name": "package"}', "is not a session file"),
        (b'[\n {"role": "user",\n', "is not valid JSON"),
        (b'[{"role": "user", "content": "caf\xe9"}]', "is not UTF-8"),
        ('[{"role": "user", "content": "hi"}]'.encode("utf-16"), "UTF-16"),
        (b'[{"role": "user", "content": 5}]', "Message 0"),
    ],
)
def test_a_refusal_names_its_cause(tmp_path, content, cause):
    (path := tmp_path / "file").write_bytes(content)
    assert cause in cli("compact", path, fails=True).output


def test_what_is_no_file_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, cause in (("pipe", "is not a file"), (".", "is not a file"), ("absent", "No such file")):
        assert cause in cli("compact", tmp_path / name, fails=True).output


def test_a_file_of_only_bookkeeping_has_nothing_to_compact(tmp_path):
    (path := tmp_path / "s.jsonl").write_text('{"type": "summary", "summary": "A title", "leafUuid": "x"}\n')
    assert not compact(path)["compacted"]


def capped(path):
    """With 600 MB of address space and a minute of processor time."""

    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (600 << 20, 600 << 20))
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))

    command = [sys.executable, "-m", "better_compact", "compact", path, "--aggressive"]
    return subprocess.run(command, preexec_fn=cap, capture_output=True, text=True)


def nested(path, depth):
    recorder = recorded()
    recorder.reply("", Call("Deep", {"value": "DEEP"}, output_of("deep")))
    data = work(recorder, "one", 20).data()
    path.write_bytes(data.replace(b'"DEEP"', b"[" * depth + b'"x"' + b"]" * depth))


def many_steps(path):
    recorder = recorded()
    for step in range(6_000):
        recorder.reply("", run_call(f"s{step}", 3))
    path.write_bytes(recorder.data())


def many_boundaries(path):
    recorder = recorded()
    for _ in range(10_000):
        ended, recorder.leaf = recorder.leaf, None
        recorder.add("system", subtype="compact_boundary", logicalParentUuid=ended)
    path.write_bytes(work(recorder, "one", 20).data())


def one_huge_line(path):
    recorder = recorded()
    recorder.reply("", Call("Bash", {"command": "cat blob"}, "x" * 30_000_000))
    path.write_bytes(work(recorder, "one", 2).data())


def too_large(path):
    path.write_bytes(b"{}\n")
    os.truncate(path, MAX_BYTES + 1)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a cap on memory")
@pytest.mark.parametrize(
    ("make", "refusal"),
    [
        pytest.param(lambda path: nested(path, MAX_NESTING), "", id="nested to the limit"),
        pytest.param(many_steps, "", id="many steps"),
        pytest.param(many_boundaries, "", id="many boundaries"),
        pytest.param(one_huge_line, "", id="one huge line"),
        pytest.param(lambda path: nested(path, 1_000_000), "too deeply", id="nested too deeply"),
        pytest.param(too_large, "larger than the limit", id="too large"),
        pytest.param(lambda path: path.write_bytes(b"{}\n" * (MAX_LINES + 1)), "more than the limit", id="too long"),
    ],
)
@pytest.mark.extended
def test_limits_hold_under_a_cap_on_memory_and_time(tmp_path, make, refusal):
    make(path := saved(recorded("one"), tmp_path))
    size, result = path.stat().st_size, capped(path)
    assert (result.returncode, path.stat().st_size == size) == (bool(refusal), bool(refusal)), result.stderr
    assert refusal in result.stderr and "Traceback" not in result.stderr
