"""When a plan is made, and when it is only replayed."""

import pytest

from better_compact import Compactor, InvalidInput
from support.agent import Agent
from support.dialects import BindingDialect
from support.steps import Pause, Prompt, Step, chores, log, shell

START = [Prompt("Fix the importer."), *chores(14)]


def reasons(agent):
    return [turn.result.report.reason for turn in agent.turns if turn.result.report.compacted]


@pytest.mark.parametrize(
    ("cache_ttl", "pause", "expected"), [(300, 400, ["cold cache"]), (300, 200, []), (None, 10**6, []), (300, -9e5, [])]
)
def test_below_the_trigger_only_an_expired_cache_causes_a_cut(tmp_path, cache_ttl, pause, expected):
    agent = Agent(tmp_path, window=20_000, cache_ttl=cache_ttl)
    agent.play([*START, Pause(pause)])
    assert reasons(agent) == expected


def test_an_expired_cache_with_nothing_worth_removing_changes_nothing(tmp_path):
    agent = Agent(tmp_path, window=200_000)
    assert agent.play([*START, Pause(400)]).result.messages == agent.history


def test_a_new_process_knows_that_the_cache_has_expired(tmp_path):
    agent = Agent(tmp_path, window=20_000)
    agent.play(START)
    agent.restart()
    assert agent.play([Pause(400)]).result.report.reason == "cold cache"


def test_the_trigger_cuts_to_the_target(tmp_path):
    agent = Agent(tmp_path, window=20_000)
    agent.play([*START, *chores(40, start=14)])
    cuts = [turn.result.report for turn in agent.turns if turn.result.report.compacted]
    assert len(cuts) >= 2
    assert all(cut.tokens_before > 17_000 and 5_500 < cut.tokens_after <= 7_000 for cut in cuts)


@pytest.mark.parametrize("session", ["main", "a fork"])
def test_a_new_compactor_replays_the_stored_plan(tmp_path, session):
    agent = Agent(tmp_path)
    before = agent.play(START)
    agent.restart()
    agent.session = session
    after = agent.send()
    assert not after.result.report.compacted
    assert after.result.messages == before.result.messages != agent.history


def test_a_conversation_that_is_wound_back_gets_its_earlier_plan(tmp_path):
    agent = Agent(tmp_path)
    agent.play(START)
    earlier = next(turn for turn in reversed(agent.turns) if turn.result.plan != agent.turns[-1].result.plan)
    agent.history = earlier.history
    assert agent.send().result.messages == earlier.result.messages


def test_reported_usage_moves_the_trigger(tmp_path):
    agent = Agent(tmp_path, window=20_000)
    estimate = agent.play(START).result.report.tokens_after
    assert not agent.send(usage=estimate).result.report.compacted
    assert agent.send(usage=18_000).result.report.reason == "trigger"


def test_cache_markers_move_to_a_surviving_block_and_do_not_void_the_plan(tmp_path):
    agent = Agent(tmp_path)
    plan = agent.play([*START, *chores(40, start=14)]).result.plan
    agent.history[2]["content"][0]["cache_control"] = {"type": "ephemeral"}
    turn = agent.send()
    assert turn.result.plan == plan
    assert sum("cache_control" in block.raw for block in turn.request.blocks) == 1


def test_a_switch_to_a_model_that_binds_thinking_drops_what_predates_the_plan(tmp_path):
    agent = Agent(tmp_path)
    thoughtful = [Step([shell(f"./job {n}", log(n, 60))], thinking=f"Thought {n}") for n in range(12)]
    assert agent.play([START[0], *thoughtful]).request.of_kind("thinking")
    agent.restart(model=BindingDialect.model)
    assert not agent.send().request.of_kind("thinking")


def test_the_window_comes_from_the_model_table_or_is_asked_for(tmp_path):
    hello = [{"role": "user", "content": "Hello"}]
    assert Compactor("gpt-4o", home=tmp_path).prepare(hello).report.window == 128_000
    with pytest.raises(InvalidInput, match="'my-own-model' is not known"):
        Compactor("my-own-model", home=tmp_path).prepare(hello)
