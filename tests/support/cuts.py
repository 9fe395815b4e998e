"""A made-up session that is cut several times, with default settings."""

import pytest

from support.agent import Agent
from support.dialects import WIRE_DIALECTS, AnthropicDialect
from support.host_dialects import HOST_DIALECTS
from support.model_server import Reply, ToolCall
from support.steps import Call, Prompt, Step, chores

every_dialect = pytest.mark.parametrize("dialect", WIRE_DIALECTS + HOST_DIALECTS, ids=lambda each: each.__name__)
both_ways = pytest.mark.parametrize("rewritten", [False, True], ids=["replayed", "rewritten"])


def after_cuts(home, events, dialect=AnthropicDialect, *, cuts=1, rewritten=False, before=(), **options):
    """The agent, after the events and some chores before each cut. A `rewritten` history keeps each cut's result."""
    agent = Agent(home, dialect, **{"window": 200_000, **options})
    agent.history += before
    extend(agent, events)
    for cut in range(cuts):
        cut_again(agent, rewritten=rewritten, start=900 + 20 * cut)
    return agent


def extend(agent, events):
    """Add to the history, without the requests that would come between."""
    request = agent.dialect.request(agent.dialect.opening() + agent.dialect.prompt("Go."))
    for event in events:
        if isinstance(event, Prompt):
            agent.history += agent.dialect.prompt(event.text)
            continue
        step = Step([event]) if isinstance(event, Call) else event
        answered = [(f"call_{len(agent.calls) + n}", call) for n, call in enumerate(step.calls)]
        agent.calls.update(answered)
        calls = [ToolCall(call.name, call.arguments, call_id) for call_id, call in answered]
        agent.history += agent.dialect.step(request, Reply(step.text, calls, step.thinking), answered)


def cut_again(agent, *, rewritten=False, start=2_000):
    extend(agent, chores(6, lines=150, start=start))
    result = agent.send(force=True).result
    assert result.report.compacted and result.plan.folds
    if rewritten:
        agent.history = list(result.messages)
    return agent.turns[-1].request.text


def view_after(home, *events, **options):
    return after_cuts(home, events, **options).turns[-1].request.text
