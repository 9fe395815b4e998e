"""When a plan is made, and when it is only replayed."""

import pytest

from better_compact import Compactor, InvalidInput
from better_compact.core.host_state import HostState
from better_compact.core.policy import Reason
from better_compact.engine.session import Session
from better_compact.formats import apply_patches
from better_compact.formats.anthropic import FORMAT
from better_compact.store.folder import FolderStore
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
    agent = Agent(tmp_path, window=20_000, preset="light")
    agent.play([*START, *chores(40, start=14)])
    cuts = [turn.result.report for turn in agent.turns if turn.result.report.compacted]
    assert len(cuts) >= 2
    assert all(cut.tokens_before > 17_000 and 5_500 < cut.tokens_after <= 7_000 for cut in cuts)


def cuts_of(agent):
    return [at for at, turn in enumerate(agent.turns) if turn.result.report.compacted]


def test_by_default_a_cut_comes_when_it_pays_however_large_the_window(tmp_path):
    work, window = [START[0], *chores(50, lines=200)], {"window": 1_000_000}
    auto, light = Agent(tmp_path / "auto", **window), Agent(tmp_path / "light", preset="light", **window)
    auto.play(work)
    assert light.play(work).result.plan is None
    assert set(reasons(auto)) == {"it pays"} and 2 <= len(cuts_of(auto)) <= 10
    assert sum(turn.request.tokens for turn in auto.turns) < sum(turn.request.tokens for turn in light.turns) / 2


def test_the_more_a_cut_costs_the_later_it_comes(tmp_path):
    firsts = []
    for name, prompt, cache_ttl in (("usual", 1_500, 300), ("hour", 1_500, 3_600), ("more stays", 4_000, 3_600)):
        agent = Agent(tmp_path / name, window=1_000_000, cache_ttl=cache_ttl)
        agent.play([Prompt(log(999, prompt)), *chores(70, lines=200)])
        firsts.append(cuts_of(agent)[0])
    assert firsts[0] < firsts[1] < firsts[2]


def test_a_restart_changes_no_cut(tmp_path):
    steady, restarted = (Agent(tmp_path / name, window=1_000_000) for name in "ab")
    for event in [START[0], *chores(25, lines=200)]:
        steady.play([event])
        restarted.restart()
        restarted.play([event])
    assert cuts_of(steady) == cuts_of(restarted) != []


@pytest.mark.parametrize("preset", ["auto", "light"])
def test_max_tokens_caps_the_context_under_any_preset(tmp_path, preset):
    agent = Agent(tmp_path, window=1_000_000, preset=preset, max_tokens=8_000)
    agent.play([*START, *chores(30, start=14)])
    assert max(turn.result.report.tokens_after for turn in agent.turns) <= 8_000
    assert len(cuts_of(agent)) <= 8


def test_a_known_model_brings_its_cache_lifetime(tmp_path):
    agent = Agent(tmp_path, window=20_000, model="claude-sonnet-4-5", cache_ttl=None)
    agent.play([*START, Pause(400)])
    assert reasons(agent) == ["cold cache"]


def test_sealed_reasoning_takes_its_size_from_reported_usage(tmp_path):
    agent, usage = Agent(tmp_path, window=1_000_000, preset="light"), None
    agent.play([START[0]])
    for n in range(12):
        agent.play([Step([shell(f"./job {n}", log(n, 60))], thinking="Sealed.")])
        turn = agent.send(usage=agent.turns[-1].request.tokens + 2_000 * (n + 1))
        usage = turn.request.tokens + 2_000 * (n + 1)
    assert turn.result.report.tokens_after == pytest.approx(usage, rel=0.02)
    cut = agent.send(force=True)
    assert cut.result.report.tokens_after == pytest.approx(
        cut.request.tokens + 2_000 * len(cut.request.of_kind("thinking")), rel=0.2
    )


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


@pytest.mark.parametrize("reason", [Reason.COLD_CACHE, Reason.TRIGGER])
def test_thinking_bound_to_a_lost_plan_goes_whatever_the_reason_for_the_cut(tmp_path, reason):
    agent = Agent(tmp_path, BindingDialect)
    agent.play([START[0], *(Step([shell(f"./job {n}", log(n, 60))], thinking=f"Thought {n}") for n in range(12))])
    live = Session(FolderStore(tmp_path), agent.session, FORMAT)
    live.conversation.update(edited := [{"role": "user", "content": "Fix the exporter."}, *agent.history[1:]])

    outcome = live.prepare(HostState(window=1_000_000, model=BindingDialect.model, now=agent.now), reason)

    assert not agent.dialect.request(apply_patches(edited, outcome.patches)).of_kind("thinking")


def test_a_smaller_window_cuts_on_the_new_models_first_request_or_at_the_trigger(tmp_path):
    agent = Agent(tmp_path, window=40_000, preset="light")
    agent.play([*START, *chores(10, start=14)])
    agent.send(force=True)
    agent.restart(window=30_000, model="claude-haiku-4-5")
    agent.play(chores(12, start=30))
    assert agent.turns[-1].result.report.tokens_after > agent.turns[-1].result.report.target
    assert reasons(agent) == ["manual"]

    agent.restart(model="claude-sonnet-4-0")
    assert agent.send().result.report.reason == "model change"


def test_programs_that_name_no_session_do_not_search_each_others_archives(tmp_path, monkeypatch):
    agents = {}
    for seed in (100, 200):
        (tmp_path / str(seed)).mkdir()
        monkeypatch.chdir(tmp_path / str(seed))
        agents[seed] = agent = Agent(tmp_path / "store")
        agent.session = None
        agent.play([START[0], *chores(14, start=seed)])
    for seed, other in ((100, 200), (200, 100)):
        compactor = agents[seed].compactor
        assert f"job {seed} wrote" in compactor.run_recall_tool({"query": f"job {seed} wrote"})
        assert f"job {other} wrote batch" not in compactor.run_recall_tool({"query": f"job {other} wrote"})
        assert f"job {seed} wrote" in compactor.search(f"job {seed} wrote")[0].snippet


def test_the_window_comes_from_the_model_table_or_is_asked_for(tmp_path):
    hello = [{"role": "user", "content": "Hello"}]
    assert Compactor("gpt-4o", home=tmp_path).prepare(hello).report.window == 128_000
    with pytest.raises(InvalidInput, match="'my-own-model' is not known"):
        Compactor("my-own-model", home=tmp_path).prepare(hello)


def test_reading_the_work_for_a_note_is_no_reason_to_wait(tmp_path):
    """With results this large, reading them is nearly all that a note costs."""

    def first_cut(lines, **note):
        agent = Agent(tmp_path / f"{lines}-{len(note)}", window=1_000_000, **note)
        agent.play([START[0], *chores(9, lines=lines)])
        return cuts_of(agent)[0]

    assert first_cut(3_000, handover=lambda _: "A note.") == first_cut(3_000)
