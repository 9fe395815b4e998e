import json
import re

import pytest
from hypothesis import given, settings

from better_compact import Compactor, InvalidInput
from better_compact.files.reading import read_session
from better_compact.files.rewriting import FileOptions, compact_file
from better_compact.formats.conversation import Conversation
from better_compact.hosts.opencode.database import sessions_in
from better_compact.hosts.opencode.format import FORMAT
from better_compact.store.folder import FolderStore
from support import corpus
from support.opencode_messages import SESSION, assistant, damaged, export, filler, native_compaction, tool, user
from support.sandbox import invoke


def work(first, stop):
    return [assistant(f"Step {n}.", tool("bash", filler(n, 150), command=f"run {n}")) for n in range(first, stop)]


def after_native_compaction(steps):
    dropped, tail = [user("The first task"), *work(0, 2)], work(2, 5)
    return export([*dropped, *tail, *native_compaction("So far so good.", tail[0]), user("Go on"), *work(5, steps)])


def cli(*arguments):
    result = invoke(*arguments)
    assert result.exit_code == 0, result.output
    return result.stdout


def typed(messages):
    parts = (part for message in messages if message["info"]["role"] == "user" for part in message["parts"])
    return [part for part in parts if part["type"] == "text" and not part.get("synthetic")]


@pytest.mark.parametrize("flags", [(), ("--aggressive",)])
@pytest.mark.parametrize("name", corpus.names("opencode/*"))
def test_recorded_exports_compact_recall_and_restore(name, flags, tmp_path):
    path = corpus.unpack(name, tmp_path)
    original = path.read_bytes()
    before = json.loads(original)["messages"]

    report = json.loads(cli("compact", path, "--json", *flags))

    after = json.loads(path.read_bytes())["messages"]
    assert report["format"] == "opencode" and report["tokens_after"] < report["tokens_before"]
    assert typed(after) == typed(before)
    outputs = {part["id"]: part["state"].get("output") for m in before for part in m["parts"] if "state" in part}
    changed = [p for m in after for p in m["parts"] if "state" in p and p["state"].get("output") != outputs[p["id"]]]
    assert changed or flags
    for part in changed:
        assert (
            Compactor(window=10_000)
            .recall(re.findall(r"recall (bc:\d+)\]", part["state"]["output"])[-1])
            .endswith(outputs[part["id"]])
        )
    cli("restore", path)
    assert path.read_bytes() == original


def test_what_a_native_compaction_dropped_stays_dropped_and_notes_keep_their_order(tmp_path):
    path = tmp_path / "export.json"
    path.write_text(json.dumps(after_native_compaction(60)))
    untouched = read_session(path).stored[:3]
    for target in (30_000, 6_000, 2_000):
        assert "Nothing to compact" not in cli("compact", path, "--target-tokens", target)
        file = read_session(path)
        assert file.stored[:3] == untouched and min(file.live) == 3
        order = [(message["info"]["time"]["created"], message["info"]["id"]) for message in file.stored]
        assert order == sorted(set(order))
        assert json.dumps(file.stored).count('"notice"') == 1


def assert_reads_as_its_export_and_is_never_written(database, export_path, sandbox):
    before = database.read_bytes()

    [path] = sessions_in(database, sandbox.project)

    stored, exported = (Conversation(FORMAT, read_session(each).messages).history for each in (path, export_path))
    assert list(stored.digests()) == list(exported.digests())
    assert SESSION in sandbox.ours("context").stdout
    assert "opencode  Made up" in sandbox.ours("savings", "--window", "30000").stdout
    sandbox.ours("report", path, "--window", "30000", "--output", "report.html")
    for command in (["compact", path], ["compact", path, "--output", "out.json", "--target-tokens", "1500"]):
        refused = sandbox.ours(*command, check=False)
        assert refused.returncode == 1 and "never changed" in refused.stderr
    assert database.read_bytes() == before
    assert sessions_in(database, sandbox.home) == sessions_in(export_path, sandbox.project) == []
    assert sessions_in(sandbox.root / "absent.db", sandbox.project) == [] and not (sandbox.root / "absent.db").exists()


def test_old_steps_are_folded_before_the_newest_result_is_shortened(tmp_path):
    path = tmp_path / "export.json"
    path.write_text(json.dumps(after_native_compaction(40)))
    report = compact_file(FolderStore(tmp_path / "store"), path, FileOptions(target_tokens=4_000)).report
    assert report.tokens_after <= 4_000 and "oversized content" not in report.stages


@pytest.mark.host
def test_opencode_imports_a_compacted_export_and_goes_on(opencode, server, sandbox):
    document = after_native_compaction(40)
    document["messages"][-1]["info"]["tokens"] |= {"total": 199_000}
    path = sandbox.write(sandbox.project / "export.json", document)
    sandbox.ours("compact", path, "--target-tokens", "4000")
    notes = [m["parts"][0]["text"] for m in read_session(path).messages if m["parts"][0].get("synthetic")]

    opencode.run("import", path)
    assert_reads_as_its_export_and_is_never_written(opencode.database, path, sandbox)
    opencode.prompt("Continue", "--session", SESSION)

    [request] = server.agent_requests
    assert (server.refusals, server.summary_requests) == ([], [])
    assert len(notes) > 1 and [text for text in request.user_texts if text in notes] == notes
    assert "So far so good." in request.text and filler(39, 150) in request.text
    assert "The first task" not in request.text and filler(2, 150) not in request.text


_tail = work(1, 3)
SAMPLE = export([*work(0, 1), *_tail, *native_compaction("S", _tail[0]), user("Go"), *work(3, 5)])
SAMPLE["info"]["revert"] = {"messageID": "msg_gone"}
SAMPLE["messages"][-1]["info"]["tokens"]["input"] = 20_000


@settings(max_examples=100)
@given(damaged(SAMPLE))
def test_a_damaged_export_is_compacted_or_refused_untouched(tmp_path_factory, document):
    folder = tmp_path_factory.mktemp("export")
    path, text = folder / "export.json", json.dumps(document)
    path.write_text(text)
    try:
        done = compact_file(FolderStore(folder / "store"), path, FileOptions(window=50_000, target_tokens=3_000))
    except InvalidInput:
        assert path.read_text() == text
    else:
        assert done.report.compacted == (path.read_text() != text)
        read_session(path)
