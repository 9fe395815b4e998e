import json
from contextlib import suppress

import pytest
from hypothesis import given

from better_compact import InvalidInput
from better_compact.core.actions import Verb
from better_compact.core.history import Kind
from better_compact.files.reading import read_session
from better_compact.formats.conversation import Conversation
from better_compact.hosts.opencode.format import FORMAT
from better_compact.hosts.opencode.usage import USAGE
from support.opencode2_messages import assistant, export, file, message, native_compaction, tool, user
from support.opencode_messages import damaged, filler
from support.sandbox import invoke

THOUGHT = {"type": "reasoning", "text": "", "native": {"itemId": "rs_1", "reasoningEncryptedContent": "x" * 600}}


def work(first, stop):
    return [
        assistant(THOUGHT, f"Step {n}.", tool("shell", filler(n, 150), command=f"cat {n}"), usage=90_000)
        for n in range(first, stop)
    ]


def every_kind():
    files = [file("big.txt", filler(1, 900)), file("a.png", "x" * 999, "image/png"), file("small.txt", "Small.")]
    return [
        user("Look.", files=files, skills=[{"id": "tidy", "name": "tidy", "text": filler(2, 300)}]),
        message("system", text="The date has changed."),
        assistant(tool("read", error=filler(3, 200), path="absent"), tool("shell", "no", "Exited with code 3")),
        message("shell", command="make", status="exited", output={"output": filler(4, 900)}),
        message("synthetic", text="Instructions from: /p/sub/AGENTS.md\nBe brief.", metadata={"instruction": {}}),
        message("synthetic", text=filler(5, 300), metadata={"source": "subagent"}),
        assistant("Looked."),
        message("idle", outcome="succeeded"),
    ]


def items(messages):
    return Conversation(FORMAT, messages).history.items


def test_an_export_is_compacted_again_and_again_and_restored(tmp_path):
    dropped = [user("The first task"), *work(0, 2)]
    kept = [native_compaction("So far so good."), *every_kind(), user("Go on"), *work(2, 30)]
    path = tmp_path / "export.json"
    path.write_text(original := json.dumps(export(dropped + kept)))
    for target in (30_000, 6_000, 2_500):
        report = json.loads(invoke("compact", path, "--json", "--target-tokens", target).stdout)
        stored = read_session(path).stored
        assert report["tokens_after"] < report["tokens_before"] and stored[:4] == dropped + kept[:1]
        assert [each["text"] for each in stored if each["type"] == "user" and each["text"]][1:] == ["Look.", "Go on"]
        assert len({each["id"] for each in stored}) == len(stored) and not any("sent" in each for each in stored)
        assert "Be brief." in json.dumps(stored) and json.dumps(stored).count('"notice"') == 1
        assert stored[-1]["tokens"]["input"] + stored[-1]["tokens"]["cache"]["read"] <= report["tokens_after"]
    assert invoke("restore", path).exit_code == 0 and path.read_text() == original


@given(document=damaged(export([*every_kind()[1:3], user("Go", files=[file("a", "b")]), native_compaction("S.")])))
def test_a_damaged_export_is_read_or_refused_in_plain_words(document, tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "export.json"
    path.write_text(json.dumps(document))
    with suppress(InvalidInput):
        Conversation(FORMAT, read_session(path).recorded())
    assert "Traceback" not in invoke("compact", path, "--target-tokens", 1_000).output


def test_the_stored_message_says_who_wrote_each_text():
    typed = "Attached file: is what I typed"
    prompt = user(typed, files=[file("a.png", "x", "image/png")], skills=[{"id": "s", "name": "s", "text": "Do so."}])
    assert [item.kind for item in items([prompt])] == [Kind.SKILL, Kind.PROMPT, Kind.EVENT, Kind.EVENT]
    assert [item.kind for item in items([message("synthetic", text="Please stop.")])] == [Kind.REMINDER]


def test_what_a_plugin_adds_to_one_request_is_no_part_of_the_history():
    added = {"sent": [{"role": "user", "content": [{"type": "text", "text": "You are in Plan mode."}]}]}
    first, second = user("One"), user("Two")
    assert [item.content for item in items([first, added, second])] == ["One", "Two"]


@pytest.mark.parametrize(
    ("fields", "seals"),
    [({}, 1), ({"sentTo": {"providerID": "fake", "id": "other"}}, 0), ({"error": {"type": "aborted"}}, 0)],
)
def test_sealed_reasoning_goes_only_to_the_model_that_finished_it(fields, seals):
    assert sum(item.kind is Kind.REASONING for item in items([assistant(THOUGHT, "Done.", **fields)])) == seals


def test_what_its_tools_mean():
    calls = [
        tool("shell", "no", "Exited with code 3", command="make"),
        tool("shell", "Exited with code 3", command="cat log"),
        tool("skill", "Be tidy.", id="tidy"),
        tool("execute", "null", code="await tools.mail.send({})"),
    ]
    failed, printed, skill, script = items([assistant(*calls)])
    assert (failed.result.failed, printed.result.failed) == (True, False)
    assert (skill.action.verb, skill.action.subject) == (Verb.SKILL, "tidy")
    assert script.action.may_write and script.action.is_act


def test_its_own_summary_is_billed_as_one(tmp_path):
    tokens = {"input": 5, "output": 700, "cache": {"read": 9_000, "write": 0}}
    path = tmp_path / "export.json"
    path.write_text(json.dumps(export([user("Go"), *work(0, 1), native_compaction("S.", tokens=tokens, cost=0.5)])))
    usage = USAGE.usage(read_session(path))
    assert [(reply.tokens, reply.is_summary, reply.cost) for reply in usage.replies] == [
        (90_000, False, 0),
        (9_005, True, 0.5),
    ]
    assert [summary.was_asked for summary in usage.summaries] == [False]
