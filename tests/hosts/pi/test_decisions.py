"""What the child decides from the facts that a shim gives it."""

import io
import json

import pytest

from better_compact.hosts.bridge.child import Mirrors
from better_compact.hosts.bridge.protocol import Peer, Request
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
        described = {"provider": provider, "id": id, "contextWindow": window, **(model or {})}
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
    trigger = status(service, facts(window=window, compaction=compaction)).policy.trigger

    assert 0.9 * hosts_threshold < trigger < hosts_threshold


@pytest.mark.parametrize("service", [PiService, OmpService])
def test_host_that_never_compacts_leaves_the_presets_trigger(facts, service):
    assert status(service, facts(window=70_000, compaction={"enabled": False})).policy.trigger == 59_500


def test_timer_that_finds_a_cold_model_chosen_waits_for_a_message(facts):
    omp = child(OmpService)
    assert omp.idle(facts(moment="waiting"))["wait"]

    assert omp.idle(facts(id="other", after=30, moment="waiting")) == {"compact": False, "wait": None}
    assert omp.idle(facts(id="other", after=40, moment="message"))["compact"]


def test_message_that_joins_a_run_is_never_held(facts):
    assert child(OmpService).idle(facts(after=9_000, moment="message"))["compact"]
    assert not child(OmpService).idle(facts(after=9_000, moment="message", busy=True))["compact"]
