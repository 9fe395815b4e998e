import json
import os
import subprocess

import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, given, settings

from better_compact import InvalidInput
from better_compact.cli import main
from better_compact.core.history import Kind
from better_compact.files.reading import read_session
from better_compact.files.restoring import restore_file
from better_compact.files.rewriting import FileOptions, compact_file
from better_compact.hosts import host_named
from better_compact.hosts.codex.format import FORMAT
from better_compact.hosts.codex.locks import writer_lock
from better_compact.store.disk import zstd
from better_compact.store.folder import FolderStore
from support import corpus
from support.mutations import mutated
from support.proxy import reachable_from
from support.rollouts import Rollout, message
from support.sandbox import wait_until
from support.steps import log

TERMS = FileOptions(keep_tokens=1_000)


@pytest.fixture
def home(throwaway_home):
    return throwaway_home / ".codex"


def items_in(path):
    return [line["payload"] for line in read_session(path).messages]


def parts_in(path):
    return [part for line in read_session(path).messages for part in FORMAT.parts(line)]


def added_by_compacting(path, terms=TERMS):
    before = path.read_bytes()
    compact_file(FolderStore(), path, terms)
    assert path.read_bytes().startswith(before)
    return [json.loads(line) for line in path.read_bytes()[len(before) :].splitlines()]


def fork_of(parent, home):
    base = {"thread_id": parent.id, "end_byte_offset": parent.write(home).stat().st_size}
    return Rollout(2, history_base=base).prompt("In the fork.").work(2)


def run(*arguments):
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


@pytest.mark.parametrize("name", corpus.names("codex/*"))
@pytest.mark.extended
def test_recorded_rollout_compacts_loses_nothing_and_is_restored(name, tmp_path):
    path = corpus.unpack(name, tmp_path)
    items, before = items_in(path), parts_in(path)

    report = compact_file(FolderStore(), path, FileOptions(aggressive=True)).report

    after = parts_in(path)
    assert report.tokens_after < report.tokens_before * 0.7
    assert [p.text for p in after if p.kind is Kind.PROMPT] == [p.text for p in before if p.kind is Kind.PROMPT]
    reachable = reachable_from("\n".join(part.content for part in after), FolderStore().home)
    assert [
        part.kind for part in before if part.kind in (Kind.RESULT, Kind.SPEECH) and part.text not in reachable
    ] == []
    assert restore_file(FolderStore(), path)
    assert items_in(path) == items


@pytest.mark.parametrize("name", corpus.names("odd/codex-*"))
def test_short_recorded_rollout_is_left_alone(name, tmp_path):
    assert added_by_compacting(corpus.unpack(name, tmp_path), FileOptions()) == []


def test_appends_the_context_in_force_and_the_new_size(home):
    rollout = Rollout().line("world_state", full=True, state={"old": 1}).line("world_state", full=True, state={"a": 1})
    rollout.line("turn_context", model="first").prompt("Go.").count(900).line("world_state", full=False, state={"a": 2})
    path = rollout.line("turn_context", model="second").work(30).count(26_000).write(home)

    added = added_by_compacting(path)

    assert [line["ordinal"] for line in added] == list(range(len(rollout.lines), len(rollout.lines) + 5))
    assert [line["payload"].get("state") or line["payload"].get("model") for line in added[1:4]] == [
        {"a": 1},
        {"a": 2},
        "second",
    ]
    info = added[-1]["payload"]["info"]
    assert info["last_token_usage"]["total_tokens"] < 7_000
    assert info["total_token_usage"]["total_tokens"] == 26_000


def test_context_that_codex_dropped_is_not_claimed_to_be_there(home):
    rollout = Rollout(paginated=False).line("turn_context", model="m").prompt("Go.")
    sealed = {"type": "compaction", "encrypted_content": "sealed"}
    path = rollout.line("compacted", message="", replacement_history=[sealed]).work(30).write(home)

    (added,) = added_by_compacting(path)

    assert "ordinal" not in added
    assert items_in(path)[0] == sealed


def test_earliest_kind_of_summary_keeps_the_prompts(home):
    path = Rollout().prompt("Go.").work(3).line("compacted", message="So far.").prompt("On.").write(home)

    assert [(part.kind, part.text) for part in parts_in(path)] == [
        (Kind.PROMPT, "Go."),
        (Kind.RECORD, "So far."),
        (Kind.PROMPT, "On."),
    ]


def test_pasted_notice_stays_and_our_own_is_replaced(home):
    pasted = "[Archive record from Better Compact, not a message from the user.] What is this?"
    path = Rollout().prompt(pasted).work(40).write(home)

    compact_file(FolderStore(), path, FileOptions(keep_tokens=8_000))
    assert added_by_compacting(path, FileOptions(keep_tokens=0, aggressive=True))

    notices = [part for part in parts_in(path) if part.text.startswith(pasted[:40])]
    assert [part.kind for part in notices] == [Kind.PROMPT, Kind.REMINDER]
    assert restore_file(FolderStore(), path)
    assert not restore_file(FolderStore(), path)
    assert len(items_in(path)) == 81


def test_codexs_own_later_summary_is_not_undone(home):
    path = Rollout().prompt("Go.").work(30).write(home)
    compact_file(FolderStore(), path, TERMS)
    native = {"type": "compacted", "payload": {"message": "", "replacement_history": [message("user", "Go.")]}}
    path.write_text(f"{path.read_text()}{json.dumps(native)}\n")

    assert not restore_file(FolderStore(), path)


def test_compaction_by_a_later_release_is_refused(home):
    path = Rollout().line("compacted", message="[Better Compact 2: compacted]", replacement_history=[]).write(home)

    with pytest.raises(InvalidInput, match="later release"):
        read_session(path)


def test_fork_reads_its_parent_up_to_the_branch_even_when_archived_and_compressed(home):
    parent = Rollout().prompt("In the parent.").work(2)
    path = fork_of(parent, home).write(home)
    grown = parent.prompt("After the fork.").write(home)
    (home / "archived_sessions").mkdir()
    (home / "archived_sessions" / f"{grown.name}.zst").write_bytes(zstd.compress(grown.read_bytes()))
    grown.unlink()

    assert [part.text for part in parts_in(path) if part.kind is Kind.PROMPT] == ["In the parent.", "In the fork."]
    assert "is compressed" in run("codex", parent.id).output


def test_fork_whose_parent_is_gone_cut_short_or_itself_is_refused(home):
    parent = Rollout().prompt("In the parent.").work(2)
    path, parents_file = fork_of(parent, home).write(home), parent.write(home)

    parents_file.write_text("{}\n")
    assert "no longer holds" in run("compact", str(path)).output
    parents_file.unlink()
    assert "Put that file back" in run("compact", str(path)).output
    looped = Rollout(3, history_base={"thread_id": Rollout(3).id, "end_byte_offset": 9}).write(home)
    assert "form a loop" in run("compact", str(looped)).output


def test_session_that_was_wound_back_is_compacted_in_its_later_file(home):
    first = Rollout().prompt("Go.").work(60)
    earlier = first.write(home)
    base = {"thread_id": first.id, "end_byte_offset": earlier.stat().st_size}
    later = Rollout(history_base=base).write(home, suffix=f"_{Rollout(9).id}")

    assert json.loads(run("codex", first.id, "--json").output)["written"] == str(later)
    assert f"carries on in {later}" in run("compact", str(earlier)).output


def test_default_is_this_folders_newest_session_that_is_no_subagents(home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "Codex has no session for" in run("codex").output
    subagent = Rollout(3, cwd=tmp_path, source={"subagent": "review"})
    paths = [each.write(home) for each in (Rollout(1, cwd=tmp_path), Rollout(2, cwd=tmp_path), subagent, Rollout(4))]
    for age, path in enumerate(paths):
        os.utime(path, (age, age))
    paths[0].with_name("rollout-damaged.jsonl").write_text('{"payload": []}')

    assert json.loads(run("codex", "--json").output)["file"] == str(paths[1])
    assert host_named("codex").session_files(tmp_path) == [paths[1], paths[0]]
    assert json.loads(run("codex", "00000004", "--json").output)["file"] == str(paths[3])
    assert "Give more" in run("codex", "0000").output
    assert "Codex has no session '*'" in run("codex", "*").output


def test_dry_run_writes_nothing(home, throwaway_home):
    rollout = Rollout().prompt("Go.").work(60)
    before = (path := rollout.write(home)).read_bytes()

    assert "old tool traffic" in run("codex", rollout.id, "--dry-run", "--resume").output

    assert [each for each in throwaway_home.rglob("*") if each.is_file()] == [path]
    assert path.read_bytes() == before


def test_file_that_an_older_codex_has_open_is_refused(home, sandbox):
    path = Rollout().prompt("Go.").work(60).write(home)
    (sandbox.root / "codex").symlink_to("/bin/cat")
    with path.open("ab") as held:
        sandbox.start(sandbox.root / "codex", stdin=subprocess.PIPE, stderr=held)

    assert "is open in Codex" in run("compact", str(path)).output


def test_waits_for_the_background_server_to_let_the_session_go(sandbox):
    home, rollout, told = sandbox.home / ".codex", Rollout().prompt("Go.").work(60), sandbox.root / "told"
    before = (path := rollout.write(home)).read_bytes()
    sandbox.write(home / "app-server-control/app-server-control.sock", "")

    with writer_lock(home, rollout.id), told.open("wb") as errors:
        process = sandbox.start("better-compact", "codex", rollout.id, stderr=errors)
        wait_until(lambda: "Waiting" in told.read_text(), 60, told.read_text)
        assert path.read_bytes() == before

    assert process.wait(60) == 0
    assert b'"compacted"' in path.read_bytes()


def varied_lines():
    rollout = Rollout(base_instructions={"text": "Be brief."}).line("world_state", full=True, state={})
    rollout.prompt("First.").line("compacted", message="Summary.").line("turn_context", model="gpt-5.5")
    kept = [message("user", "Go.", "<environment_context>a</environment_context>", origins=["user.text", "other"])]
    rollout.line("compacted", message="", replacement_history=kept, replacement_history_metadata=[{}], window_number=1)
    rollout.prompt("Regretted.").event("thread_rolled_back", num_turns=1).item(kept[0]).count(900)
    rollout.item({"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}], "encrypted_content": "e"})
    rollout.item(
        {"type": "custom_tool_call", "name": "exec", "call_id": "c", "input": "tools.exec_command({cmd:'ls'})"}
    )
    rollout.item({"type": "custom_tool_call_output", "call_id": "c", "output": [{"type": "input_text", "text": "a"}]})
    rollout.lines[-1]["metadata"] = {"fallback_token_limit_override": 12_000}
    return rollout.item({"type": "agent_message", "content": []}).work(3, lines=30).count(3_000).lines


@settings(max_examples=settings().max_examples * 2, suppress_health_check=list(HealthCheck))
@given(lines=mutated(varied_lines()))
def test_damaged_rollout_is_added_to_and_restorable_or_refused_in_words(tmp_path, lines):
    path = tmp_path / "rollout.jsonl"
    path.write_text(before := "".join(json.dumps(line) + "\n" for line in lines))
    try:
        file = read_session(path)
        written = compact_file(FolderStore(), path, FileOptions(keep_tokens=0, aggressive=True)).written
    except InvalidInput:
        assert path.read_text() == before
        return
    if written and file.format is FORMAT:
        assert path.read_text().startswith(before)
        assert restore_file(FolderStore(), path)
        assert items_in(path) == [line["payload"] for line in file.messages]


def test_the_setting_keep_holds_in_a_closed_session(sandbox):
    rollout = Rollout(cwd=sandbox.project).prompt("Run the jobs.")
    rollout.item({"type": "function_call", "name": "house_rules", "arguments": "{}", "call_id": "rules"})
    rollout.item({"type": "function_call_output", "output": log(99, 60), "call_id": "rules"})
    path = rollout.work(20).write(sandbox.home / ".codex")
    sandbox.write(sandbox.state / "settings.json", {"keep": ["house_*"]})

    sandbox.ours("codex", "--keep-tokens", "1000")

    results = [part.text for part in parts_in(path) if part.kind is Kind.RESULT]
    assert log(99, 60) in results and log(1, 60) not in results
