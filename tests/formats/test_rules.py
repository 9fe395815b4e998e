"""Each provider's rules, against the scripted server's checks of them."""

import base64
import json
import tempfile
import zlib
from itertools import pairwise

import pytest
from hypothesis import settings

from better_compact import Compactor
from better_compact.core.history import Kind
from better_compact.formats.conversation import Conversation
from better_compact.formats.detection import format_named
from support import opencode_messages as opencode
from support import pi_messages as pi
from support import shapes
from support.agent import Agent
from support.dialects import WIRE_DIALECTS, AnthropicDialect, ChatDialect, ResponsesDialect
from support.host_dialects import ClaudeCodeDialect, CodexDialect, OpenCodeDialect, PiDialect
from support.model_server import Reply, ToolCall
from support.steps import Prompt, Step, chores, log, session_for, shell, todos


def history_of(format, messages):
    return Conversation(format_named(format), messages).history


def turns(count, steps=4):
    """Each with a prompt, some work and a final reply, all with reasoning."""
    events = []
    for n in range(count):
        work = [Step(step.calls, thinking=log(n, 3)) for step in chores(steps, start=n * steps)]
        events += [Prompt(f"Do part {n}."), *work, Step(text=f"Part {n} is done.", thinking=log(n, 8))]
    return [*events, Prompt("Go on.")]


def played(home, dialect, events, **options):
    agent = Agent(home, dialect, **options)
    agent.play(events)
    for turn in agent.turns:
        agent.dialect.provider.check(turn.request)
    return agent


@pytest.mark.parametrize("dialect", shapes.SHAPES, ids=lambda dialect: dialect.__name__)
@pytest.mark.parametrize("preset", ["auto", "light", "max"])
@pytest.mark.parametrize("number", range(settings.default.max_examples // 50))
def test_every_request_is_valid_and_extends_the_last(dialect, preset, number):
    events = session_for(f"{dialect.__name__} {preset} {number}")
    with tempfile.TemporaryDirectory() as home:
        agent = played(home, dialect, events, preset=preset, window=9_000)
        agent.restart()
        agent.send()
    for earlier, later in pairwise(agent.turns):
        assert not [warning for warning in later.result.report.warnings if "fail" in warning]
        before, after = ([block.identity for block in turn.request.blocks] for turn in (earlier, later))
        assert later.result.report.compacted or after[: len(before)] == before
    last = agent.turns[-1].request
    assert all(event.text in last.user_texts for event in events if isinstance(event, Prompt))
    assert "No result was recorded" not in last.text


# System messages between steps.


def test_orders_between_steps_stay_and_reminders_yield_to_the_newest(tmp_path):
    agent = played(tmp_path, shapes.SystemMessages, turns(10))
    last = agent.send(force=True)

    agent.dialect.provider.check(last.request)
    system = "\n".join(block.text for block in last.request.blocks if block.role == "system")
    raw = [message["content"] for message in agent.history if message["role"] == "system"]
    reminders = [text for text in raw if "tokens left" in text]
    assert all(text in system for text in raw if text not in reminders)
    assert reminders[-1] in system
    assert system.count("tokens left") < len(reminders) // 4


def test_a_system_message_that_the_client_stranded_is_moved(tmp_path):
    system, hello = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}
    history, compactor = [hello, system, hello], Compactor(window=9_000, home=tmp_path)

    first = compactor.prepare(history).messages
    second = compactor.prepare([*history, {"role": "assistant", "content": "Hi"}, hello]).messages

    assert [message["role"] for message in first] == ["user", "user", "system"]
    assert second[:3] == first


@pytest.mark.parametrize("dialect", [ChatDialect, ResponsesDialect, shapes.ClaudeOverChat])
def test_the_plan_holds_when_the_system_messages_date_changes(tmp_path, dialect):
    agent = played(tmp_path, dialect, turns(4))
    before = agent.turns[-1]
    agent.history[0] = {**agent.history[0], "content": "Today is Tuesday."}

    after = agent.send()

    agent.dialect.provider.check(after.request)
    assert after.request.blocks[0].text == "Today is Tuesday."
    assert after.request.tokens <= before.request.tokens
    assert dialect is shapes.ClaudeOverChat or after.result.plan == before.result.plan is not None


# Reasoning.


@pytest.mark.parametrize("dialect", [shapes.ClaudeOverChat, shapes.ClaudeInPi])
def test_claudes_thinking_leaves_at_a_cut_in_any_dialect(tmp_path, dialect):
    cuts = [turn for turn in played(tmp_path, dialect, turns(4)).turns if turn.result.report.compacted]

    assert cuts
    assert not any(turn.request.of_kind("thinking") for turn in cuts)


@pytest.mark.parametrize("dialect", [shapes.DeepSeekChat, shapes.DeepSeekMessages])
def test_deepseek_gets_the_reasoning_of_each_reply_even_under_another_models_plan(tmp_path, dialect):
    agent = Agent(tmp_path, dialect, model="claude-opus-5-5")
    assert not agent.play(turns(4)).request.text.count(log(0, 8))

    agent.restart(model=dialect.model)
    request = agent.send().request

    agent.dialect.provider.check(request)
    assert log(0, 8) in request.text


@pytest.mark.parametrize(
    ("format", "reply"),
    [
        (
            "anthropic",
            lambda seal: {"role": "assistant", "content": [{"type": "thinking", "thinking": "", "signature": seal}]},
        ),
        ("openai-chat", lambda seal: {"role": "assistant", "content": "Hm", "reasoning_details": [{"data": seal}]}),
        ("openai-responses", lambda seal: {"type": "reasoning", "id": seal, "summary": []}),
        ("pi", lambda seal: pi.assistant({"type": "thinking", "thinking": "", "thinkingSignature": seal})),
        ("opencode", lambda seal: opencode.assistant(opencode.reasoning("", anthropic={"signature": seal}))),
    ],
)
def test_omitted_reasoning_is_an_item_with_a_ref_of_its_own(format, reply):
    one, other = (history_of(format, [reply(seal)]).items[0] for seal in ("b25l", "dHdv"))

    assert one.kind is other.kind is Kind.REASONING
    assert one.ref != other.ref


# What belongs to a step.


def test_server_tools_results_leave_and_the_answers_after_them_stay(tmp_path):
    events = [each for n in range(40) for each in (Prompt(f"Look up {n}."), Step(text=f"Answer {n}."))]
    agent = played(tmp_path, shapes.ServerTools, [*events, Prompt("Thanks.")], window=8_000)

    last = agent.turns[-1]
    said = [block.text for block in last.request.of_kind("text") if block.role == "assistant"]
    assert said == [f"Answer {n}." for n in range(40)]
    assert log(1, 25) not in json.dumps(last.result.messages).replace("\\n", "\n")
    assert log(1, 25) in agent.reachable(last)
    assert "<said>" not in "".join(text for text in last.request.user_texts if "earlier step" in text)


def test_an_async_call_is_left_open_and_its_late_result_is_seen(tmp_path):
    call = {"type": "function_call", "call_id": "slow", "name": "deploy", "arguments": "{}", "async": True}
    result = {"type": "function_call_output", "call_id": "slow", "output": "Deployed."}
    agent = Agent(tmp_path, ResponsesDialect)
    agent.history += [*agent.dialect.prompt("Deploy."), call, *agent.dialect.prompt("Meanwhile, run the jobs.")]
    waiting = agent.play(chores(12))
    agent.history.append(result)

    answered = agent.send()

    assert [item for item in waiting.result.messages if item.get("call_id") == "slow"] == [call]
    assert answered.result.plan is not None
    assert answered.result.messages == [*waiting.result.messages, result]


def test_mistral_gets_records_with_the_prompt_and_no_invented_reply(tmp_path):
    agent = played(tmp_path, shapes.Mistral, [Prompt("Go."), Step([todos("Ship")]), *chores(20)])

    prompt = agent.turns[-1].result.messages[1]["content"]
    assert prompt[0]["text"] == "Go."
    assert [block["text"][:15] for block in prompt[1:]] == ["[Archive record"] * (len(prompt) - 1) != []
    assert not [block for block in agent.turns[-1].request.of_kind("text") if block.role == "assistant"]


def test_mistral_is_answered_validly_even_when_the_conversation_gives_way(tmp_path):
    talk = [each for n in range(25) for each in (Prompt(log(n, 12)), Step(text=log(n + 100, 12)))]
    agent = played(
        tmp_path, shapes.Mistral, [Prompt("Go."), Step([todos("Ship")]), Step(text="Noted."), *talk, Prompt("End")]
    )

    assert log(0, 12) not in agent.turns[-1].request.text


# Flaws that the history already has.

HOSTS = [PiDialect, CodexDialect, ClaudeCodeDialect]


def step_of(dialect, call_id):
    reply = Reply(calls=[ToolCall("Bash", {}, call_id)])
    return dialect.step(dialect.request([]), reply, [(call_id, shell("ls", f"output of {call_id}"))])


def mended(home, dialect, history):
    sent = Compactor(window=30_000, home=home).prepare(history, format=dialect.format).messages
    dialect.provider.check(request := dialect.request(sent))
    return request


@pytest.mark.parametrize("dialect", [*WIRE_DIALECTS, *HOSTS])
def test_a_result_with_no_call_becomes_a_record(tmp_path, dialect):
    dialect = dialect()
    request = mended(tmp_path, dialect, [*dialect.prompt("Go"), step_of(dialect, "gone")[-1], *dialect.prompt("Well?")])

    assert not request.results
    assert any(text.startswith("[Archive record") and "output of gone" in text for text in request.user_texts)


@pytest.mark.parametrize("dialect", [*WIRE_DIALECTS, PiDialect, CodexDialect])
@pytest.mark.parametrize("comes_late", [False, True])
def test_a_call_that_was_passed_over_gets_a_result(tmp_path, dialect, comes_late):
    dialect = dialect()
    call, result = step_of(dialect, "c")
    request = mended(tmp_path, dialect, [*dialect.prompt("Go"), call, *dialect.prompt("Well?"), *[result] * comes_late])

    assert [block.text for block in request.results] == ["output of c" if comes_late else "No result was recorded."]


@pytest.mark.parametrize("dialect", [*WIRE_DIALECTS, *HOSTS, OpenCodeDialect])
def test_a_blank_block_is_left_out(tmp_path, dialect):
    dialect = dialect()
    step = dialect.step(dialect.request([]), Reply(" \n", [ToolCall("Bash", {}, "c")]), [("c", shell("ls", "ok"))])
    request = mended(tmp_path, dialect, [*dialect.prompt("Go"), *dialect.prompt("  "), *step])

    assert "  " not in request.user_texts
    assert len(request.results) == 1


# Sizes.


@pytest.mark.parametrize(
    ("dialect", "checkpoint"),
    [
        (ResponsesDialect, {"type": "compaction", "encrypted_content": "Qz3x" * 500_000}),
        (
            AnthropicDialect,
            {
                "role": "assistant",
                "content": [{"type": "compaction", "content": "So far.", "encrypted_content": "Qz3x" * 50_000}],
            },
        ),
    ],
)
def test_nothing_before_a_providers_checkpoint_counts(tmp_path, dialect, checkpoint):
    agent = Agent(tmp_path, dialect, window=12_000)
    agent.play([Prompt("Go."), *chores(16)])
    agent.history += [checkpoint, *agent.dialect.prompt("Go on.")]

    assert 0 < agent.send().result.report.raw_tokens < 4_100
    last = agent.play(chores(20, start=16))

    agent.dialect.provider.check(last.request)
    assert any(message is checkpoint for message in last.result.messages)
    assert last.request.tokens < 12_000


@pytest.mark.parametrize("compressed", [False, True])
def test_a_pdf_counts_by_its_pages(compressed):
    def tokens(pages):
        objects = b"<</Type/Pages>>" + b"<</Type /Page /Parent 1 0 R>>" * pages
        body = b"<</Type/ObjStm/Filter/FlateDecode>>stream\n" + zlib.compress(objects) if compressed else objects
        source = {
            "type": "base64",
            "media_type": "application/pdf",
            "data": base64.b64encode(b"%PDF-1.7\n" + body).decode(),
        }
        return history_of("anthropic", [{"role": "user", "content": [{"type": "document", "source": source}]}]).tokens

    assert 1_500 < tokens(1) < 3_000
    assert tokens(60) == pytest.approx(60 * tokens(1), rel=0.01)
