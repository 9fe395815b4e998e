"""The eight promises, on random sessions in every format."""

import copy
import json
import tempfile
from contextlib import contextmanager
from itertools import pairwise
from unittest import mock

import pytest
from hypothesis import settings

from better_compact.core.text import readable
from support.agent import Agent
from support.dialects import SYSTEM, UNKNOWN_FIELD, WIRE_DIALECTS
from support.host_dialects import HOST_DIALECTS
from support.steps import Prompt, Step, session_for

PRESETS = "auto", "light", "auto", "max"
ROUNDS = settings.default.max_examples // 12
"""Sessions in each format. The thorough profile plays more."""
BREAKABLE = "better_compact.core.ladder.stages_for", "better_compact.store.archive.FolderArchive.add"
SESSIONS = [(dialect, n) for dialect in WIRE_DIALECTS + HOST_DIALECTS for n in range(ROUNDS)]


def named(session):
    return f"{session[0].__name__}-{session[1]}"


any_session = pytest.mark.parametrize("session", SESSIONS, ids=named)


def drawn(session, purpose):
    """No two formats, and no two tests that play by themselves, get the same events."""
    dialect, number = session
    return dialect, PRESETS[number % len(PRESETS)], session_for(f"{named(session)} {purpose}")


@pytest.fixture(scope="module", params=SESSIONS, ids=named)
def agent(request, tmp_path_factory):
    """Each session is played once, for all the promises that only look at it."""
    dialect, preset, events = drawn(request.param, "looked at")
    agent = Agent(tmp_path_factory.mktemp("store"), dialect, preset=preset)
    agent.events = events
    agent.play(events)
    assert not [warning for turn in agent.turns for warning in turn.result.report.warnings]
    return agent


@contextmanager
def new_agent(dialect, preset):
    with tempfile.TemporaryDirectory() as home:
        yield Agent(home, dialect, preset=preset)


@any_session
def test_nothing_is_lost_across_restarts_and_forks(session):
    dialect, preset, events = drawn(session, "forked")
    with new_agent(dialect, preset) as agent:
        agent.play(events[: len(events) // 2])
        agent.restart()
        agent.session = "fork"
        agent.play(events[len(events) // 2 :])
        last = agent.send(force=True)
        agent.restart()
        reachable = agent.reachable(last)
    for step in (event for event in events if isinstance(event, Step)):
        assert step.text in reachable
        assert (step.thinking or "") in reachable
    shown = {block.call_id for block in last.request.calls}
    for call_id, call in agent.calls.items():
        assert call.output in reachable
        for key, value in call.arguments.items():
            assert call_id in shown or readable({key: value}) in reachable


def test_the_conversation_instructions_and_todo_state_stay(agent):
    for turn in agent.turns:
        raw = agent.dialect.request(turn.history)
        assert [text for text in turn.request.user_texts if text in raw.user_texts] == raw.user_texts
        replies = [block.text for block in raw.blocks if block.role == "assistant" and block.text.endswith("is done.")]
        assert [block.text for block in turn.request.blocks if block.text in replies] == replies
        assert (SYSTEM in turn.request.text) == (SYSTEM in raw.text)
        for latest_todos in [call for call in raw.calls if call.name == "TodoWrite"][-1:]:
            assert latest_todos.text in [call.text for call in turn.request.calls]


def test_every_request_is_valid(agent):
    for turn in agent.turns:
        agent.dialect.provider.check(turn.request)
        assert [block.call_id for block in turn.request.calls] == [block.call_id for block in turn.request.results]


def test_nothing_is_put_in_the_assistants_mouth(agent):
    steps = [event for event in agent.events if isinstance(event, Step)]
    own_words = {step.text for step in steps} | {step.thinking for step in steps}
    typed = {event.text for event in agent.events if isinstance(event, Prompt)}
    for turn in agent.turns:
        for block in turn.request.blocks:
            if block.kind == "call":
                assert json.loads(block.text) == agent.calls[block.call_id].arguments
            elif block.role == "assistant":
                assert block.text in own_words
            elif block.role == "user":
                assert block.text in typed or block.text.startswith("[Archive record")


def test_it_fits_and_no_stage_grows_the_context(agent):
    for turn in agent.turns:
        report = turn.result.report
        assert turn.request.tokens <= report.window
        assert report.tokens_after <= report.tokens_before <= report.raw_tokens
        assert all(freed > 0 for freed in report.stages.values())
    for earlier, later in pairwise(agent.turns):
        added = agent.dialect.request(later.history).tokens - agent.dialect.request(earlier.history).tokens
        assert later.request.tokens <= earlier.request.tokens + added


def test_the_prefix_is_stable_and_pruned_content_never_returns(agent):
    for earlier, later in pairwise(agent.turns):
        before, after = ([block.identity for block in turn.request.blocks] for turn in (earlier, later))
        if not later.result.report.compacted:
            assert after[: len(before)] == before
        pruned = {block.identity for block in agent.dialect.request(earlier.history).blocks}.difference(before)
        assert pruned.isdisjoint(after)


def test_untouched_content_is_untouched(agent):
    original = copy.deepcopy(agent.history)
    sent = agent.compactor.prepare(agent.history, agent.session, agent.dialect.format, agent.now, force=True).messages
    assert agent.history == original
    marked = [message for message in agent.history if UNKNOWN_FIELD.items() <= message.items()]
    assert len(marked) == sum(isinstance(event, Prompt) for event in agent.events)
    assert [message for message in sent if message in marked] == marked


@any_session
def test_a_failure_sends_the_last_valid_plan_and_is_told_once(session):
    dialect, preset, events = drawn(session, "broken")
    broken = BREAKABLE[session[1] // 2 % 2]
    with new_agent(dialect, preset) as agent:
        healthy = agent.play(events[: len(events) // 2])
        count = len(agent.turns)
        with mock.patch(broken, side_effect=OSError("broken")) as failure:
            agent.play(events[len(events) // 2 :])
    later = agent.turns[count:]
    for turn in later:
        agent.dialect.provider.check(turn.request)
        assert turn.result.plan == healthy.result.plan
    told = [warning for turn in later for warning in turn.result.report.warnings if "over the window" not in warning]
    assert len(told) == int(failure.called)
    for report in (turn.result.report for turn in later):
        assert ("over the window" in str(report.warnings)) == (report.tokens_after > report.window)
