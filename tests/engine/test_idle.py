import pytest
from hypothesis import given
from hypothesis import strategies as st

from better_compact.core.policy import GRACE, RECHECK, CacheUse, Check, HostState, cache_expiry, while_idle
from better_compact.engine.session import Session
from better_compact.formats.anthropic import FORMAT
from better_compact.store.scratch import ScratchStore


@pytest.mark.parametrize(
    ("uses", "expiry"),
    [
        ([CacheUse(100, "a"), CacheUse(250, "a")], 550),
        ([CacheUse(100, "a"), CacheUse(250, "a", failed=True)], 400),
        ([CacheUse(100, "a"), CacheUse(250, "b")], 400),
        ([CacheUse(100, "a", failed=True), CacheUse(250, "b")], None),
        ([], None),
    ],
)
def test_cache_lasts_from_the_start_of_the_models_last_request_that_did_not_fail(uses, expiry):
    assert cache_expiry(uses, "a", 300) == expiry


def test_model_with_no_lifetime_is_left_alone():
    expiry = cache_expiry([CacheUse(0, "a")], "a", None)

    assert while_idle(expiry, now=1e9, busy=False) == Check(compact=False, wait=None)


@given(expiry=st.integers(0, 5_000))
def test_following_the_waits_compacts_a_minute_after_expiry(expiry):
    now = 0
    while not (check := while_idle(expiry, now=now, busy=False)).compact:
        assert 0 < check.wait <= RECHECK
        now += check.wait

    assert now == expiry + 60


def test_busy_session_is_checked_again():
    assert while_idle(0, now=1_000, busy=True) == Check(wait=RECHECK)


@pytest.mark.parametrize(("now", "expiry", "is_cold"), [(299, 300, False), (300, 300, True), (1e9, None, False)])
def test_message_after_expiry_compacts_first(now, expiry, is_cold):
    session = Session(ScratchStore(), "s", FORMAT)
    assert session.cache(HostState(window=1, now=now, cache_expiry=expiry)).invites_a_cut is is_cold


def test_clock_that_jumps_ahead_is_noticed_at_the_next_check():
    assert while_idle(3_600, now=0, busy=False).wait == RECHECK
    assert while_idle(3_600, now=86_400, busy=False).compact


def test_clock_set_back_counts_from_the_next_request():
    uses = [CacheUse(86_400, "a")]
    assert while_idle(cache_expiry(uses, "a", 300), now=1_000, busy=False) == Check(wait=RECHECK)

    uses.append(CacheUse(1_000, "a"))

    assert while_idle(cache_expiry(uses, "a", 300), now=1_300 + GRACE, busy=False).compact
