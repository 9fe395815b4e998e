"""`compact FILE` on the session files of pi, versions 1 to 3, and of Oh My Pi."""

import json

import pytest
from hypothesis import HealthCheck, given, settings

from better_compact.core.history import Kind
from better_compact.errors import InvalidInput
from better_compact.files.restoring import restore_file
from better_compact.files.rewriting import FileOptions, compact_file
from better_compact.store import EVERYWHERE
from better_compact.store.folder import FolderStore
from support import corpus
from support.closed import cli, compact, contents, items, output_of, reachable, typed
from support.model_server import in_order
from support.mutations import mutated
from support.pi_family import TASK, Rpc, is_pruned
from support.pi_messages import compaction, session, steps, text, user, written

SMALL = ("--window", "40000")
versions = pytest.mark.parametrize("version", [1, 2, 3])
both_ways = pytest.mark.parametrize("flags", [(), ("--aggressive",)], ids=["pruning", "aggressive"])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "session.jsonl"


def entries_in(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def append(path, entry):
    path.write_text(path.read_text() + json.dumps(entry) + "\n")


def after_a_native_compaction(version, **options):
    dropped, kept = steps("dropped", 2), steps("kept")
    things = [*dropped, *kept, compaction(len(dropped) + 1, version), *steps("later")]
    return session(*things, version=version, **options)


@pytest.mark.parametrize("name", corpus.names("pi/*") + corpus.names("odd/pi-*"))
def test_recorded_session_compacts_both_ways_and_restores(name, tmp_path):
    path = corpus.unpack(name, tmp_path)
    original, before, prompts = path.read_bytes(), items(path), typed(path)
    for flags in ((), ("--aggressive",)):
        report = compact(path, *flags)
        assert report["format"] == "pi"
        assert report["compacted"] or flags or sum(item.tokens for item in before) < 25_000
        assert typed(path) == prompts
    in_view, archive = set(contents(path)), FolderStore().archive
    assert all(item.content in in_view or archive.text(item.ref, EVERYWHERE) == item.content for item in before)
    if path.read_bytes() != original:
        cli("restore", path)
    assert path.read_bytes() == original


@versions
@both_ways
def test_what_pi_had_summarized_stays_out_and_the_rest_stays_within_reach(path, version, flags):
    original = written(after_a_native_compaction(version), path).read_text()

    report = compact(path, *SMALL, *flags)

    assert report["tokens_after"] < report["tokens_before"] / 2
    assert typed(path) == ["Please do kept", "Please do later"]
    assert contents(path, Kind.RECORD)[0] == "What pi remembered"
    within_reach = reachable(path)
    assert all(output_of(f"{name}-{n}") in within_reach for name in ("kept", "later") for n in range(8))
    assert path.read_text().splitlines()[:7] == original.splitlines()[:7]
    cli("restore", path)
    assert path.read_text() == original


@pytest.mark.host
@versions
def test_real_pi_resumes_a_compacted_file(pi, server, sandbox, version):
    path = written(after_a_native_compaction(version, cwd=sandbox.project), sandbox.root / "session.jsonl")
    sandbox.ours("compact", path, *SMALL, "--aggressive")

    pi.prompt("Go on", "--session", path)

    (request,) = server.agent_requests
    assert server.refusals == []
    assert request.tokens < 20_000
    assert all(words in request.text for words in ("What pi remembered", "Please do kept", output_of("later-7")))
    assert "Please do dropped" not in request.text


@pytest.mark.host
@pytest.mark.parametrize("host", ["pi", "omp"], indirect=True)
def test_hosts_own_file_is_compacted_even_while_open_and_resumed_without_the_extension(host, server, sandbox):
    rpc, task = Rpc(host), host.long_task(100_000, step_tokens=6_000)
    rpc.prompt(TASK)
    before, server.script = server.agent_requests[-1], in_order()
    rpc.prompt("Just before")
    sandbox.ours("compact", host.session_files()[-1], "--aggressive")
    rpc.prompt("Just after")
    rpc.close()

    host.prompt("Go on", resume=True)

    after = server.agent_requests[-1]
    assert server.refusals == []
    assert is_pruned(after)
    assert after.tokens < before.tokens / 2
    assert after.tool_names == before.tool_names
    assert all(words in after.text for words in (TASK, task.facts[-1], "Just before", "Just after"))


@both_ways
def test_other_branches_and_labels_keep_their_parents(path, flags):
    main = steps("main", 16)
    label = {"type": "label", "targetId": "e3", "label": "mark"}
    aside = {"type": "message", "message": user("Another way"), "parentId": "e5"}
    back = {"type": "message", "message": user("Back"), "parentId": f"e{len(main) + 1}"}
    written(session(*main, label, aside, back), path)

    assert compact(path, *SMALL, *flags)["compacted"]

    ids = [entry["id"] for entry in entries_in(path)]
    assert len(ids) == len(set(ids))
    assert {"e3", "e5"} <= set(ids)
    assert all(entry.get("parentId") in (None, *ids[:at]) for at, entry in enumerate(entries_in(path)))
    assert typed(path) == ["Please do main", "Back"]
    assert "Another way" in path.read_text()


def test_context_edits_decide_what_is_read_and_are_themselves_pruned(path):
    edit = {"type": "context_edit", "targetId": "e3", "replacement": {"content": [text(output_of("edited"))]}}
    omission = {"type": "context_edit", "targetId": "e1", "replacement": None}
    written(session(*steps("first", 16), edit, omission, user("Then this")), path)

    compact(path, *SMALL)

    assert typed(path) == ["Then this"]
    assert output_of("edited") not in "".join(contents(path))
    assert output_of("edited") in reachable(path)


def test_turns_added_after_a_compaction_survive_restore(path):
    written(session(*steps("first", 16)), path)
    compact(path, *SMALL, "--aggressive")
    later = {"type": "message", "id": "later", "parentId": entries_in(path)[-1]["id"], "message": user("And then")}
    append(path, later)

    cli("restore", path)

    assert typed(path) == ["Please do first", "And then"]
    assert output_of("first-0") in "".join(contents(path))


def compacted_with_notes(path):
    """Gives the entries of the compacted file, and the id of our last note in it."""
    known = {entry["id"] for entry in entries_in(written(session(*steps("first", 16), *steps("second", 2)), path))}
    compact(path, *SMALL, "--aggressive")
    return entries_in(path), [entry["id"] for entry in entries_in(path) if entry["id"] not in known][-1]


def test_a_branch_from_one_of_our_notes_keeps_its_history_after_restore(path):
    _, note = compacted_with_notes(path)
    append(path, {"type": "message", "id": "later", "parentId": note, "message": user("Another way")})

    cli("restore", path)

    assert typed(path)[0] == "Please do first"
    assert typed(path)[-1] == "Another way"
    assert output_of("first-0") in "".join(contents(path))


def test_a_native_compaction_that_starts_at_one_of_our_notes_keeps_its_tail_after_restore(path):
    entries, note = compacted_with_notes(path)
    append(path, {**compaction(0), "firstKeptEntryId": note, "id": "later", "parentId": entries[-1]["id"]})
    tail = contents(path, Kind.CALL)

    cli("restore", path)

    assert tail
    assert contents(path, Kind.CALL) == tail


def nearly_full(cwd="/home/dev/project"):
    *earlier, last = steps("first", 16)
    usage = {**last["usage"], "cacheRead": 68_000, "output": 10, "totalTokens": 68_010}
    return session(*earlier, {**last, "usage": usage}, cwd=cwd)


def test_the_last_usage_shrinks_with_the_context_and_keeps_what_was_billed(path):
    original = written(nearly_full(), path).read_bytes()

    report = compact(path, *SMALL)

    usage = entries_in(path)[-1]["message"]["usage"]
    assert report["tokens_after"] <= usage["totalTokens"] < 50_000
    assert (usage["cacheRead"], usage["output"]) == (68_000, 10)
    cli("restore", path)
    assert path.read_bytes() == original


@pytest.mark.host
def test_real_pi_does_not_summarize_a_full_session_once_it_is_compacted(pi, server, sandbox):
    path = written(nearly_full(sandbox.project), sandbox.root / "session.jsonl")
    sandbox.ours("compact", path, *SMALL)

    pi.prompt("Go on", "--session", path)

    assert len(server.requests) == 1
    assert "compaction" not in [entry["type"] for entry in entries_in(path)]


def test_newer_version_is_refused_and_left_alone(path):
    original = written(session(*steps("first", 16), version=4), path).read_bytes()

    assert "version 4" in cli("compact", path, fails=True).output
    assert path.read_bytes() == original


def test_a_header_that_lost_its_version_is_refused(path):
    header, *entries = after_a_native_compaction(3)
    del header["version"]
    assert "Put `version` back" in cli("compact", written([header, *entries], path), fails=True).output


def varied(version):
    extras = [
        {"type": "custom_message", "customType": "x", "content": output_of("custom", 30), "display": True},
        {"type": "branch_summary", "fromId": "e1", "summary": "Tried another way"},
        {"role": "bashExecution", "command": "ls", "output": output_of("ls", 30), "timestamp": 1},
        {"type": "context_edit", "targetId": "e3", "replacement": {"content": [text(output_of("edited", 30))]}},
    ]
    return session(*steps("a", 2, 30), compaction(2, version), *extras, *steps("b", 2, 30), version=version)


@settings(max_examples=settings().max_examples * 4, suppress_health_check=list(HealthCheck))
@given(entries=mutated(varied(1)) | mutated(varied(3)))
def test_damaged_session_is_compacted_and_restorable_or_refused_in_words(tmp_path_factory, entries):
    folder = tmp_path_factory.mktemp("fuzz")
    path, store = written(entries, folder / "session.jsonl"), FolderStore(folder / "store")
    before = path.read_bytes()
    try:
        if compact_file(store, path, FileOptions(keep_tokens=0, aggressive=True)).written:
            assert restore_file(store, path)
    except InvalidInput:
        pass
    assert path.read_bytes() == before
