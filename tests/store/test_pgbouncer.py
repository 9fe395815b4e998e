"""Behind a pooler in transaction mode, each transaction may run on another of the server's connections."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from better_compact import Compactor, StoreError
from better_compact.store import open_store
from better_compact.store.postgres import database
from support.dialects import AnthropicDialect
from support.postgres import empty_server, pgbouncer
from support.proxy import Talk

WINDOW = 6_000


def test_every_request_fits_and_is_recalled_behind_pgbouncer():
    postgres = empty_server()
    with pgbouncer(postgres) as url:
        workers = [Compactor(AnthropicDialect.model, window=WINDOW, store=url) for _ in range(3)]

        def converse(number):
            talk, session = Talk(AnthropicDialect, f"Run the jobs of user {number}.", seed=number), f"user-{number}"
            for turn in range(20):
                report = workers[turn % 3].prepare(talk.work(1).history, session, "anthropic").report
                assert (report.warnings, report.tokens_after <= WINDOW) == ((), True)
            hit = workers[0].search(talk.outputs[0].splitlines()[3], session=session)[0]
            assert workers[1].run_recall_tool({"ref": hit.ref}, session=session) == talk.outputs[0]
            workers[2].erase(session)

        with ThreadPoolExecutor(4) as threads:
            list(threads.map(converse, range(4)))
    assert [table for table, rows in postgres.dump().items() if rows] == ["migrations"]


def test_a_pooler_whose_server_is_frozen_is_not_waited_for_at_every_use(monkeypatch):
    monkeypatch.setattr(database._Connection, "patience", 1.1)
    postgres, attempts, connect = empty_server(), [], database._Connection.connect
    monkeypatch.setattr(database._Connection, "connect", lambda **given: attempts.append(1) or connect(**given))
    with pgbouncer(postgres) as url:
        store = open_store(url=url)
        postgres.send(signal.SIGSTOP)
        try:
            for _ in range(3):
                with pytest.raises(StoreError, match="no answer"):
                    store.sessions.get("main")
        finally:
            postgres.send(signal.SIGCONT)
    assert len(attempts) == 1
