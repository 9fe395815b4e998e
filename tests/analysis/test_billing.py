"""Who pays, and at what rates: subscriptions, their meters, fast tiers and an advisor's rounds."""

import json
import re

import pytest

from better_compact.analysis.paid import quota_used
from better_compact.analysis.usage import MeterReading
from better_compact.core.ledger import Cut, Request, settle
from better_compact.core.prices import CLAUDE_WEIGHTS, Prices, Tier
from better_compact.hosts.claude_code.metering import input_tokens
from better_compact.hosts.claude_code.subscription import has_subscription
from support.closed import SESSION, cli, compact, recorded, saved, work
from support.rollouts import Rollout

SUBSCRIBER = {"oauthAccount": {"billingType": "stripe_subscription"}}


@pytest.fixture
def log_in(throwaway_home):
    return lambda state: (throwaway_home / ".claude.json").write_text(json.dumps(state))


def facts(*arguments):
    return json.loads(cli("savings", "--json", *arguments).stdout)


def status_line(sandbox, path, **given):
    given = {"session_id": SESSION, "transcript_path": str(path), **given}
    return sandbox.run("better-compact", "statusline", stdin=json.dumps(given)).stdout


@pytest.mark.parametrize(
    ("state", "variable", "got_long_cache", "expected"),
    [
        ({}, None, False, False),
        ({}, None, True, True),
        ({}, "ENABLE_PROMPT_CACHING_1H", True, False),
        ({}, "CLAUDE_CODE_OAUTH_TOKEN", False, True),
        (SUBSCRIBER, None, False, True),
        (SUBSCRIBER, "ANTHROPIC_API_KEY", False, False),
        ({"oauthAccount": {"billingType": "prepaid"}}, None, False, False),
        ({"oauthAccount": {}, "primaryApiKey": "dummy"}, None, False, False),
        ([], None, False, False),
    ],
)
def test_subscription_is_known_by_its_cache_or_its_login(
    log_in, monkeypatch, state, variable, got_long_cache, expected
):
    log_in(state)
    if variable:
        monkeypatch.setenv(variable, "1")
    assert has_subscription(got_long_cache=got_long_cache) == expected


def test_quota_is_a_range_over_what_a_cached_token_may_count():
    prices = Prices((Tier(0, input=1, read=0.1, write=2, output=5),))
    cut = Cut(at=0, reason="it pays", before=100_000, after=30_000, fixed=20_000, limit=10**6)
    balance = settle([cut], [Request(1 + n, 30_000, False, prices, output=400) for n in range(50)])
    rewritten, output = 10_000 * 2, 50 * 400 * 5
    alone, ours = 50 * 100_000 * 0.025 + output, (20_000 + 49 * 30_000) * 0.025 + rewritten + output
    assert balance.quota_changes(CLAUDE_WEIGHTS) == pytest.approx([rewritten / output, ours / alone - 1])


def test_subscriber_is_replayed_with_the_lower_weight(tmp_path, log_in):
    path = saved(recorded(*"abcdefgh"), tmp_path)
    by_the_token = facts(path)
    log_in(SUBSCRIBER)
    subscriber = facts(path)

    assert subscriber["totals"]["auto"]["compactions"] < by_the_token["totals"]["auto"]["compactions"]
    assert subscriber["totals"]["auto"]["bill_over_paid"] > by_the_token["totals"]["auto"]["bill_over_paid"]
    best, worst = subscriber["by_session"][0]["quota_change"]["auto"]
    assert best < worst and subscriber["fixed_part"]["saved"] is None
    assert facts(path, "--no-subscription") == by_the_token


@pytest.mark.parametrize("is_subscriber", [True, False])
def test_subscriber_is_shown_no_dollars_saved(sandbox, monkeypatch, is_subscriber):
    monkeypatch.setenv("HOME", str(sandbox.home))
    monkeypatch.setenv("BETTER_COMPACT_HOME", str(sandbox.state))
    sandbox.write(sandbox.home / ".claude.json", SUBSCRIBER if is_subscriber else {})
    recorder = recorded("one", "two", "three", "four")
    compact(path := saved(recorder, sandbox.project), "--aggressive")
    last = json.loads([line for line in path.read_text().splitlines() if '"uuid"' in line][-1])
    usage = {"input_tokens": 3, "cache_read_input_tokens": 40_000, "output_tokens": 100}
    with path.open("a") as file:
        for n in range(30):
            reply = {"id": f"later_{n}", "role": "assistant", "model": "claude-sonnet-4-5", "usage": usage}
            reply["content"] = [{"type": "text", "text": "More."}]
            parent, last = last["uuid"], {"type": "assistant", "uuid": f"later-{n}", "sessionId": SESSION}
            print(
                json.dumps(last | {"parentUuid": parent, "timestamp": "2100-01-01T00:00:00Z", "message": reply}),
                file=file,
            )
    cli("report", path, "--output", page := sandbox.root / "page.html")

    shown = [status_line(sandbox, path), cli("savings", path).stdout, cli("context", path).stdout, page.read_text()]
    for text in (" ".join(each.split()) for each in shown):
        assert bool(re.search(r"(?i)saved(?: so far: about)? -?\$|would have cost \$", text)) != is_subscriber
        assert bool(re.search(r"(?i)quota.{0,60}% to [-+]\d+%.{0,15}estimate", text)) == is_subscriber
    assert "$" not in status_line(sandbox, path, rate_limits={"five_hour": {"used_percentage": 5}})


def test_meter_counts_only_while_the_session_works():
    readings = [(0, 500, 10), (60, 500, 14), (90, 500, 13), (120, 500, 15), (9_000, 500, 90), (9_060, 20_000, 2)]
    assert quota_used(MeterReading(at, 300, resets_at, percent) for at, resets_at, percent in readings) == {300: 7}


def test_codex_shows_its_meter_and_prices_its_tier(throwaway_home):
    def session(number, tier):
        rollout = Rollout(number).event("thread_settings_applied", thread_settings={"service_tier": tier})
        rollout.line("turn_context", model="gpt-5.5", turn_id=f"turn-{number}").prompt("Run the jobs.")
        for tokens, percent in ((10_000, 20.0), (12_000, 23.0)):
            period = {"used_percent": percent, "window_minutes": 300, "resets_at": 5}
            rollout.work(1).count(tokens).lines[-1]["payload"]["rate_limits"] = {"primary": period, "secondary": None}
        return rollout.write(throwaway_home / ".codex")

    usual, priority = facts(session(1, "default")), facts(path := session(2, "priority"))
    assert priority["paid"]["dollars"] == pytest.approx(2.5 * usual["paid"]["dollars"])
    assert priority["by_session"][0]["quota_used"] == [{"minutes": 300, "percent": 3}]
    assert "3% of 5 h" in cli("savings", path).stdout and "3% of 5 h" in cli("sessions", "--all").stdout


def test_advisor_is_billed_and_is_no_context(tmp_path):
    def with_rounds(*rounds):
        recorder = work(recorded(), "one", steps=0)
        totals = {"cache_read_input_tokens": 181_000, "output_tokens": 500}
        recorder.entries[-1]["message"]["usage"] = totals | {"iterations": list(rounds)}
        return recorder

    first, second = ({"type": "message", "cache_read_input_tokens": n, "output_tokens": 250} for n in (90_000, 91_000))
    advice = {"type": "advisor_message", "model": "claude-opus-4-7", "input_tokens": 91_000, "output_tokens": 4_000}
    alone, advised = with_rounds(first, second), with_rounds(first, advice, second)
    alone, more = (facts(saved(each, tmp_path))["paid"]["dollars"] for each in (alone, advised))

    assert alone == pytest.approx((181_000 * 0.3 + 500 * 15) / 1e6)
    assert more - alone == pytest.approx((91_000 * 5 + 4_000 * 25) / 1e6)
    assert input_tokens(advised.entries[-1]) == 91_000


def test_a_session_that_is_dearer_under_one_weight_is_counted_as_a_range(tmp_path, log_in):
    log_in(SUBSCRIBER)
    path = saved(recorded(*"abcdefgh"), tmp_path)
    best, worst = facts(path)["by_session"][0]["quota_change"]["auto"]
    assert best < 0 < worst and re.search(r"auto .*% +0 to 1 of 1", cli("savings", path).stdout)


def test_cuts_are_recommended_only_for_a_host_where_they_would_have_paid(tmp_path, throwaway_home):
    short = Rollout().line("turn_context", model="gpt-5.5").prompt("Hello.").work(1).count(10_000)
    said = cli("savings", saved(recorded(*"abcdefgh"), tmp_path), short.write(throwaway_home / ".codex")).stdout
    assert "install claude-code" in said and "Codex with cuts" not in said
