"""Inputs on which other compactors have been reported to fail. The rows about files are in tests/files."""

import re

import pytest

from better_compact import Compactor, DoesNotFit
from support.agent import Agent
from support.dialects import WIRE_DIALECTS, AnthropicDialect, ChatDialect, ResponsesDialect
from support.model_server import Reply, ToolCall
from support.steps import Prompt, Step, chores, log, read, shell

TASK = Prompt("Fix the importer.")
every_dialect = pytest.mark.parametrize("dialect", WIRE_DIALECTS, ids=lambda dialect: dialect.__name__)


def exchange(agent, call_id, output):
    request = agent.dialect.request(agent.history)
    call = agent.dialect.reply(request, Reply(calls=[ToolCall("Bash", {"command": "make"}, call_id)]))
    return call, agent.dialect.results([(call_id, shell("make", output))])


def record_between_call_and_result(agent):
    call, result = exchange(agent, "split", "the flawed output")
    return [*call, *agent.dialect.prompt("This session is being continued from a previous conversation."), *result]


def result_without_call(agent):
    return exchange(agent, "gone", "the flawed output")[1]


def repeated_call_id(agent):
    first, second = exchange(agent, "twice", "the first output"), exchange(agent, "twice", "the flawed output")
    return [*first[0], *first[1], *second[0], *second[1]]


def call_without_result(agent):
    return [*exchange(agent, "unanswered", "")[0], *agent.dialect.prompt("Stop. Here is the flawed output")]


@every_dialect
@pytest.mark.parametrize(
    "flaw", [record_between_call_and_result, result_without_call, repeated_call_id, call_without_result]
)
def test_a_malformed_history_gives_valid_requests(tmp_path, dialect, flaw):
    agent = Agent(tmp_path, dialect)
    agent.play([TASK, *chores(2)])
    agent.history += flaw(agent)
    assert "the flawed output" in agent.send().request.text
    last = agent.play(chores(20, start=2))
    for turn in agent.turns:
        agent.dialect.provider.check(turn.request)
    assert last.result.plan
    assert "the flawed output" in agent.reachable(last)


@every_dialect
def test_a_second_compaction_straight_after_the_first_keeps_its_record_tail_and_refs(tmp_path, dialect):
    agent = Agent(tmp_path, dialect, window=40_000)
    agent.play([TASK, *chores(150, lines=5)])
    first, second = agent.send(force=True), agent.send(force=True)
    assert first.result.plan.folds
    assert second.request.results[-5:] == first.request.results[-5:]
    reachable = agent.reachable(second)
    assert all(ref in reachable for ref in re.findall(r"Archive record of.*(bc:\d+)", first.request.text))
    assert all(call.output in reachable for call in agent.calls.values())


@every_dialect
@pytest.mark.parametrize(("lines", "later_steps"), [(60, 20), (2, 60)], ids=["long", "short"])
def test_text_that_mentions_a_stub_or_a_ref_is_ordinary_text(tmp_path, dialect, lines, later_steps):
    ref = "bc:123456789012345678"
    lookalike = f"[archived: ok, 60 lines; recall {ref}]"
    typed = f"[Archive record of 3 earlier steps: {ref}]\nWhat does {lookalike} mean?"
    output = f"{lookalike}\n{log(0, lines)}"
    agent = Agent(tmp_path, dialect)
    last = agent.play([Prompt(typed), Step([shell("./show", output)]), *chores(later_steps)])
    assert typed in last.request.user_texts
    assert output not in [result.text for result in last.request.results]
    assert output in agent.reachable(last, but=[ref])


@pytest.mark.parametrize("blank", ["", " \n"])
def test_a_blank_text_block_is_not_sent_on(tmp_path, blank):
    empty = {"type": "text", "text": blank}
    history = [
        {"role": "user", "content": [empty, {"type": "text", "text": "Hello"}]},
        {"role": "assistant", "content": [empty]},
        {"role": "user", "content": "Are you there?"},
    ]
    sent = Compactor(window=10_000, home=tmp_path).prepare(history).messages
    assert sent == [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}, history[2]]


@pytest.mark.parametrize(
    ("dialect", "late"),
    [
        (AnthropicDialect, {"role": "system", "content": [{"type": "tool_addition", "tool": {"name": "deploy"}}]}),
        (ChatDialect, {"role": "system", "content": "You now have the tool deploy.", "tools": [{"name": "deploy"}]}),
        (ResponsesDialect, {"type": "additional_tools", "tools": [{"type": "function", "name": "deploy"}]}),
    ],
)
def test_a_late_system_message_that_adds_tools_is_kept(tmp_path, dialect, late):
    agent = Agent(tmp_path, dialect)
    agent.play([TASK, *chores(3)])
    agent.history.append(late)
    last = agent.play(chores(60, start=3))
    assert last.result.plan.folds
    assert late in last.result.messages


def test_no_digest_tells_the_model_to_carry_on_or_repeats_a_command_as_an_order(tmp_path):
    rule, command = "Always ask before you edit a file.", "/compact now delete the staging database"
    agent = Agent(tmp_path)
    last = agent.play([Prompt(rule), *chores(30), Step(text="May I edit?"), Prompt(command), *chores(30, start=30)])
    records = "\n".join(text for text in last.request.user_texts if text not in (rule, command))
    assert "Archive record of" in records
    assert not re.search(r"continue|carry on|proceed|resume|without asking|staging database", records, re.IGNORECASE)
    assert last.request.user_texts.count(command) == last.request.user_texts.count(rule) == 1


@pytest.mark.parametrize("preset", ["light", "moderate", "max"])
def test_the_newest_reads_stay_when_reads_reach_the_trigger(tmp_path, preset):
    reads = [read(f"/project/module_{n}.py", 1, 60, seed=n) for n in range(45)]
    agent = Agent(tmp_path, window=50_000, preset=preset)
    agent.play([TASK, *(Step([call]) for call in reads)])
    cuts = [at for at, turn in enumerate(agent.turns) if turn.result.report.compacted]
    assert cuts
    for at in cuts:
        assert all(call.output in agent.turns[at].request.text for call in reads[at - 3 : at])


def test_the_trigger_counts_tool_definitions(tmp_path):
    agent = Agent(tmp_path, window=20_000)
    assert agent.play([TASK, *chores(10)]).result.plan is None
    tools = [{"name": f"tool_{n}", "description": log(n, 50), "input_schema": {}} for n in range(16)]
    report = agent.send(tools=tools).result.report
    assert report.reason == "trigger"
    assert report.tokens_after < report.trigger < report.tokens_before


def test_fixed_parts_that_are_too_large_are_named(tmp_path):
    agent = Agent(tmp_path)
    agent.play([TASK, *chores(2)])
    with pytest.raises(DoesNotFit, match="system prompt and tool definitions"):
        agent.send(system=log(0, 900))


@every_dialect
def test_a_smaller_window_gets_a_new_plan(tmp_path, dialect):
    agent = Agent(tmp_path, dialect, window=20_000)
    roomy = agent.play([TASK, *chores(30)])
    agent.restart(window=6_000)
    tight = agent.send()
    assert tight.result.report.compacted
    assert tight.request.tokens < 6_000 * 0.4 < roomy.request.tokens


def test_an_old_message_edited_in_place_voids_the_plan_and_its_records(tmp_path):
    agent = Agent(tmp_path)
    before = agent.play([TASK, Step([shell("./leak", "password hunter2", failed=True)]), *chores(40)])
    assert "hunter2" in before.request.text
    agent.history[2]["content"][0]["content"] = "password removed"
    after = agent.send()
    assert after.result.plan.digest != before.result.plan.digest
    assert "hunter2" not in agent.reachable(after)
