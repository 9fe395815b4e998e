"""What only a server brings: its URL, its schema, and its going away."""

import logging
import signal
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest

from better_compact import Compactor, InvalidInput, StoreError, UnknownRef
from better_compact.store import key_of, open_store
from better_compact.store.postgres import database, schema
from support.agent import Agent
from support.postgres import PASSWORD, empty_server
from support.sandbox import wait_until
from support.steps import Prompt, Step, chores, log, shell

SECRET = PASSWORD.rpartition("-")[2]


@pytest.fixture
def postgres():
    return empty_server()


def working(url, session="main", steps=12, **options):
    agent = Agent(None, store=url, preset="light", **options)
    agent.session = session
    agent.play([Prompt(f"Task {session}."), Step([shell("./a", f"walrus {session}\n{log(90, 60)}")]), *chores(steps)])
    return agent


def nothing_is_lost(agent):
    turn = agent.send()
    reachable = agent.reachable(turn)
    return turn.result.plan and all(call.output in reachable for call in agent.calls.values())


def versions(postgres):
    return [version for (version,) in postgres.sql("SELECT version FROM better_compact.migrations ORDER BY 1")]


# The URL, and its password.


@pytest.mark.parametrize(
    "url",
    [
        "mysql://agents:sesame@127.0.0.1:1/db",
        "postgresql+psycopg://agents:sesame@127.0.0.1:1/db",
        "host=127.0.0.1 port=1 password=sesame",
        "postgresql://agents:open@sesame@127.0.0.1:1/db",
        "postgresql://agents:1/sesame@127.0.0.1:1/db",
        "postgresql://agents:sesame/x?user=a@127.0.0.1:1",
        "postgresql://agents:sesame%zz@127.0.0.1:1/db",
        "postgresql://agents:sesame\ud83d@127.0.0.1:1/db",
        "postgresql://agents:sesame@[::1/db",
        "postgresql://127.0.0.1:1/db?password=open&sesame",
        "",
        5432,
    ],
)
def test_a_bad_url_is_refused_without_being_quoted(url):
    with pytest.raises(InvalidInput, match="postgresql://") as raised:
        Compactor(store=url)
    assert "sesame" not in f"{raised.value} {raised.value.__context__}"


def test_a_url_is_no_folder_and_a_store_is_only_one(tmp_path):
    url = f"postgresql://agents:{PASSWORD}@127.0.0.1:1/db"
    for arguments in ({"home": url}, {"home": tmp_path, "store": url}):
        with pytest.raises(InvalidInput, match="store=") as raised:
            Compactor(**arguments)
        assert SECRET not in str(raised.value)


def test_without_the_extra_it_says_what_to_install(sandbox):
    program = "import sys; sys.modules['psycopg'] = None; import better_compact as b; b.Compactor()\n"
    program += "try: b.Compactor(store='postgresql://127.0.0.1:1/db')\nexcept b.InvalidInput as error: print(error)"
    assert "pip install 'psycopg[binary]" in sandbox.run(sys.executable, "-c", program).stdout


def test_a_wrong_password_is_explained_and_not_shown(postgres, caplog):
    caplog.set_level(logging.DEBUG)
    agent = working(postgres.url.replace(PASSWORD, f"wrong-{SECRET}"), steps=0)
    (warning,) = agent.turns[0].result.report.warnings
    assert "password authentication failed" in warning
    with pytest.raises(StoreError) as raised:
        agent.compactor.search("walrus")
    assert SECRET not in f"{warning} {caplog.text} {traceback.format_exception(raised.value)}"


@pytest.mark.parametrize("spelling", ["postgres://agents:{}@{}", " postgresql://{1}?user=agents&password={0}\r\n"])
def test_the_password_goes_nowhere_and_the_model_hears_of_no_server(postgres, spelling, caplog, throwaway_home):
    caplog.set_level(logging.DEBUG)
    agent = working(spelling.format(PASSWORD, postgres.url.partition("@")[2]))
    turn = agent.turns[-1]
    assert turn.result.report.transcript == f"postgresql://127.0.0.1:{postgres.port}/postgres/{key_of('main')}"
    with pytest.raises(UnknownRef) as raised:
        agent.compactor.recall("bc:1")
    assert SECRET not in f"{turn.result} {caplog.text} {raised.value} {postgres.dump()}"
    assert "recall tool" in turn.result.plan.notice
    assert not any(word in turn.request.text for word in ("postgres", "127.0.0.1", "better-compact", "grep"))
    assert not list(throwaway_home.iterdir())


# The schema.


def test_workers_that_start_at_once_migrate_once(postgres):
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda _: open_store(None, postgres.url).connect(), range(8)))
    assert versions(postgres) == list(range(1, len(schema.MIGRATIONS) + 1))


def test_a_migration_is_whole_or_not_made_and_an_older_release_then_refuses(postgres, monkeypatch):
    agent, present = working(postgres.url), versions(postgres)
    addition = "ALTER TABLE better_compact.plans ADD COLUMN note text"
    with monkeypatch.context() as later:
        known = schema.MIGRATIONS
        later.setattr(schema, "MIGRATIONS", (*known, addition, "SELECT 1 / 0"))
        with pytest.raises(StoreError, match="division by zero"):
            open_store(None, postgres.url).connect()
        assert versions(postgres) == present
        later.setattr(schema, "MIGRATIONS", (*known, addition))
        agent.restart()
        assert nothing_is_lost(agent)
    before = postgres.dump()
    agent.restart()
    result = agent.send().result
    assert result.messages == agent.history
    assert "later release" in result.report.warnings[0]
    with pytest.raises(StoreError, match="Upgrade better-compact"):
        agent.compactor.erase("main")
    assert postgres.dump() == before


def test_a_user_needs_only_a_schema_of_its_own_in_any_database(postgres):
    postgres.sql(f"CREATE ROLE modest LOGIN PASSWORD '{PASSWORD}'")
    postgres.sql("CREATE DATABASE latin ENCODING 'LATIN1' TEMPLATE template0")
    postgres.sql("ALTER DATABASE latin SET default_transaction_isolation = 'serializable'")
    url = postgres.url.replace("/postgres", "/latin")
    with pytest.raises(StoreError, match="own the schema better_compact"):
        open_store(None, url.replace("agents", "modest")).connect()
    with database.Database(url)._connection(10) as db:
        db.execute("DROP SCHEMA better_compact CASCADE; CREATE SCHEMA better_compact AUTHORIZATION modest")
    agent = working(url.replace("agents", "modest"), "数据已写入")
    assert agent.compactor.search("写入", session="数据已写入")
    assert nothing_is_lost(agent)


def test_erase_leaves_no_row_and_changes_no_other(postgres, monkeypatch, tmp_path):
    def summarizer(prompt):
        return "Jobs ran."

    working(postgres.url, "al")
    before = postgres.dump()
    # A project's average of refetches goes with the session that wrote it last.
    monkeypatch.chdir(tmp_path)
    agent = working(postgres.url, "alice", 30, summarizer=summarizer)
    agent.compactor.wait_for_summaries()
    store = open_store(None, postgres.url)
    store.bookmarks.move("alice", "", "stem")
    store.summaries.put("hash", "Jobs ran.", key_of("alice"))
    assert all(len(rows) > len(before[table]) for table, rows in postgres.dump().items() if table != "migrations")
    for _ in range(2):
        Compactor(store=postgres.url).erase("alice")
        assert postgres.dump() == before
    # The worker that had it in memory hands out no dead refs.
    assert nothing_is_lost(agent)


def test_a_damaged_row_is_never_passed_off_as_the_original(postgres):
    agent = working(postgres.url)
    ref = agent.compactor.search("walrus")[0].ref
    postgres.sql("UPDATE better_compact.records SET content = content || 'x' WHERE position('walrus' IN content) > 0")
    postgres.sql("UPDATE better_compact.plans SET data = 'torn'; UPDATE better_compact.last_requests SET data = '{}'")
    with pytest.raises(StoreError, match="damaged"):
        agent.compactor.recall(ref)
    assert not agent.compactor.search("walrus")
    agent.restart()
    assert agent.send().result.report.compacted


# The server goes away.


def test_a_server_killed_in_the_middle_of_a_write_loses_nothing(postgres):
    agent = working(postgres.url)
    plan, before = agent.turns[-1].result.plan, postgres.dump()
    agent.history += agent.dialect.prompt("Go on.")
    waiting = (
        "SELECT pid FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND query LIKE 'COPY better_compact.passages%'"
    )
    with ThreadPoolExecutor(1) as thread:
        # The write gets as far as its records, and stops before their words.
        blocker = postgres.connect()
        blocker.execute("BEGIN; LOCK better_compact.passages IN SHARE MODE")
        cut_short = thread.submit(agent.play, chores(12, start=50))
        wait_until(lambda: postgres.sql(waiting))
        postgres.kill()
        blocker.close()
    during = cut_short.result().result
    assert during.plan == plan
    assert "over the window" in during.report.warnings[-1]
    assert sum("Cannot use the store" in text for turn in agent.turns for text in turn.result.report.warnings) == 1

    postgres.start()
    after = postgres.dump()
    assert all(after[table] == before[table] for table in ("transcripts", "records", "passages", "plans", "sessions"))
    recovered = agent.send().result.report
    assert recovered.compacted and not recovered.warnings
    assert nothing_is_lost(agent)


def test_while_it_is_down_the_prefix_holds_and_strict_raises(postgres):
    agent = working(postgres.url, strict=True, summarizer=lambda prompt: "Jobs ran.")
    agent.compactor.wait_for_summaries()
    sent = agent.turns[-1].result.messages
    postgres.kill()
    assert agent.send().result.messages == sent
    assert "Cannot use the store" in agent.compactor.run_recall_tool({"query": "walrus"}, session="main")
    with pytest.raises(StoreError):
        agent.compactor.erase("main")
    agent.restart()
    with pytest.raises(StoreError, match="Cannot use the store"):
        agent.send()


def test_a_connection_lost_between_requests_is_not_noticed(postgres):
    agent = working(postgres.url)
    ours = "FROM pg_stat_activity WHERE application_name = 'better-compact'"
    assert postgres.sql(f"SELECT pg_terminate_backend(pid, 10000) {ours}")
    assert not agent.send().result.report.warnings
    agent.compactor.close()
    wait_until(lambda: not postgres.sql(f"SELECT pid {ours}"))
    assert agent.compactor.search("walrus")


def test_a_frozen_server_is_given_up_on_and_tried_again(postgres, monkeypatch):
    agent = working(f"{postgres.url}?connect_timeout=2")
    sent = agent.turns[-1].result.messages
    with monkeypatch.context() as patch:
        patch.setattr(database, "ANSWER_SECONDS", 0.3)
        postgres.send(signal.SIGSTOP)
        result = agent.send().result
    assert result.messages == sent
    assert "no answer in 0.3 seconds" in result.report.warnings[0]
    postgres.send(signal.SIGCONT)
    wait_until(lambda: "walrus main" in agent.compactor.run_recall_tool({"query": "walrus"}, session="main"))


def test_a_forked_worker_has_connections_of_its_own(postgres, sandbox):
    working(postgres.url)
    program = """if True:
        import os, sys
        from better_compact import Compactor

        compactor = Compactor(store=sys.argv[1])
        ref = compactor.search("walrus", session="main")[0].ref
        child = os.fork()
        assert all("walrus" in compactor.recall(ref) for _ in range(200))
        assert not child or os.wait()[1] == 0
        assert compactor.recall(ref)
    """
    assert not sandbox.run(sys.executable, "-c", program, postgres.url).stderr
