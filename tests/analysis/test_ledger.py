import pytest

from better_compact.core.host_state import HostState
from better_compact.core.ledger import SUMMARY_TOKENS, Account, Balance, Cut, Request, settle
from better_compact.core.options import PRESETS, Options
from better_compact.core.policy import Reason
from better_compact.core.prices import Prices, Tier
from better_compact.core.timing import Moment
from better_compact.engine.outcome import Rewrite
from better_compact.engine.session import Session
from better_compact.formats.anthropic import FORMAT
from better_compact.store import key_of
from better_compact.store.folder import FolderStore
from support.agent import Agent
from support.steps import Prompt, chores

PRICES = Prices((Tier(0, input=10, read=1, write=20, output=50),))
CUT = Cut(at=10, reason="trigger", before=100_000, after=30_000, fixed=20_000, limit=160_000)


def requests(*sizes, is_cold=False):
    return [Request(11 + n, size, is_cold, PRICES) for n, size in enumerate(sizes)]


def test_cut_on_a_warm_cache_starts_at_a_loss_and_then_pays():
    first = 100_000 - (20_000 + 10_000 * 20)

    assert settle([CUT], requests(30_000)).saved == first
    later = settle([CUT], requests(30_000, 31_000, 32_000))
    assert (later.saved, later.unsent, later.spared) == (first + 140_000, 210_000, 70_000)


def test_an_undo_is_not_counted_among_the_cuts():
    assert Account((CUT, CUT._replace(reason=Reason.UNDO), CUT)).cuts_made == 2


def test_cut_on_a_cold_cache_pays_at_once_less_the_side_models_bill():
    assert settle([CUT._replace(spent=7)], requests(30_000, is_cold=True)).saved == 70_000 * 20 - 7


def test_nothing_is_claimed_for_tokens_past_the_limit_at_which_the_host_would_have_summarized():
    summarized = settle([CUT], requests(30_000, 60_000, 95_000))
    later = settle([CUT], requests(30_000, 60_000, 95_000, 96_000))

    assert summarized.spared == 20_000 + SUMMARY_TOKENS - 95_000
    assert later.saved - summarized.saved == summarized.spared


def test_saving_stops_at_the_hosts_own_summary():
    assert (
        settle([CUT], requests(30_000, 60_000, 22_000, 23_000)).saved == settle([CUT], requests(30_000, 60_000)).saved
    )


def test_saving_stops_at_a_restore():
    assert settle([CUT], requests(30_000, 101_000, 102_000)).saved == settle([CUT], requests(30_000)).saved


def test_cut_that_was_undone_saves_nothing():
    assert settle([CUT], requests(100_500, 101_000)) == Balance()


def test_live_cuts_are_recorded_as_reported_and_outlast_a_restart(tmp_path):
    agent = Agent(tmp_path, preset="light", model="claude-sonnet-4-5")
    agent.play([Prompt("Run the jobs."), *chores(10)])
    agent.restart()
    agent.play(chores(10, start=10))

    ledger = FolderStore(tmp_path).ledger
    made = [(turn.time, turn.result.report) for turn in agent.turns if turn.result.report.compacted]
    assert len(made) > 1
    assert [cut[:4] for cut in ledger.cuts("main")] == [(t, r.reason, r.tokens_before, r.tokens_after) for t, r in made]
    assert ledger.balance("main").saved != 0


@pytest.fixture
def session(tmp_path):
    agent = Agent(tmp_path / "other", window=1_000_000, preset="light")
    agent.play([Prompt("Run the jobs."), *chores(30)])
    session = Session(FolderStore(tmp_path), "s", FORMAT, options=Options(preset=PRESETS["light"]))
    session.conversation.update(agent.history)
    return session


HOST = HostState(window=200_000, model="claude-sonnet-4-5", now=5, cache_ttl=300)


def test_cut_between_requests_is_paid_for_by_the_next(session):
    report = session.prepare(HOST, Reason.MANUAL, moment=Moment.MESSAGE).report
    before = session.status(HOST).account
    session.prepare(HOST)
    after = session.status(HOST).account

    assert [cut[:4] for cut in before.cuts] == [(5, "manual", report.tokens_before, report.tokens_after)]
    assert (before.balance.saved, before.balance.is_rewriting) == (0, True)
    assert after.balance.saved == pytest.approx(report.tokens_before * 0.3e-6 - report.tokens_after * 3.75e-6)


def test_rewrite_is_one_cut_however_often_it_is_tried_and_none_until_it_is_kept(session):
    session.prepare(HOST, Reason.MANUAL, rewrite=Rewrite(dry_run=True))
    session.prepare(HOST, Reason.MANUAL, rewrite=Rewrite(is_taken=lambda outcome: False))
    assert session.status(HOST).account.cuts == ()

    outcome = session.prepare(HOST, Reason.MANUAL, rewrite=Rewrite())

    assert [cut.after for cut in session.status(HOST).account.cuts] == [outcome.report.tokens_after]


@pytest.mark.parametrize("damage", [b'\n{"version": 1, "at": 3', b'\n{"version": 2}', b"\n[]", b"\n\xff"])
def test_damaged_or_later_entry_hides_no_other(tmp_path, damage):
    ledger = FolderStore(tmp_path).ledger
    ledger.add("s", CUT)
    with (ledger.folder / f"{key_of('s')}.cuts").open("ab") as file:
        file.write(damage)
    (ledger.folder / f"{key_of('s')}.balance").write_bytes(damage)
    ledger.add("s", CUT)

    assert (ledger.cuts("s"), ledger.balance("s")) == ([CUT, CUT], None)
