"""What version 2 of a session's record, and version 1 of the server's schema, stored still opens, with its owner.

The files beside this one must never be written afresh. That release ran in the folder "/", and gave each session
`task(TAG)`: "default" (dingo, with a pin), "team" (tapir), "team~alice" (alpaca), "team~0123456789ab" (heron), a
LangChain conversation with no thread (lemur), and "ann@example.com" through the proxy (ferret). It also fitted finch.
"""

import json
import lzma
import shutil
from pathlib import Path

import pytest
from msgspec import Raw

from better_compact import Compactor
from better_compact.core.host_state import HostState
from better_compact.core.ledger import Balance, Cut
from better_compact.errors import Warnings
from better_compact.formats.detection import format_named
from better_compact.proxy.conversations import Conversations
from better_compact.store import codecs, open_store
from better_compact.store.ids import folder_id
from better_compact.store.postgres import schema
from support.postgres import empty_server
from support.tagged import output_of, task, work

STORED = Path(__file__).with_name("version-2")
SENT = json.loads((STORED / "sent.json").read_text())
IDS = {"tapir": "team", "alpaca": "team~alice", "heron": "team~0123456789ab", "dingo": None}


@pytest.fixture(params=["folder", "postgres"])
def place(request, tmp_path, monkeypatch):
    monkeypatch.chdir("/")
    if request.param == "folder":
        return {"home": shutil.copytree(STORED / "home", tmp_path / "home")}
    server = empty_server()
    with server.connect() as db, monkeypatch.context() as earlier:
        earlier.setattr(schema, "MIGRATIONS", schema.MIGRATIONS[:1])
        schema.migrate(db, "")
        for table, rows in json.loads(lzma.decompress((STORED / "postgres.json.xz").read_bytes())).items():
            with db.cursor().copy(f"COPY better_compact.{table} FROM STDIN") as copy:
                copy.write(rows)
        db.execute("ALTER TABLE better_compact.transcripts ALTER id RESTART 100")
    return {"store": server.url}


@pytest.fixture
def store(place):
    return open_store(place.get("home"), place.get("store"))


@pytest.fixture
def compactor(place):
    return Compactor(window=4_000, preset="light", **place)


def finds(compactor, session, tag):
    """The line is from the middle of an output, which no record quotes."""
    return f"{tag}0 batch 30: row 210" in compactor.run_recall_tool({"query": f"{tag}0 batch 30:"}, session=session)


def test_each_session_is_searched_by_the_new_stems_and_replayed_to_the_byte(compactor):
    # Only the index can find these words: they are not the text as it stands.
    assert compactor.search("the jobs that are running", session="team")[0].snippet == "Run every job."
    for tag, id in IDS.items():
        assert finds(compactor, id, tag)
        result = compactor.prepare(task(tag), id)
        assert result.messages == SENT[tag] and not result.report.compacted


def test_an_id_that_was_taken_for_a_branch_is_its_own_from_its_next_request(compactor):
    assert not finds(compactor, "team", "alpaca")
    compactor.prepare(task("heron"), "team~0123456789ab")
    assert not finds(compactor, "team", "heron")
    compactor.erase("team")
    assert finds(compactor, "team~0123456789ab", "heron")


def test_conversations_that_had_no_name_are_not_those_of_the_session_langchain(compactor):
    assert not finds(compactor, "langchain", "lemur")
    assert finds(compactor, "langchain~012345678901234567", "lemur")


@pytest.mark.parametrize(("first", "second"), [(None, "default"), ("default", None)])
def test_the_folders_default_goes_with_its_pins_to_the_spelling_that_is_used_first(place, store, first, second):
    assert finds(Compactor(**place), first, "dingo")
    assert not finds(Compactor(**place), second, "dingo")
    assert store.sessions.get(first or folder_id("/")).pins == ("notes.md",)
    Compactor(**place).erase(first)
    assert not Compactor(**place).search("dingo0")


def test_a_conversation_that_the_proxy_renamed_gets_its_name_back_at_its_next_request(compactor, store):
    format, history = format_named("anthropic"), task("ferret") + work("ferret", 1, start=6)
    conversations = Conversations(store, "/", Warnings(store.log))
    reading = conversations.read(format, [Raw(json.dumps(message).encode()) for message in history])
    session = conversations.find(format, "ann@example.com", reading, 0)
    session.conversation.update(history)
    session.prepare(HostState(window=4_000, model="scripted"))
    assert finds(compactor, "ann@example.com", "ferret") and not finds(compactor, "ann_example.com", "ferret")
    compactor.erase("ann@example.com")
    assert not compactor.search("ferret0")


@pytest.mark.parametrize("place", ["folder"], indirect=True)
def test_what_was_fitted_is_inherited_by_its_whole_history_and_not_by_its_notes(compactor):
    prompt, record, *steps = SENT["fitted"]
    notice = next(message for message in steps if "from Better Compact" in str(message))
    compactor.prepare([record, notice, *work("other")], "pasted")
    compactor.prepare([prompt, {"role": "assistant", "content": "Yes?"}, record, notice, *work("other")], "typed")
    assert not finds(compactor, "pasted", "finch") and not finds(compactor, "typed", "finch")
    compactor.prepare(SENT["fitted"], "heir")
    for number in range(5):
        (hit,) = compactor.search(f"finch{number}", session="heir", tool="Bash")
        assert output_of("finch", number) in compactor.recall(hit.ref, session="heir")


def test_the_ledger_of_that_release_opens_with_nothing_fetched_again():
    sizes = '"fixed": 900, "limit": 170000'
    cut = f'{{"version": 1, "at": 5.0, "reason": "it pays", "before": 9000, "after": 2000, {sizes}, "spent": 0.5}}'
    balance = f'{{"version": 1, "saved": 1.5, "unsent": 70000, "spared": 7000, {sizes}, "is_rewriting": true}}'

    assert codecs.decode_cut(cut.encode()) == Cut(5.0, "it pays", 9_000, 2_000, 900, 170_000, 0.5)
    assert codecs.decode_balance(balance.encode()) == Balance(1.5, 70_000, 7_000, 900, 170_000, True)


def test_records_and_last_requests_open_with_the_later_fields_at_rest(store):
    record, last = store.sessions.get("team"), store.sessions.last_request("team")

    assert (record.is_paused, record.quiet_turns, record.note_claim, record.trunk) == (False, 0, ("", 0), None)
    assert last.sent > 0 and last.windows == (0, 0)
    assert (plan := store.sessions.plan(record.active)).edits and plan.description == plan.without_note == ""
