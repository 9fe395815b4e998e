"""What every store promises, tried on the folder and on PostgreSQL."""

import base64
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from better_compact import Compactor, InvalidInput, UnknownRef
from better_compact.core.calibration import Calibration
from better_compact.core.history import Attachment
from better_compact.core.ledger import Balance, Cut
from better_compact.core.refs import ref_of
from better_compact.core.text import to_bytes
from better_compact.formats.detection import read_wire
from better_compact.store import EVERYWHERE, PLANS_KEPT, LastRequest, Query, SessionRecord, key_of, open_store
from support.agent import Agent
from support.postgres import empty_server
from support.steps import Prompt, Step, chores, log, read, shell

AWKWARD = [
    "a\x00b",
    "half an emoji \ud83d",
    "\udc00\ud83d",
    "a\r\nb\r",
    "\\x00 \\. \\N\t%s %(x)s $1 ';--",
    "数据 🙂",
    "",
]
IDS = [
    "alice",
    "Alice",
    "alice ",
    "ali%",
    "ali_e",
    "a\x00b",
    "\ud83d",
    "'; DROP TABLE sessions;--",
    "../x",
    "é" * 9_000,
]
DEAD = "bc:" + "1" * 18
PICTURE = Attachment("image/png", base64.b64encode(bytes(range(256))).decode())


@pytest.fixture(params=["folder", "postgres"])
def place(request, tmp_path):
    """The arguments that name the store."""
    is_folder = request.param == "folder"
    return {"home": tmp_path / "store", "store": None} if is_folder else {"home": None, "store": empty_server().url}


@pytest.fixture
def store(place):
    return open_store(place["home"], place["store"])


@pytest.fixture
def plan(tmp_path):
    return Agent(tmp_path / "other", preset="light").play([Prompt("Go."), *chores(12)]).result.plan


def items_of(*events):
    agent = Agent(None)
    for n, event in enumerate(events):
        if isinstance(event, Prompt):
            agent.history += agent.dialect.prompt(event.text)
        else:
            call = {"type": "tool_use", "id": f"call_{n}", "name": event.name, "input": event.arguments}
            agent.history += [{"role": "assistant", "content": [call]}, *agent.dialect.results([(f"call_{n}", event)])]
    return read_wire(agent.history, "anthropic").history.items


def record(session):
    return SessionRecord(session, key_of(session), "/project")


def ref_for(text):
    return ref_of(to_bytes(text))


def found(store, text, transcripts=None, **filters):
    return [
        store.archive.fetch(hit.ref, EVERYWHERE)
        for hit in store.archive.search(Query(text, **filters), transcripts, 10)
    ]


def working(place, session, *events):
    agent = Agent(**place, preset="light")
    agent.session = session
    agent.play(events)
    return agent


# The archive.


def test_an_empty_store_has_nothing(store):
    assert store.sessions.get("a") is store.sessions.last_request("a") is store.sessions.plan("a") is None
    assert store.summaries.get("a") is store.bookmarks.session_at("a") is store.ledger.balance("a") is None
    assert [*store.sessions.all(), *store.sessions.plans_for(["a"]), *store.ledger.cuts("a"), *found(store, "a")] == []
    assert (store.archive.stamp("a"), store.archive.holders_of([DEAD]), store.scope("a")) == ("", {}, frozenset())
    store.discard("a")


def test_calls_and_results_come_back_exactly(store):
    outputs = [*AWKWARD, log(1, 9_000)]
    items = items_of(Prompt("Go \x00 \ud83d"), *(shell(f"echo {text[:40]}", text) for text in outputs))
    store.archive.add("t", items)
    assert [store.archive.fetch(item.ref, EVERYWHERE) for item in items] == [item.content for item in items]
    assert [store.archive.fetch(item.result.ref, EVERYWHERE) for item in items[1:]] == outputs


def test_a_picture_comes_back_as_one_and_is_not_searched(store):
    source = {"type": "base64", "media_type": PICTURE.media_type, "data": PICTURE.data}
    message = {"role": "user", "content": [{"type": "image", "source": source}]}
    store.archive.add("t", read_wire([message], "anthropic").history.items)
    store.archive.copy("t", "fork", [PICTURE.ref])
    assert store.archive.fetch(PICTURE.ref, ["t"]) == store.archive.fetch(PICTURE.ref, ["fork"]) == PICTURE
    assert not found(store, PICTURE.data[:40])


@pytest.mark.parametrize("ref", [DEAD, "bc:1", "bc:" + "9" * 40, "", "\x00", "' OR 1=1"])
def test_an_unknown_ref_is_said_to_be(store, ref):
    store.archive.add("t", items_of(Prompt("Go.")))
    with pytest.raises(UnknownRef):
        store.archive.fetch(ref, EVERYWHERE)
    assert store.archive.holders_of([ref]) == {}


def test_a_ref_outside_the_scope_is_unknown(store):
    store.archive.add("t", items_of(shell("ls", "secret")))
    assert store.archive.fetch(ref_for("secret"), ["t", "u"]) == "secret"
    for scope in (["u"], []):
        with pytest.raises(UnknownRef):
            store.archive.fetch(ref_for("secret"), scope)
        assert not found(store, "secret", scope)


def test_the_stamp_changes_only_with_the_transcript(store):
    items, stamps = items_of(Prompt("Go."), shell("ls", "one")), []
    for some in (items[:1], items[:1], items):
        store.archive.add("t", some)
        stamps.append(store.archive.stamp("t"))
    store.archive.erase("t")
    assert stamps[0] == stamps[1] != stamps[2] != store.archive.stamp("t") == ""


def test_a_list_is_held_only_with_all_that_it_names(store):
    first, second = items_of(shell("a", "one"), shell("b", "two"))
    inner = f"{second.result.ref} b"
    outer = f"{first.ref} a\n{ref_for(inner)} more"
    store.archive.add("t", [first], [inner, outer])
    store.archive.add("other", [second])
    assert store.archive.holds_all("t", [first.ref, first.result.ref])
    assert not store.archive.holds_all("t", [ref_for(outer)])
    store.archive.add("t", [second])
    assert store.archive.holds_all("t", [ref_for(outer)])


def test_a_copy_has_only_what_was_asked_for_and_outlives_its_source(store):
    items = items_of(Prompt("Go."), shell("./first", "apples"), Prompt("On."), shell("./second", "pears"))
    store.archive.add("parent", items, time_of=lambda _: 1_700_000_000)
    for _ in range(2):
        store.archive.copy("parent", "fork", [ref_for("apples"), DEAD])
    holders = store.archive.holders_of([items[1].ref, ref_for("pears")])
    assert holders == {items[1].ref: {"parent", "fork"}, ref_for("pears"): {"parent"}}
    store.archive.erase("parent")
    (hit,) = store.archive.search(Query("apples"), None, 10)
    assert (hit.source, hit.turn, hit.time) == ("Bash ./first", 1, 1_700_000_000)
    assert not found(store, "pears")


def test_writers_at_once_lose_and_repeat_nothing(store):
    items = items_of(*(shell(f"./job {n}", f"walrus {n}") for n in range(24)))
    with ThreadPoolExecutor(12) as threads:
        list(threads.map(lambda n: store.archive.add("t", items[n : n + 4]), range(24)))
    assert store.archive.holds_all("t", [item.ref for item in items])
    assert store.archive.search(Query("walrus"), ["t"], 50).total == 24


# Search.

FACTS = {
    "why were the migrations failing": "The migration failed because a lock was held.",
    "header parse": "called parseHTTPHeader twice",
    "3f9c2ab": "commit 3f9c2ab71d0e5566aa10",
    "SUM MISM": "checksum mismatch in ledger_2019.csv",
    "写入缓存": "数据已写入缓存。",
    "ОШИБКА": "ошибка чтения",
    "100%_\\d": "matched 100%_\\d in all",
    "x\x00y": "bytes x\x00y here",
    "\ud83d": "half \ud83d",
    "':*&|!(": "syntax ':*&|!( here",
}


@pytest.mark.parametrize("others", [0, 10], ids=["one transcript", "many"])
def test_search_finds_words_strings_and_any_script(store, others):
    for n in range(others):
        store.archive.add(f"other-{n}", items_of(shell("./job", log(n, 3))))
    store.archive.add("t", items_of(*(shell(f"./step {n}", fact) for n, fact in enumerate(FACTS.values()))))
    for query, fact in FACTS.items():
        # Among many, a phrase is found only by its words.
        if not (others and query == "SUM MISM"):
            assert found(store, query)[:1] == [fact], ascii(query)
    # How the server writes a byte as text.
    assert found(store, "000") == found(store, "346") == found(store, "giraffe") == []


def test_search_of_very_many_finds_the_rare_among_the_common(store):
    for n in range(102):
        store.archive.add(f"t{n}", items_of(shell(f"./job {n}", log(n, 150) + "\nbatch quarantined" * (n == 3))))
    hits = store.archive.search(Query("which batch was quarantined"), None, 10)
    assert hits[0].snippet == "batch quarantined"
    common = store.archive.search(Query("wrote batch"), None, 10)
    assert len(common) == 10
    assert common.total == 102 or common.capped


def test_search_keeps_to_a_file_or_a_tool_and_counts_all(store):
    source = read("/project/src/app.py", 1, 3)
    store.archive.add("t", items_of(source, *(shell(f"./job {n}", f"lookup {n}") for n in range(12))))
    assert found(store, "lookup", file="src/app.py") == found(store, "", tool="read") == [source.output]
    assert not found(store, "lookup", file="pp.py")
    hits = store.archive.search(Query("lookup", tool="Bash"), ["t"], 5)
    assert (len(hits), hits.total) == (5, 12)
    with pytest.raises(InvalidInput):
        found(store, " ")


# What is kept of a session.


def test_any_id_has_state_of_its_own(store):
    def state(n, id):
        request = LastRequest(n, id[:9], n, Calibration(scale=1.5), reported=n + 1)
        return (
            record(id)._replace(pins=(id[:9],)),
            request,
            Balance(n),
            [Cut(n, "x", 9, 1, 0, 10), Cut(0, "", 1, 1, 0, 1)],
        )

    for n, id in enumerate(IDS):
        own, request, balance, cuts = state(n, id)
        store.sessions.put(own)
        for each in (request._replace(sent=-1), request):
            store.sessions.put_last_request(id, each)
            store.ledger.put_balance(id, balance._replace(unsent=each.sent - n))
        for cut in cuts:
            store.ledger.add(id, cut)
    for n, id in enumerate(IDS):
        stored = (
            store.sessions.get(id),
            store.sessions.last_request(id),
            store.ledger.balance(id),
            store.ledger.cuts(id),
        )
        assert stored == state(n, id)
        assert store.scope(id) == {key_of(id)}
    assert sorted(each.id for each in store.sessions.all()) == sorted(IDS)


def test_a_scope_has_a_sessions_branches_and_no_namesakes(store):
    for id, trunk in {"team": None, "team~1": "team", "team~0123456789ab": None, "teams~1": "teams", "~1": ""}.items():
        store.sessions.put(record(id)._replace(trunk=trunk))
    assert store.scope("team") == {key_of("team"), key_of("team~1")}
    assert store.scope("team~1") == {key_of("team~1")} and store.scope("") == {key_of("~1")}


def test_updates_at_once_all_count(store):
    def pin(n):
        store.sessions.update(record("a"), lambda stored: stored._replace(pins=(*stored.pins, str(n))))

    with ThreadPoolExecutor(12) as threads:
        list(threads.map(pin, range(36)))
    assert sorted(map(int, store.sessions.get("a").pins)) == list(range(36))


def test_a_change_that_fails_stores_nothing(store, plan):
    with pytest.raises(ZeroDivisionError):
        store.sessions.update(record("a"), lambda _: 1 / 0, plan)
    assert [store.sessions.get("a"), *store.sessions.plans_for([plan.digest])] == [None]


def test_the_newest_plans_are_kept_and_found_by_content(store, plan):
    plans = [replace(plan, digest=f"{n:032x}", notice=AWKWARD[n % len(AWKWARD)]) for n in range(PLANS_KEPT + 2)]
    names = [store.sessions.update(record("a"), lambda stored: stored, each).active for each in plans]
    assert store.sessions.get("a").plans == tuple(reversed(names[2:]))
    assert list(map(store.sessions.plan, names)) == [None, None, *plans[2:]]
    assert list(store.sessions.plans_for([plans[0].digest, plans[-1].digest])) == plans[-1:]
    store.sessions.update(record("a"), lambda stored: stored._replace(plans=stored.plans[1:]))
    assert not list(store.sessions.plans_for([plans[-1].digest]))


def test_summaries_go_with_their_transcript(store):
    store.summaries.put("k1", "old", "t")
    store.summaries.put("k1", "".join(AWKWARD[:2]), "t")
    store.summaries.put("k2", "other", "u")
    assert store.summaries.get("k1") == "".join(AWKWARD[:2])
    store.summaries.erase("t")
    assert (store.summaries.get("k1"), store.summaries.get("k2")) == (None, "other")


def test_a_bookmark_moves_and_leaves_anothers_alone(store):
    def holders():
        return list(map(store.bookmarks.session_at, ["s1", "s2", "s3"]))

    store.bookmarks.move("a", "", "s1")
    assert store.bookmarks.move("a", "s1", "s2") and store.bookmarks.move("a", "s2", "s2")
    assert not store.bookmarks.move("b", "s2", "s3") and not store.bookmarks.move("a", "s1", "s3")
    store.bookmarks.move("b", "", "s3")
    store.bookmarks.sweep()
    assert holders() == [None, "a", "b"]
    store.bookmarks.erase("a")
    assert holders() == [None, None, "b"]


# Through the library.


def test_nothing_is_lost_and_a_restart_sends_the_same(place):
    calls = (Step([shell(f"./odd {n}", f"{log(n, 40)}{text}")]) for n, text in enumerate(AWKWARD))
    agent = working(place, "a", Prompt("Go."), *calls, *chores(20))
    before = agent.send()
    agent.restart()
    after = agent.send()
    assert after.result.plan and after.result.messages == before.result.messages
    assert not any(turn.result.report.warnings for turn in agent.turns)
    reachable = agent.reachable(after)
    assert all(call.output in reachable for call in agent.calls.values())


def test_a_fork_sees_what_came_before_it_and_outlives_its_parent(place):
    parent = working(place, "parent", Prompt("Go."), Step([shell("./a", f"walrus\n{log(90, 60)}")]), *chores(15))
    fork = Agent(**place, preset="light")
    fork.session, fork.history, fork.now = "fork", list(parent.history), parent.now
    assert fork.send().result.messages == parent.turns[-1].result.messages
    parent.play([Step([shell("./b", f"giraffe\n{log(91, 60)}")]), *chores(15, start=20)])
    assert parent.compactor.search("giraffe", session="parent")
    assert not fork.compactor.search("giraffe", session="fork")
    assert parent.compactor.erase("parent") == ["fork"]
    (hit,) = fork.compactor.search("walrus", session="fork")
    assert "walrus" in fork.compactor.run_recall_tool({"ref": hit.ref}, session="fork")
    assert not fork.compactor.search("giraffe")


def test_erase_is_exact_and_safe_to_repeat(place, store):
    for n, id in enumerate(["al", "alice", "al%"]):
        working(place, id, Prompt(f"Task {n}."), Step([shell("./a", f"walrus{n}\n{log(90, 60)}")]), *chores(12))
    compactor = Compactor(**place)
    ref = compactor.search("walrus0", session="al")[0].ref
    assert compactor.erase("al") == compactor.erase("al") == compactor.erase("never seen") == []
    with pytest.raises(UnknownRef):
        compactor.recall(ref)
    assert store.sessions.get("al") is store.sessions.last_request("al") is store.ledger.balance("al") is None
    assert not store.ledger.cuts("al")
    assert sorted(hit.snippet for hit in compactor.search("walrus")) == ["walrus1", "walrus2"]
    assert store.ledger.cuts("alice") and store.ledger.cuts("al%")
