import copy
import json
import re

import pytest
from hypothesis import given, settings

from better_compact import Compactor, InvalidInput
from better_compact.core.layout import Change
from better_compact.formats.conversation import Conversation
from better_compact.formats.detection import format_named
from better_compact.hosts.opencode.v1.export import in_context
from support.opencode_messages import assistant, damaged, filler, native_compaction, reasoning, text, tool, user

FORMAT = format_named("opencode")
PICTURE = {"type": "file", "mime": "image/png", "url": "data:image/png;base64,QUJD"}
PLAN_MODE = text("<system-reminder>\nPlan mode: change nothing.\n</system-reminder>", synthetic=True)


def work(steps, first=0):
    return [assistant(tool("bash", filler(n, 150), command=f"run {n}")) for n in range(first, first + steps)]


def items(*messages):
    return Conversation(FORMAT, messages).history.items


@pytest.fixture
def compactor(tmp_path):
    return Compactor(window=30_000, preset="light", home=tmp_path)


def prepare(compactor, messages):
    return compactor.prepare(messages, session="s", format="opencode")


@pytest.mark.parametrize(("metadata", "failed"), [({"exit": 1}, True), ({"exit": None}, True), ({"exit": 0}, False)])
def test_a_completed_shell_command_fails_by_its_exit_status(compactor, metadata, failed):
    call = tool("bash", filler(1, 300), state={"metadata": metadata}, command="make")
    assert items(assistant(call))[0].failed is failed
    mended = assistant(tool("bash", "Built.", command="make"))
    sent = prepare(compactor, [user("Go"), assistant(call), mended, *work(14)]).messages
    assert sent[1]["parts"][1]["state"]["output"].startswith("[archived: failed" if failed else "[archived: 300 lines")


def test_only_what_is_sent_is_counted():
    big = filler(1, 500)
    unsent = [
        user(text(big, ignored=True), {"type": "file", "mime": "text/plain", "url": big}, {"type": "agent"}),
        assistant(text(big), error={"name": "APIError"}),
        assistant(reasoning(big), error={"name": "MessageAbortedError"}),
        assistant({"type": "patch", "files": [big]}, text("")),
    ]
    assert items(*unsent) == ()
    hidden = [{"metadata": {"output": big}}, {"output": big, "time": {"compacted": 5}}]
    assert all(items(assistant(tool("bash", "ok", state=state)))[0].tokens < 50 for state in hidden)
    assert items(assistant(text(big), error={"name": "MessageAbortedError"}))[0].tokens > 1_000


@pytest.mark.parametrize(
    "state",
    [
        {"attachments": [PICTURE], "metadata": {"loaded": ["AGENTS.md"]}},
        {"time": {"start": 1, "end": 2, "compacted": 3}},
        {"status": "error", "error": "No such file"},
        {"status": "error", "error": "Aborted", "metadata": {"interrupted": True, "output": "half"}},
        {"status": "running"},
    ],
)
def test_a_stub_is_what_the_model_sees_in_every_state(state):
    message = assistant(tool("write", "done", state=state, filePath="a", content="long"))
    before = copy.deepcopy(message)
    call, result = FORMAT.parts(message)
    changed = FORMAT.rewrite(message, [(result, Change(text="stub"))])
    new_call, new_result = FORMAT.parts(changed)
    assert (new_call.arguments, new_result.content, new_result.failed) == (call.arguments, "stub", result.failed)
    assert "AGENTS.md" not in json.dumps(changed)
    assert message == before


def test_the_skill_in_use_and_the_latest_todo_state_stay(tmp_path):
    todos = [tool("todowrite", "saved", todos=[{"content": filler(n, 20)}]) for n in (1, 2)]
    skill = tool("skill", filler(3, 300))
    messages = [user("Go"), assistant(todos[0]), assistant(skill), assistant(todos[1]), *work(3)]
    first = prepare(Compactor(window=38_000, home=tmp_path / "a"), [*messages, *work(30)])
    assert first.plan.folds and messages[2] in first.messages

    deep = prepare(Compactor(window=5_000, home=tmp_path / "b"), [*messages, *work(150)])
    states = [part["state"] for message in deep.messages for part in message["parts"] if "state" in part]
    assert todos[1]["state"] in states and todos[0]["state"] not in states


def test_plan_modes_reminder_moves_without_voiding_the_plan(compactor):
    prompt, steps = user("Think it over"), work(15)
    reminded = {**prompt, "parts": [*prompt["parts"], PLAN_MODE]}
    first = prepare(compactor, [reminded, *steps])
    second = prepare(compactor, [prompt, *steps, user("And then?", PLAN_MODE)])
    assert first.report.compacted and first.messages[0] == reminded
    assert second.plan == first.plan and not second.report.compacted


def test_a_mentioned_file_that_is_too_large_can_be_recalled_and_typed_text_and_pictures_stay(compactor):
    prompt = user("Look at @a.py", text(filler(5, 2_000), synthetic=True), PICTURE)
    typed, file, picture = prepare(compactor, [prompt, *work(40)]).messages[0]["parts"]
    assert typed == prompt["parts"][0]
    assert compactor.recall(re.search(r"bc:\d+", file["text"])[0]) == filler(5, 2_000)
    assert picture == prompt["parts"][2]


def test_openai_reasoning_leaves_only_with_its_step(compactor):
    tied = reasoning(filler(1, 100), openai={"itemId": "rs_1", "reasoningEncryptedContent": "x" * 600})
    steps = [assistant(tied, tool("bash", "ok", command=f"run {n}")) for n in range(30)]
    result = prepare(compactor, [user("Go"), *steps])
    kept = [message for message in result.messages if message["info"]["role"] == "assistant"]
    assert result.report.compacted and all(message["parts"][1]["type"] == "reasoning" for message in kept)


def test_a_native_summary_outlasts_the_deepest_cut(tmp_path):
    boundary = native_compaction(filler(0, 40))
    result = prepare(Compactor(window=6_000, home=tmp_path), [*boundary, user("Go on"), *work(300)])
    assert result.plan.folds and result.messages[:2] == boundary


def test_context_starts_at_the_last_finished_native_compaction():
    old, tail = work(2), work(2)
    failed = [user({"type": "compaction"})]
    failed.append(assistant(summary=True, parentID=failed[0]["info"]["id"], error={"name": "APIError"}))
    assert in_context([*old, *tail, *native_compaction("S"), user("a")]) == [4, 5, 6]
    assert in_context([*old, *tail, *native_compaction("S", tail[0]), *failed]) == [4, 5, 2, 3, 6, 7]
    assert in_context([*old, *failed]) == [0, 1, 2, 3]


def test_a_call_that_could_not_be_rewritten_is_refused_when_it_is_read():
    with pytest.raises(InvalidInput, match="metadata and time must be objects"):
        items(assistant(tool("read", "text", state={"metadata": True})))


def test_whatever_marks_a_summary_for_opencode_pins_it():
    assert items(assistant("So far", summary=1))[0].part.pinned


SAMPLE = [
    user("Go", PICTURE, text("file", synthetic=True, metadata={})),
    assistant(reasoning("hm", openai={"reasoningEncryptedContent": "x"}), text("so"), error=None),
    assistant(tool("read", filler(1, 300), state={"attachments": [PICTURE]}, filePath="a", offset=1)),
    assistant(tool("bash", "", state={"status": "error", "error": filler(2, 300)}, command="x") | {"metadata": {}}),
    *work(2),
]


@settings(max_examples=300)
@given(damaged(SAMPLE))
def test_damaged_messages_are_compacted_or_refused_in_words(tmp_path_factory, messages):
    conversation = None
    try:
        conversation = Conversation(FORMAT, messages)
    except InvalidInput as error:
        assert "not in the opencode format" in str(error)
    if conversation:
        result = prepare(Compactor(window=9_000, home=tmp_path_factory.mktemp("store")), messages)
        assert result.report.warnings == ()
        Conversation(FORMAT, result.messages)
