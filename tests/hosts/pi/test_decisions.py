"""What the child decides from the facts that a shim gives it."""

import io
import json

import pytest

from better_compact.core.prices import CHATGPT_WEIGHTS, CLAUDE_WEIGHTS
from better_compact.errors import BetterCompactError
from better_compact.hosts.bridge.child import Mirrors
from better_compact.hosts.bridge.peer import Peer
from better_compact.hosts.bridge.protocol import Request
from better_compact.hosts.omp.child import OmpService
from better_compact.hosts.pi.child import PiService
from better_compact.hosts.pi.format import FORMAT
from better_compact.store.folder import FolderStore

START = 1_800_000_000
CACHED = {"promptCache": {"short": 300, "long": 3_600}}


@pytest.fixture
def facts(tmp_path):
    def facts(provider="anthropic", id="m", window=200_000, model=None, after=0, **more):
        reply = {"role": "assistant", "provider": provider, "model": "m", "timestamp": START * 1000}
        described = {
            "api": "anthropic-messages",
            "provider": provider,
            "id": id,
            "contextWindow": window,
            **(model or {}),
        }
        places = {"session": "s", "project": str(tmp_path), "agentDir": str(tmp_path)}
        return Request({**places, "model": described, "entries": [reply], "now": (START + after) * 1000, **more})

    return facts


def child(service):
    return service(Mirrors(FolderStore(), FORMAT, Peer(io.BytesIO())))


def status(service, request):
    with child(service).call(request) as call:
        return call.session.status(call.state)


@pytest.mark.parametrize(
    ("service", "given", "lifetime"),
    [
        (PiService, {"model": CACHED}, 300),
        (PiService, {"model": CACHED, "retention": "long"}, 3_600),
        (PiService, {"provider": "openai-codex"}, 3_600),
        (PiService, {"provider": "local"}, None),
        (OmpService, {}, 1_155),
        (OmpService, {"server": "http://127.0.0.1:1"}, 300),
        (OmpService, {"oauth": True}, 3_600),
        (OmpService, {"retention": "long"}, 3_600),
        (OmpService, {"retention": "none"}, None),
        (OmpService, {"provider": "openai-codex"}, 3_600),
        (OmpService, {"provider": "local"}, None),
    ],
)
def test_cache_lifetime(facts, service, given, lifetime):
    assert status(service, facts(**given)).cache_left == lifetime


def test_persons_lifetime_is_for_models_that_have_none(facts, tmp_path):
    (tmp_path / "better-compact.json").write_text(json.dumps({"idle": {"cacheTtlSeconds": 77}}))

    assert status(PiService, facts("local")).cache_left == 77
    assert status(PiService, facts(model=CACHED)).cache_left == 300


@pytest.mark.parametrize(
    ("service", "window", "compaction", "hosts_threshold"),
    [
        (PiService, 70_000, {}, 53_616),
        (PiService, 200_000, {"reserveTokens": 100_000}, 100_000),
        (PiService, 200_000, {"modelOverrides": {"anthropic/m": {"reserveTokens": 50_000}}}, 150_000),
        (OmpService, 200_000, {}, 170_000),
        (OmpService, 70_000, {}, 53_616),
        (OmpService, 200_000, {"thresholdPercent": 50}, 100_000),
        (OmpService, 200_000, {"thresholdPercent": 50, "thresholdTokens": 60_000}, 60_000),
    ],
)
def test_trigger_is_just_short_of_the_hosts_own(facts, service, window, compaction, hosts_threshold):
    trigger = status(service, facts(window=window, compaction=compaction)).report.trigger

    assert 0.9 * hosts_threshold < trigger < hosts_threshold


@pytest.mark.parametrize("service", [PiService, OmpService])
def test_host_that_never_compacts_leaves_the_presets_trigger(facts, service):
    assert status(service, facts(window=70_000, compaction={"enabled": False})).report.trigger == 59_500


def test_timer_that_finds_a_cold_model_chosen_waits_for_a_message(facts):
    omp = child(OmpService)
    assert omp.idle(facts(moment="waiting"))["wait"]

    assert omp.idle(facts(id="other", after=30, moment="waiting")) == {"compact": False, "wait": None}
    assert omp.idle(facts(id="other", after=40, moment="message"))["compact"]


def later(seconds, **fields):
    return {"timestamp": (START + seconds) * 1000, "provider": "anthropic", "model": "m", **fields}


@pytest.mark.parametrize(
    ("entry", "given", "is_warm"),
    [
        (later(200, role="assistant", stopReason="aborted"), {}, True),
        (later(200, role="assistant", stopReason="error"), {}, False),
        (later(200, kind="cache_warm"), {}, True),
        (later(200, kind="better_compact_summary"), {}, False),
        (later(0, role="assistant"), {"retention": "long"}, True),
        # The clock was set back by a day.
        (later(-86_400, role="assistant"), {"after": -86_200}, True),
        (later(-86_400, role="assistant"), {"after": -86_000}, False),
    ],
)
def test_what_keeps_the_cache_warm(facts, entry, given, is_warm):
    entries = [later(0, role="assistant"), entry]
    request = facts(**{"after": 400, **given}, model=CACHED, entries=entries, moment="message")

    assert status(PiService, request).cache.is_warm == is_warm
    assert child(PiService).idle(request)["compact"] != is_warm


def test_idle_cuts_can_be_turned_off(facts, tmp_path):
    (tmp_path / "better-compact.json").write_text(json.dumps({"idle": {"enabled": False}}))

    assert not child(PiService).idle(facts(after=9_000, model=CACHED, moment="message"))["compact"]


def replies(*cached, fresh=50):
    said = {"role": "assistant", "content": [{"type": "text", "text": "Yes."}]}
    messages = [{**said, "usage": {"input": fresh, "cacheRead": tokens}} for tokens in cached]
    return {"revision": 1, "length": len(messages), "changed": {str(at): each for at, each in enumerate(messages)}}


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"delta": replies(0, 0)}, "A warm cut asks for a hand-over note"),
        ({"delta": replies(0, 900, 0, 0)}, "A warm cut asks for a hand-over note"),
        ({"delta": replies(900, 0, 0, 0)}, "No hand-over notes: the provider reports no use of a prompt cache"),
        ({"model": {"api": "cursor-agent"}}, "No hand-over notes: a request to this model's API (cursor-agent)"),
        ({"retention": "none"}, "No hand-over notes: the prompt cache is turned off"),
        ({"repeats": False}, "No hand-over notes: the host cannot repeat"),
    ],
)
def test_status_says_why_there_are_no_notes(facts, given, words):
    assert words in child(PiService).command(facts(name="status", **given))["text"]


def test_message_that_joins_a_run_is_never_held(facts):
    assert child(OmpService).idle(facts(after=9_000, moment="message"))["compact"]
    assert not child(OmpService).idle(facts(after=9_000, moment="message", busy=True))["compact"]


@pytest.mark.parametrize("service", [PiService, OmpService])
def test_usual_lifetime_is_assumed_and_said_to_be(facts, service):
    reply = {"role": "assistant", "provider": "gateway", "model": "claude-opus-4-5", "timestamp": START * 1000}
    claude = {"provider": "gateway", "id": "claude-opus-4-5", "entries": [reply]}

    report = child(service).command(facts(name="status", **claude))["text"]

    assert "5:00 left" in report and "taken to be as usual: cache lifetime." in report
    assert child(service).idle(facts(**claude, after=301, moment="message"))["compact"]
    assert not child(service).idle(facts(**claude, after=301, moment="message", retention="long"))["compact"]
    assert "cache lifetime." not in child(service).command(facts(name="status", model=CACHED))["text"]


@pytest.mark.parametrize("service", [PiService, OmpService])
def test_report_has_the_rule_the_cap_and_the_pins(facts, service, tmp_path):
    served = child(service)
    assert "auto: compacts when it pays, and at 1" in served.command(facts(name="status"))["text"]

    assert "Max tokens: 60,000. Saved in" in served.save(facts(name="max_tokens", value="60K"))["text"]
    for name in ("@SPEC.md", '"my notes.txt"', str(tmp_path / "src/a.py"), "./b.py"):
        served.command(facts(name="pin", arguments=name))
    served.command(facts(name="unpin", arguments="./SPEC.md"))

    report = served.command(facts(name="status"))["text"]
    assert "at 60,000 at the latest" in report and "maxTokens is 60,000." in report
    assert "Pinned: my notes.txt, src/a.py, b.py." in report
    assert "Pinned: my notes.txt" in served.command(facts(name="pin", arguments=" "))["text"]


def test_every_value_of_the_settings_list_saves_what_it_shows(facts):
    omp = child(OmpService)
    for row in omp.settings(facts())["rows"]:
        for value in [*(each for each in row["choices"] + row["steps"] if each != row["text"]), row["text"]]:
            assert "Saved in" in omp.save(facts(name=row["name"], value=value))["text"]
            assert {each["name"]: each["text"] for each in omp.settings(facts())["rows"]}[row["name"]] == value


@pytest.mark.parametrize(
    ("method", "params", "words"),
    [
        ("save", {"name": "max_tokens", "value": "lots"}, "such as 150k, or off"),
        ("save", {"name": "max_tokens", "value": "150"}, "from 1000 to"),
        ("command", {"name": "unpin", "arguments": "a.py"}, "is not pinned"),
        ("command", {"name": "pin", "arguments": "bc:123456789012345678"}, "bc:123456789012345678"),
    ],
)
def test_bad_value_changes_nothing(facts, tmp_path, method, params, words):
    with pytest.raises(BetterCompactError, match=words):
        getattr(child(PiService), method)(facts(**params))

    assert not (tmp_path / "better-compact.json").exists()
    assert status(PiService, facts()).record.pins == ()


@pytest.mark.parametrize(("id", "pays_in_full"), [("claude-sonnet-4-5", True), ("m", False)])
def test_claude_that_reports_no_cache_is_priced_without_one(facts, id, pays_in_full):
    text = child(PiService).command(facts(id=id, name="status", delta=replies(0, fresh=30_000)))["text"]

    assert ("pays the full input price" in text) == pays_in_full


@pytest.mark.parametrize(
    ("given", "weights"),
    [({}, None), ({"oauth": True}, CLAUDE_WEIGHTS), ({"provider": "openai-codex", "oauth": True}, CHATGPT_WEIGHTS)],
)
def test_subscriber_is_shown_quota_and_no_dollars(facts, given, weights):
    assert status(PiService, facts(**given)).account.weights == weights


def test_priority_tier_is_priced(facts):
    usual, priority = (status(OmpService, facts(id="gpt-5.5", speed=speed)) for speed in (None, "priority"))

    assert priority.cache.list_prices.at(0).input > usual.cache.list_prices.at(0).input
