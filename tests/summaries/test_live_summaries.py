"""When a summary reaches a running session, and how often it is paid for."""

import asyncio
import re
import threading

import pytest
from hypothesis import settings

from better_compact import Compactor, Preset, Summarizer, SummaryReply
from support.agent import Agent
from support.dialects import WIRE_DIALECTS, AnthropicDialect, ChatDialect
from support.model_server import prefix_changes
from support.side_model import (
    DEADLINE,
    SUMMARY_LABEL,
    TASK,
    SideModel,
    eventually,
    faithful_reply,
    long_history,
    needle,
    shaped,
    stages,
)
from support.steps import Pause, Prompt, Step, session_for

WINDOW = 12_000


def compacted_agent(home, model, dialect=AnthropicDialect):
    """Just after its first plan."""
    agent = Agent(home, dialect, window=WINDOW, summarizer=Summarizer(model, window=100_000))
    agent.play([Prompt(TASK)])
    next_plan(agent)
    return agent


def next_plan(agent):
    for _ in range(100):
        if agent.play(stages(1, start=len(agent.calls))).result.report.compacted:
            return agent.turns[-1]
    pytest.fail("The trigger was never reached.")


def settle(agent):
    assert agent.compactor.wait_for_summaries(DEADLINE)


def check_valid(agent):
    for turn in agent.turns:
        agent.dialect.provider.check(turn.request)


def test_request_does_not_wait_for_a_summary(tmp_path):
    model = SideModel()
    model.gate.clear()
    agent = compacted_agent(tmp_path, model)

    report = agent.turns[-1].result.report
    assert (report.summaries, report.summaries_pending) == (0, 1)
    model.gate.set()


@pytest.mark.parametrize("dialect", WIRE_DIALECTS)
def test_late_summary_leaves_a_warm_cache_alone_and_arrives_with_a_cold_one(tmp_path, dialect):
    agent = compacted_agent(tmp_path, SideModel(), dialect)
    planned = agent.turns[-1]
    settle(agent)

    warm = agent.play([Step(text="Done so far.", thinking="Nearly."), Prompt("Go on.")])
    assert not prefix_changes([planned.request, warm.request])
    assert SUMMARY_LABEL not in warm.request.text

    cold = agent.play([Pause(1_000)])
    assert cold.result.report.reason == "cold cache"
    assert "Worked from stage 0 to" in "\n".join(cold.request.user_texts)
    assert cold.result.report.tokens_after <= cold.result.report.target
    check_valid(agent)


@pytest.mark.parametrize("dialect", WIRE_DIALECTS)
def test_summary_alone_is_reason_for_one_plan_on_a_cold_cache(tmp_path, dialect):
    agent = compacted_agent(tmp_path, SideModel(), dialect)
    settle(agent)
    before = agent.play([Step(text="Done.", thinking="Bound to the digest."), Prompt("Go on.")]).result.report
    assert before.tokens_after < before.target

    assert agent.play([Pause(1_000)]).result.report.summaries == 1
    assert not agent.play([Pause(1_000)]).result.report.compacted
    check_valid(agent)


def test_summary_arrives_with_the_next_plan_and_only_the_new_part_is_read(tmp_path):
    model = SideModel()
    agent = compacted_agent(tmp_path, model)
    for _ in range(4):
        settle(agent)
        turn = next_plan(agent)
        assert "Worked from stage 0 to" in turn.request.text
        assert turn.result.report.tokens_after <= turn.result.report.target
    settle(agent)

    assert len(model.requests) == 5
    assert all("<earlier_summary>" in request.prompt for request in model.requests[1:])
    assert {model.prompts.count(needle(stage)) for stage in range(60)} == {1}
    assert "[archived" not in model.prompts


def test_summary_that_is_overtaken_by_a_newer_plan_is_cancelled_and_changes_nothing(tmp_path):
    model = SideModel()
    model.gate.clear()
    agent = compacted_agent(tmp_path, model)
    assert eventually(lambda: model.requests)

    newer = next_plan(agent)
    assert model.requests[0].cancellation.wait(DEADLINE)
    model.gate.set()
    settle(agent)

    assert agent.send().result.plan is newer.result.plan


def test_summary_is_paid_for_once_across_restarts_and_forks(tmp_path):
    model = SideModel()
    agent = compacted_agent(tmp_path, model)
    settle(agent)

    for session in ("main", "fork"):
        agent.restart(summarizer=Summarizer(model, window=100_000))
        agent.session = session
        agent.send()
        settle(agent)
        assert agent.play([Pause(1_000)]).result.report.summaries == 1
    assert len(model.requests) == 1


def test_fork_shares_a_summary_that_is_still_being_written(tmp_path):
    model = SideModel()
    model.gate.clear()
    agent = compacted_agent(tmp_path, model)
    agent.session = "fork"
    assert agent.send().result.report.summaries_pending == 1

    model.gate.set()
    settle(agent)
    assert len(model.requests) == 1


def test_summary_lost_to_an_exit_is_written_after_the_restart(tmp_path):
    stuck = SideModel()
    stuck.gate.clear()
    agent = compacted_agent(tmp_path, stuck)
    agent.compactor.close()

    agent.restart(summarizer=SideModel())
    agent.send()
    settle(agent)
    assert agent.play([Pause(1_000)]).result.report.summaries == 1
    stuck.gate.set()


def test_summaries_outlive_the_side_model(tmp_path):
    agent = compacted_agent(tmp_path, SideModel())
    settle(agent)
    agent.restart(summarizer=None)

    assert "Worked from stage 0 to" in next_plan(agent).request.text
    assert "Worked from stage 0 to" in next_plan(agent).request.text


@pytest.mark.parametrize("edited", [0, 2], ids=["prompt", "result"])
def test_edit_of_an_old_message_takes_its_summary_away(tmp_path, edited):
    history = long_history(ChatDialect())[1:]
    replies = iter(["first", "second"])
    model = SideModel(lambda prompt: shaped(decisions=[f"The {next(replies)} account."]))
    compactor = Compactor(window=WINDOW, home=tmp_path, summarizer=Summarizer(model, window=100_000))
    assert "The first account" in str(compactor.prepare(history, format="openai-chat", wait=DEADLINE).messages)

    history[edited]["content"] = "Something else."
    sent = str(compactor.prepare(history, format="openai-chat", wait=DEADLINE).messages)

    assert "The first account" not in sent
    assert "The second account" in sent


def test_rolling_summary_stays_bounded_under_a_model_that_only_adds(tmp_path):
    def wordy(prompt):
        earlier = re.findall(r"^- (Settled.*)", prompt, re.MULTILINE)
        fresh = [f"Settled the order of batches in stage {n}." for n in re.findall(r"Stage (\d+)", prompt)]
        return shaped(decisions=fresh + earlier)

    agent = compacted_agent(tmp_path, SideModel(wordy))
    for _ in range(8):
        settle(agent)
        result = next_plan(agent).result
        assert result.report.summaries == 1
        assert result.report.tokens_after <= result.report.target
        assert sum(len(fold.summary) for fold in result.plan.folds) < 2_500


def test_smaller_window_shrinks_the_summary_too(tmp_path):
    many = shaped(decisions=[f"Chose the order of batch number {n} with care." for n in range(200)])
    history = long_history(AnthropicDialect(), 300)
    large = Compactor(window=100_000, home=tmp_path, summarizer=SideModel(lambda prompt: many))
    assert large.prepare(history, wait=DEADLINE).report.summaries

    report = Compactor(window=4_000, home=tmp_path).prepare(history).report

    assert report.summaries == 1
    assert report.tokens_after <= report.target


def test_report_shows_what_summaries_cost(tmp_path):
    def priced(request):
        return SummaryReply(faithful_reply(request.prompt), input_tokens=9_000, output_tokens=100, cost=0.03)

    compactor = Compactor(window=WINDOW, home=tmp_path, summarizer=Summarizer(priced, window=100_000))
    report = compactor.prepare(long_history(AnthropicDialect()), wait=DEADLINE).report

    assert str(report.summary_spending) == "1 call, 9,000 tokens in, 100 out, $0.0300"
    assert report.as_dict()["summary_spending"]["cost"] == 0.03


def test_no_more_run_at_once_than_the_preset_allows(tmp_path):
    model = SideModel()
    model.gate.clear()
    summarizer = Summarizer(model, window=3_000)
    compactor = Compactor(window=WINDOW, home=tmp_path, summarizer=summarizer, preset=Preset(summarizer_concurrency=3))
    for session in range(2):
        history = [{"role": "user", "content": f"Session {session}"}, *long_history(AnthropicDialect())]
        compactor.prepare(history, session=str(session))

    assert eventually(lambda: len(model.requests) >= 3)
    assert not compactor.wait_for_summaries(0.3)
    assert len(model.requests) == 3
    model.gate.set()
    assert compactor.wait_for_summaries(DEADLINE)
    assert len(model.requests) > 6


def test_aprepare_runs_an_async_model_on_the_callers_loop(tmp_path):
    threads = set()

    async def model(request):
        threads.add(threading.current_thread())
        return faithful_reply(request.prompt)

    compactor = Compactor(window=WINDOW, home=tmp_path, summarizer=model)
    result = asyncio.run(compactor.aprepare(long_history(AnthropicDialect()), wait=DEADLINE))

    assert result.report.summaries == 1
    assert threads == {threading.current_thread()}


def test_cancelled_aprepare_cancels_the_model_and_leaves_the_session_usable(tmp_path):
    history = long_history(AnthropicDialect())

    async def main():
        started, stopped = asyncio.Event(), asyncio.Event()

        async def model(request):
            started.set()
            try:
                await asyncio.Event().wait()
            finally:
                stopped.set()

        compactor = Compactor(window=WINDOW, home=tmp_path, summarizer=model)
        task = asyncio.create_task(compactor.aprepare(history, wait=10 * DEADLINE))
        await started.wait()
        task.cancel()
        await stopped.wait()
        return await compactor.aprepare(history)

    report = asyncio.run(asyncio.wait_for(main(), DEADLINE)).report
    assert report.tokens_after <= report.target
    assert (report.summaries, report.summaries_pending, report.warnings) == (0, 0, ())


@pytest.mark.parametrize("dialect", WIRE_DIALECTS)
@pytest.mark.parametrize("number", range(settings.default.max_examples // 16))
def test_summaries_break_no_promise(tmp_path_factory, dialect, number):
    # Summaries enter with the next cut, which a short session has only once its cache has expired.
    events = [*session_for(f"{dialect.__name__} summarized {number}"), *stages(12, start=12), Pause(1_000)]
    model = SideModel(lambda prompt: shaped(decisions=[f"Did thing number {n} well." for n in range(12)]))
    agent = Agent(tmp_path_factory.mktemp("store"), dialect, summarizer=model, window=5_000)
    for event in [Prompt(TASK), *stages(12), *events]:
        agent.play([event])
        settle(agent)

    check_valid(agent)
    assert any(turn.result.report.summaries for turn in agent.turns)
    for earlier, later in zip(agent.turns, agent.turns[1:], strict=False):
        assert later.result.report.compacted or not prefix_changes([earlier.request, later.request])
        assert later.result.report.tokens_after <= later.result.report.trigger
    reachable = agent.reachable(agent.turns[-1])
    assert all(needle(stage) in reachable for stage in range(12))
