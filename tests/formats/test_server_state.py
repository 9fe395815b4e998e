"""Requests and answers that depend on what the provider holds: threads, settings changed on the way, and rounds."""

import json
import re
from itertools import pairwise

import pytest

from better_compact import Compactor
from better_compact.files.reading import read_session
from better_compact.formats.answers import UsageReader
from better_compact.formats.http import RequestBody, api_at
from support.closed import compact
from support.rollouts import Rollout
from support.steps import log

UPDATE = "configuration_update"
ADD, REMOVE = {"add": [{"type": "function", "name": "a"}]}, {"remove": [{"type": "function", "name": "a"}]}


@pytest.mark.parametrize(("kind", "is_ours"), [("create", True), ("continue", False), ("fork", False)])
def test_only_the_request_that_creates_a_thread_holds_its_history(kind, is_ours):
    body = {"thread": {"type": kind}, "messages": [{"role": "user", "content": "Hi."}]}
    assert bool(RequestBody.split(api_at("/v1/messages"), json.dumps(body).encode())) == is_ours


def test_request_is_as_large_as_its_first_round():
    first, second = ({"type": "message", "input_tokens": 2, "cache_read_input_tokens": n} for n in (90_000, 91_000))
    rounds = [first, {"type": "advisor_message", "input_tokens": 91_000}, second]
    reader = UsageReader("application/json")
    reader.feed(json.dumps({"usage": {"cache_read_input_tokens": 181_000, "iterations": rounds}}).encode())
    reader.finish()
    assert reader.counted.input_tokens == 90_002


def cut(tmp_path, updates):
    history = [{"role": "user", "content": "Import."}]
    for n in range(20):
        history += [{"type": UPDATE, **updates[n]}] if n in updates else []
        history += [{"type": "function_call", "call_id": f"c{n}", "name": "bash", "arguments": "{}"}]
        history += [{"type": "function_call_output", "call_id": f"c{n}", "output": log(n, 150)}]
    sent = Compactor("gpt-6-astra", home=tmp_path).prepare(history, "s", "openai-responses", force=True).messages
    assert (UPDATE, UPDATE) not in pairwise(item.get("type") for item in sent)
    return [item for item in sent if item.get("type") == UPDATE]


def test_updates_that_a_cut_brings_together_become_one_with_the_same_effect(tmp_path):
    updates = {
        3: {"reasoning": {"effort": "high", "summary": "auto"}},
        5: {"tools": ADD},
        9: {"reasoning": {"effort": "low"}, "tools": None},
    }
    assert cut(tmp_path, updates) == [{"type": UPDATE, "reasoning": {"effort": "low", "summary": "auto"}, "tools": ADD}]


def test_two_changes_of_tools_both_stay_in_order(tmp_path):
    updates = {3: {"tools": ADD}, 5: {"tools": REMOVE}, 9: {"reasoning": {"effort": "low"}}}
    assert [item["tools"] for item in cut(tmp_path, updates)] == [ADD, REMOVE]


@pytest.mark.parametrize("preset", ["auto", "light"])
def test_reasoning_that_the_provider_drops_is_sent_and_archived_but_not_counted(tmp_path, preset):
    history = [{"role": "user", "content": "Import."}]
    for n in range(30):
        history += [{"type": "reasoning", "id": f"rs_{n}", "summary": [{"type": "summary_text", "text": log(-n, 20)}]}]
        history += [{"type": "function_call", "call_id": f"c{n}", "name": "bash", "arguments": "{}"}]
        history += [{"type": "function_call_output", "call_id": f"c{n}", "output": log(n, 100)}]

    def cut_for(model):
        compactor = Compactor(model, window=200_000, preset=preset, home=tmp_path / model)
        return compactor, compactor.prepare(history, "s", "openai-responses", force=True)

    (_, older), (compactor, newer) = cut_for("gpt-5.5"), cut_for("gpt-6-astra")
    sent = [item for item in newer.messages if item.get("type") == "reasoning"]

    assert sent and sent == [item for item in older.messages if item.get("type") == "reasoning"]
    assert older.report.tokens_after - newer.report.tokens_after > 200 * len(sent)
    (listing,) = re.findall(r"listed at (bc:\d+)", json.dumps(newer.messages))
    assert compactor.recall(compactor.recall(listing).split("\n")[-1].split()[0]) == log(-29, 20)


def test_updates_become_one_in_a_closed_codex_session_too(throwaway_home):
    rollout = Rollout().prompt("Run the jobs.")
    for effort in ("high", "low"):
        rollout.work(20).item({"type": UPDATE, "reasoning": {"effort": effort}}).event("token_count", info=None)
    path = rollout.work(60).write(throwaway_home / ".codex")
    compact(path, "--aggressive")

    (update,) = (line["payload"] for line in read_session(path).messages if line["payload"]["type"] == UPDATE)
    assert update["reasoning"] == {"effort": "low"}
