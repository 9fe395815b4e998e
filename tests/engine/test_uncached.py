"""Claude caches only on request. A client that does not ask pays the full input price for all that it carries."""

import pytest
from anthropic.types import Usage

from better_compact import Compactor, InvalidInput
from better_compact.formats.caching import Counted, has_cache
from better_compact.formats.model_table import list_prices
from better_compact.store.folder import FolderStore
from support.dialects import AnthropicDialect
from support.proxy import Talk

CLAUDE = "claude-sonnet-4-5"


def reports_of(session, cached_share, steps=12):
    compactor, talk, usage, reports = Compactor(CLAUDE), Talk(AnthropicDialect), None, []
    for step in range(steps):
        history = talk.work(1, lines=300).history
        report = compactor.prepare(history, session, now=1_000 + step, usage=usage, handover=lambda _: "Note.").report
        cached = round(report.tokens_after * cached_share)
        usage = Usage(input_tokens=report.tokens_after - cached, cache_read_input_tokens=cached, output_tokens=9)
        reports.append(report)
    return reports


def test_cut_pays_sooner_and_asks_for_no_note():
    assert not any(report.compacted for report in reports_of("cached", 0.9))

    cut = next(report for report in reports_of("uncached", 0) if report.compacted)

    assert (cut.reason, cut.note) == ("it pays", None) and "not marked for the prompt cache" in cut.without_note


def test_ledger_saves_the_input_price_of_each_token_that_was_not_sent():
    reports = reports_of("uncached", 0)

    balance = FolderStore().ledger.balance("uncached")
    assert balance.unsent == pytest.approx(sum(each.raw_tokens - each.tokens_after for each in reports), rel=0.02)
    assert 0 < balance.saved == pytest.approx(balance.unsent * list_prices(CLAUDE, None).at(0).input)


@pytest.mark.parametrize(
    ("model", "newest_first", "expected"),
    [
        (CLAUDE, [(30_000, 0)], False),
        (CLAUDE, [(0, 0), (30_000, 5_000), (25_000, 5_000)], False),
        (CLAUDE, [], True),
        (CLAUDE, [(900, 0)], True),
        (CLAUDE, [(30_000, 0), (25_000, 24_000)], True),
        ("qwen3:32b", [(30_000, 0)] * 3, True),
    ],
)
def test_only_what_is_known_to_go_uncached_is_priced_so(model, newest_first, expected):
    assert has_cache(model, (Counted(*each) for each in newest_first)) is expected


@pytest.mark.parametrize(
    "usage",
    [
        {"input_tokens": 10, "cache_read_input_tokens": 70, "cache_creation_input_tokens": 20},
        {"prompt_tokens": 100, "prompt_tokens_details": {"cached_tokens": 70, "cache_write_tokens": 20}},
        {"prompt_tokens": 100, "cache_read_input_tokens": 70, "cache_creation_input_tokens": 20},
        {"input_tokens": 100, "input_tokens_details": {"cached_tokens": 90}},
    ],
)
def test_usage_is_read_in_each_apis_shape(usage):
    assert Counted.of(usage) == Counted(100, 90)


def test_usage_of_another_kind_is_refused():
    with pytest.raises(InvalidInput, match="usage must be"):
        Compactor(CLAUDE).prepare([{"role": "user", "content": "Hi"}], usage="many")


@pytest.mark.parametrize(("written", "reason"), [("ephemeral_5m", "cold cache"), ("ephemeral_1h", None)])
def test_usage_tells_of_a_one_hour_cache(written, reason):
    compactor, history = Compactor(CLAUDE), Talk(AnthropicDialect).work(6, lines=600).history
    usage = {"cache_creation_input_tokens": 50_000, "cache_creation": {f"{written}_input_tokens": 50_000}}
    compactor.prepare(history, "s", now=1_000)

    assert compactor.prepare(history, "s", now=2_000, usage=usage).report.reason == reason


def shares_cached(step):
    """A gateway that reports no writes shows a miss as it would show no cache."""
    return 0 if step == 9 else 0.9


def test_one_miss_does_not_make_the_library_take_a_session_for_uncached():
    compactor, talk, usage = Compactor(CLAUDE), Talk(AnthropicDialect), None
    for step in range(12):
        history = talk.work(1, lines=300).history
        report = compactor.prepare(history, "s", now=1_000 + step, usage=usage, handover=lambda _: "Note.").report
        details = {"cached_tokens": round(report.tokens_after * shares_cached(step))}
        usage = {"prompt_tokens": report.tokens_after, "prompt_tokens_details": details}

        assert not report.compacted
