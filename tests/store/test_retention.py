"""A copy goes after its original, an only copy goes when it is named, and a leaked key can be found and erased."""

import base64
import json
import os
import shutil
import threading
import time

import pytest

from better_compact import Compactor, fit
from better_compact.core.host_state import HostState
from better_compact.engine.session import Session
from better_compact.formats.detection import format_named
from better_compact.hosts import retention
from better_compact.hosts.retention import DAY
from better_compact.store import key_of, open_store
from better_compact.store.folder import FolderStore
from support.agent import Agent
from support.dialects import AnthropicDialect
from support.postgres import PASSWORD, empty_server
from support.proxy import Talk
from support.recorded import record, run, snapshot
from support.side_model import shaped
from support.steps import Prompt, Step, chores, log, shell

KEY = 'sk-dummy/"é"-0123456789abcdef'


@pytest.fixture
def home(throwaway_home):
    return throwaway_home / ".better-compact"


def stored():
    return sorted(record.id for record in FolderStore().sessions.all())


def hosted(home, session, seed=0):
    """A live session that was cut, whose host keeps its raw history in a file."""
    file = home.parent / f".pi/agent/sessions/project/{session}.jsonl"
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("{}\n")
    live = Session(FolderStore(), session, format_named("anthropic"), source=str(file))
    live.conversation.update(Talk(AnthropicDialect, f"Run {session}.", seed=seed).work(12).history)
    assert live.prepare(HostState(window=6_000)).plan
    return file


def expire_after(days):
    now = time.time()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "time", lambda: now + days * DAY)
        retention.expire(FolderStore())


def test_a_copy_goes_a_week_after_its_file_however_long_it_was_unused(home):
    hosted(home, "kept")
    hosted(home, "deleted", 1).unlink()
    for path in snapshot(home):
        os.utime(path, (1e9, 1e9))
    expire_after(0)
    # Other sessions go on changing the folder's date.
    os.utime(home.parent / ".pi/agent/sessions/project", (time.time() + 6 * DAY,) * 2)
    expire_after(6)
    assert stored() == ["deleted", "kept"]
    expire_after(8)
    assert stored() == ["kept"]
    assert not [path for path in snapshot(home) if key_of("deleted") in str(path)]


def test_a_file_that_comes_back_or_was_moved_by_its_host_keeps_its_archive(home):
    trashed, moved = hosted(home, "trashed"), hosted(home, "moved", 1)
    trashed.unlink()
    moved.rename(moved.parent.parent / f"{moved.name}.zst")
    expire_after(0)
    trashed.write_text("{}\n")
    expire_after(30)
    assert stored() == ["moved", "trashed"]


@pytest.mark.parametrize("is_made_anew", [False, True])
def test_a_file_is_not_deleted_when_its_hosts_folder_was_moved_or_unmounted(home, is_made_anew):
    file = hosted(home, "away")
    (home.parent / ".pi").rename(home.parent / "elsewhere")
    if is_made_anew:
        file.parent.mkdir(parents=True)
    expire_after(30)
    assert " only copy " in run("gc", "--older-than", 0, "--untracked")
    assert stored() == ["away"]


def test_a_copy_goes_with_its_projects_folder(home):
    shutil.rmtree(hosted(home, "deleted").parent)
    expire_after(8)
    assert stored() == []


def test_a_session_that_goes_on_in_another_place_is_followed_there(home, tmp_path):
    moved = hosted(home, "moved").rename(tmp_path / "moved.jsonl")
    live = Session(FolderStore(), "moved", format_named("anthropic"), source=str(moved))
    live.conversation.update(Talk(AnthropicDialect, "Run moved.").work(12).history)
    assert not live.prepare(HostState(window=6_000)).report.compacted
    expire_after(30)
    assert stored() == ["moved"]
    moved.unlink()
    expire_after(30)
    assert stored() == []


def test_a_later_cut_does_not_forget_a_compacted_copy_that_was_moved(home, tmp_path):
    file, sessions = hosted(home, "main"), FolderStore().sessions
    sessions.put(sessions.get("main").held_by(str(tmp_path / "output.jsonl")).held_by(str(file)))
    assert sessions.get("main").files == [str(file), str(tmp_path / "output.jsonl")]


def test_what_a_fork_still_needs_stays_until_the_fork_is_deleted_too(home):
    file = hosted(home, "parent")
    fork = file.rename(file.with_name("fork.jsonl"))
    fork.write_text(FolderStore().archive.transcript_path(key_of("parent")).read_text())
    expire_after(8)
    assert stored() == ["parent"]
    fork.unlink()
    expire_after(10)
    assert stored() == []


def test_older_than_frees_a_copy_at_once_if_it_is_old_enough(home):
    hosted(home, "old").unlink()
    for path in snapshot(home):
        os.utime(path, (1e9, 1e9))
    hosted(home, "recent", 1).unlink()
    run("gc", "--older-than", 30)
    assert stored() == ["recent"]


def test_an_only_copy_goes_neither_by_itself_nor_by_age(home):
    folder = home.parent / ".claude/projects/project"
    folder.mkdir(parents=True)
    run("compact", file := record(folder / "rewritten.json", [Prompt("Go."), *chores(12)]), "--window", 10_000)
    file.unlink()
    fit(Talk(AnthropicDialect, seed=1).work(12).history, 3_000)
    # This caller keeps what it is given, in place of its history.
    compactor, talk = Compactor(window=6_000), Talk(AnthropicDialect, seed=2).work(12)
    talk.history = compactor.prepare(talk.history, "fed-back").messages
    compactor.prepare(talk.work(1).history, "fed-back")
    before = stored()
    expire_after(400)
    assert run("gc", "--older-than", 0, "--untracked").count(" only copy ") == 3
    assert stored() == before


@pytest.fixture(params=["folder", "postgres"])
def place(request, home):
    """The keywords of a `Compactor`, the flags of a command, and a way to read all that is stored."""
    if request.param == "folder":
        return {}, [], lambda: repr(list(snapshot(home).values()))
    server = empty_server()
    return {"store": server.url}, ["--store", server.url], lambda: repr(server.dump())


def worked(session, *outputs, seed=0, **options):
    agent = Agent(None, preset="light", **options)
    agent.session = session
    steps = [Step([shell("env", f"{log(seed, 40)}\n{output}\n{log(seed, 40)}")]) for output in outputs]
    agent.play([Prompt(f"Task {session}."), *steps, *chores(12, start=seed)])
    return agent


def test_a_leaked_key_is_erased_from_every_session_that_holds_it_after_asking(place):
    options, flags, everything = place
    parent = worked("parent", KEY, **options)
    parent.session = "fork"
    parent.play([Prompt("Go on."), *chores(4, start=30)])
    worked("in-json", json.dumps({"key": KEY}), seed=50, **options)
    worked("encoded", base64.b64encode(f"user:{KEY}".encode()).decode(), seed=70, **options)
    worked("clean", "sk-dummy", seed=90, **options)
    before = everything()
    assert "in 4 archives" in run("gc", "--erase-text", KEY, "--dry-run", *flags)
    assert "for good?" in run("gc", "--erase-text", KEY, *flags, input="n\n", code=1)
    assert everything() == before
    said = run("gc", "--erase-text", "-", *flags, input=f"{KEY}\r\ny\n")
    assert "Erased." in said and "0123456789abcdef" not in said + everything()
    assert [record.id for record in open_store(url=options.get("store")).sessions.all()] == ["clean"]
    assert "No session" in run("gc", "--erase-text", KEY, *flags)


def test_a_key_is_found_where_only_a_backup_holds_it(tmp_path, home):
    file = record(tmp_path / "session.json", [Prompt("Go."), *chores(12)])
    file.write_text(json.dumps({"notes": KEY, **json.loads(file.read_text())}))
    run("compact", file, "--window", 10_000)
    left_by_a_kill = file.with_name(f".{file.name}.0123456789ab.tmp")
    left_by_a_kill.write_bytes(file.read_bytes())
    run("gc", "--erase-text", KEY, "--yes")
    assert not list(home.glob("*/*")) and not left_by_a_kill.exists()


@pytest.mark.parametrize("text", ["", "   \n ", "sk"])
def test_a_text_that_would_match_everything_is_refused(text):
    worked("main")
    assert "Nothing was removed" in run("gc", "--erase-text", text, "--yes", code=1)


@pytest.mark.parametrize("is_piped", [True, False])
def test_a_key_of_several_lines_is_neither_missed_nor_taken_for_its_first_line(is_piped):
    worked("main")
    key = "-----BEGIN KEY-----\nZq9 dummy\n-----END KEY-----\n"
    assert "Give one line" in run("gc", "--erase-text", "-" if is_piped else key, "--yes", input=key, code=1)


def test_a_session_is_erased_by_its_clients_id_though_that_looks_like_one_of_ours():
    worked("team~~0123456789ab")
    run("gc", "--erase", "team~~0123456789ab", "--yes")
    assert "is empty" in run("gc")


def test_a_summary_that_ends_after_the_erasure_is_not_kept(place):
    options, _, everything = place
    asked, erased, answered = threading.Event(), threading.Event(), threading.Event()

    def slow(request):
        asked.set()
        erased.wait(30)
        answered.set()
        return shaped(decisions=["The walrus was chosen."])

    others = set(threading.enumerate())
    history = Talk(AnthropicDialect).work(60).history
    Compactor(window=6_000, preset="max", summarizer=slow, **options).prepare(history, "main")
    assert asked.wait(30)
    # Another worker, which cannot cancel the first one's calls.
    Compactor(**options).erase("main")
    erased.set()
    # A thread that is still starting cannot be joined. The job that starts it waits for it, and is joined here.
    for thread in filter(threading.Thread.is_alive, set(threading.enumerate()) - others):
        thread.join(5)
    assert answered.is_set() and "walrus" not in everything()


def test_a_service_can_inspect_and_expire_its_store(home):
    server = empty_server()
    flags = "--store", server.url
    worked("ann", "The parcel is in locker 7919.", store=server.url)
    worked("bob", seed=50, store=server.url)
    (hit,) = json.loads(run("search", "locker", "--json", *flags))
    assert "locker 7919" in run("recall", hit["ref"], *flags)
    assert json.loads(run("search", "locker", "--session", "bob", "--json", *flags)) == []
    assert "is sound. Archives: 2" in run("doctor", *flags, env={"PATH": ""})
    assert PASSWORD not in (listed := run("gc", *flags)) and " ann " in listed

    for table, column in (("transcripts", "name"), ("last_requests", "key")):
        server.sql(f"UPDATE better_compact.{table} SET changed = now() - interval '40 days' WHERE {column} LIKE 'ann%'")
    assert "--untracked frees those too" in run("gc", "--older-than", 30, *flags)
    assert "in 1 archive\n" in run("gc", "--older-than", 30, "--untracked", *flags)
    assert key_of("ann") not in repr(server.dump())

    server.sql("UPDATE better_compact.records SET content = 'x' WHERE position = 3")
    assert f"{key_of('bob')} has damaged records" in run("doctor", *flags, env={"PATH": ""}, code=1)
    run("gc", "--erase", key_of("bob"), "--yes", *flags)
    assert [table for table, rows in server.dump().items() if rows] == ["migrations"]
    assert not home.exists()
    server.kill()
    assert "Cannot use the store" in run("doctor", *flags, env={"PATH": ""}, code=1)
