import pytest
from hypothesis import given
from hypothesis import strategies as st

from better_compact.core.host_state import CacheUse, HostState
from better_compact.core.policy import Reason
from better_compact.core.timing import GRACE, RECHECK, Decision, Moment
from better_compact.engine.session import Session
from better_compact.formats.anthropic import FORMAT
from better_compact.store.scratch import ScratchStore


def status(**facts):
    return Session(ScratchStore(), "s", FORMAT).status(HostState(window=200_000, **{"cache_ttl": 300, **facts}))


def timer(now, moment=Moment.IDLE, **facts):
    return status(now=now, **facts).next_cut(moment).timer(now)


@pytest.mark.parametrize(
    ("uses", "expiry"),
    [
        ([CacheUse(100), CacheUse(250)], 550),
        ([CacheUse(100), CacheUse(250, failed=True)], 400),
        ([CacheUse(100), CacheUse(250, is_this_model=False)], 400),
        ([CacheUse(100, failed=True), CacheUse(250, is_this_model=False)], 0),
        ([], None),
    ],
)
def test_cache_lasts_from_the_start_of_the_models_last_request_that_did_not_fail(uses, expiry):
    assert status(cache_uses=uses).cache.expiry == expiry


def test_model_with_no_lifetime_is_left_alone():
    assert status(cache_uses=[CacheUse(0)], cache_ttl=None, now=1e9).next_cut(Moment.IDLE) == Decision()


@given(expiry=st.integers(0, 5_000))
def test_following_the_waits_compacts_a_minute_after_expiry(expiry):
    now = 0
    while not (decision := status(now=now, cache_expiry=expiry).next_cut(Moment.IDLE)).cut:
        assert 0 < decision.timer(now) <= RECHECK
        now += decision.timer(now)

    assert now == expiry + 60


def test_busy_session_is_checked_again():
    assert status(now=1_000, cache_expiry=0).next_cut(Moment.BUSY) == Decision(at=1_000 + RECHECK)


def test_session_that_is_opened_cold_waits_for_a_message():
    assert status(now=1_000, cache_expiry=0).next_cut(Moment.OPENED) == Decision()
    assert status(now=0, cache_expiry=300).next_cut(Moment.OPENED) == Decision(at=300 + GRACE)


@pytest.mark.parametrize(("now", "expiry", "is_cold"), [(299, 300, False), (301, 300, True), (1e9, None, False)])
def test_message_after_expiry_compacts_first(now, expiry, is_cold):
    assert (status(now=now, cache_expiry=expiry).next_cut(Moment.MESSAGE).cut is Reason.COLD_CACHE) is is_cold


def test_hosts_own_count_rules_out_a_cut_and_says_when_to_ask_again():
    decision = status(tokens=5_000, now=0, cache_expiry=300).next_cut(Moment.STEP)

    assert decision == Decision(at=300, above=15_000, limit=170_000, requests=10)
    assert status(tokens=171_000).next_cut(Moment.IDLE).cut is Reason.TRIGGER


def test_clock_that_jumps_ahead_is_noticed_at_the_next_check():
    assert timer(0, cache_expiry=3_600) == RECHECK
    assert status(now=86_400, cache_expiry=3_600).next_cut(Moment.IDLE).cut


def test_clock_set_back_counts_from_the_next_request():
    uses = [CacheUse(86_400)]
    assert timer(1_000, cache_uses=uses) == RECHECK

    uses.append(CacheUse(1_000))

    assert status(now=1_300 + GRACE, cache_uses=uses).next_cut(Moment.IDLE).cut
