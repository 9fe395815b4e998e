"""Any two ids are two sessions, and conversations with no id never merge."""

from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st

from better_compact import Compactor, StoreError, UnknownRef, fit
from better_compact.engine.continuity import Continuity, stems_of
from better_compact.store import key_of, open_store
from better_compact.store.ids import branch_id, folder_id, given_id, stored_id
from support.postgres import empty_server
from support.tagged import output_of, task

IDS = st.lists(st.sampled_from(["a", "~", "~~", "0123456789ab", "default", "\n"]), max_size=5).map("".join)


@pytest.fixture(params=["folder", "postgres"])
def place(request, tmp_path):
    return {"home": tmp_path / "store"} if request.param == "folder" else {"store": empty_server().url}


@pytest.fixture
def store(place):
    return open_store(place.get("home"), place.get("store"))


@given(IDS, st.integers(0, 2))
def test_a_stored_id_gives_back_the_clients_and_is_never_one_of_ours(opening, tildes):
    ours = [branch_id(stored_id(opening), "label"), branch_id(stored_id(opening)), folder_id(opening)]
    for id in (opening, *(each + "~" * tildes for each in ours)):
        assert given_id(stored_id(id)) == id and stored_id(id) not in ours


def test_default_is_the_same_session_in_every_folder_and_not_the_one_with_no_name(place, tmp_path, monkeypatch):
    here = Compactor(window=4_000, preset="light", **place)
    here.prepare(task("named"), "default")
    here.prepare(task("nameless"))
    monkeypatch.chdir(tmp_path)
    there = Compactor(**place)
    assert there.search("named0", session="default") and not here.search("nameless0", session="default")
    assert "nameless0 batch" not in there.run_recall_tool({"query": "nameless0"})
    there.erase("default")
    assert not here.search("named0", session="default") and here.search("nameless0")
    here.erase(None)
    assert not here.search("nameless0")


def test_erasing_takes_the_id_of_a_conversation_that_was_never_cut(place, store):
    for name in ("ann", "ann~", "anna"):
        store.bookmarks.move(branch_id(name), "", f"stem-of-{name}")
    Compactor(**place).erase("ann")
    assert sorted(id.rpartition("~~")[0] for id in store.bookmarks.sessions_starting("ann")) == ["anna", "ann~"]


def test_a_fork_with_no_name_can_be_erased_by_the_id_that_is_returned_for_it(place):
    compactor = Compactor(window=4_000, preset="light", **place)
    compactor.prepare(task("shared"), "parent")
    compactor.prepare(task("shared"))
    (fork,) = compactor.erase("parent")
    assert compactor.search("shared0") and not compactor.search("shared0", session=fork)
    compactor.erase(fork)
    assert not compactor.search("shared0")


def test_recall_and_pin_keep_to_the_session_that_is_given(place):
    compactor = Compactor(window=4_000, preset="light", **place)
    compactor.prepare(task("private"), "ann")
    ref = compactor.search("private0", session="ann")[0].ref
    assert compactor.recall(ref) == compactor.recall(ref, session="ann") == output_of("private")
    for reach in (compactor.recall, compactor.pin):
        with pytest.raises(UnknownRef, match="for this conversation"):
            reach(ref, session="")


def test_fit_takes_the_empty_id_for_one():
    fit(task("fitted"), 1_500, session="")
    assert Compactor().search("fitted0", session="")


def test_an_id_whose_key_is_anothers_is_refused(place, store):
    first, second = "customer-277639304558651", "customer-220697518010019"
    assert key_of(first) == key_of(second)
    compactor = Compactor(window=4_000, preset="light", **place)
    compactor.prepare(task("private"), first)
    result = compactor.prepare(task("other"), second)
    assert result.messages == task("other") and "cannot be used" in result.report.warnings[0]
    with pytest.raises(StoreError, match="Choose another"):
        compactor.erase(second)
    assert not compactor.search("private0", session=second) and compactor.search("private0", session=first)
    assert list(store.sessions.all()) == [store.sessions.get(first)]


def following(store, ids):
    continuity = Continuity(store.bookmarks)
    return lambda marks: continuity.session_for(stems_of(marks, ""), lambda: f"\r\ud83d{next(ids)}")


def test_workers_keep_a_conversation_together_and_part_two_that_opened_alike(store):
    ids = count()
    one, other = following(store, ids), following(store, ids)
    ann = one("a")
    assert other("a") == one("ab") == other("abc") == one("abcd") == ann
    bob = other("ax")
    assert one("axy") == bob != ann and one("ab") not in (ann, bob)


def test_two_workers_that_get_one_request_at_once_give_it_one_session(store):
    ids = count()
    one = following(store, ids)
    ann = one("a")

    def stems_while_the_other_worker_goes_ahead():
        newest, *older = stems_of("ab", "")
        yield newest
        assert one("ab") == ann
        yield from older

    assert Continuity(store.bookmarks).session_for(stems_while_the_other_worker_goes_ahead(), lambda: "new") == ann


def test_of_forks_that_go_on_at_once_only_one_keeps_the_session(store):
    ids = count()
    workers = [following(store, ids) for _ in range(8)]
    (shared,) = {worker("a") for worker in workers}
    with ThreadPoolExecutor(8) as threads:
        sessions = list(threads.map(lambda number: workers[number](["a", str(number)]), range(8)))
    assert len(set(sessions)) == 8 and shared in sessions
