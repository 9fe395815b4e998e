"""What each stage takes and what it leaves, as the model sees it."""

import json
import re

import pytest

from better_compact import Preset
from support.agent import Agent
from support.model_server.request import count_tokens
from support.steps import Call, Prompt, Step, chores, edit, log, read, shell, source

TASK = Prompt("Fix the importer.")
PADDING = chores(8, start=900)


def barely_compacted(tmp_path, events):
    """The request after a cut that needs to free only 300 tokens, so that the mildest stage that can does it."""
    agent = Agent(tmp_path, window=1_000_000, preset="light")
    size = agent.play(events).result.report.raw_tokens
    percent = size / 400
    agent.restart(window=40_000, preset=Preset(trigger_percent=percent - 0.1, target_percent=percent - 0.75))
    agent.now += 1_000
    return agent.send()


def stub_of(tmp_path, call):
    agent = Agent(tmp_path, window=1_000_000, preset="light")
    agent.play([TASK, Step([call]), *PADDING])
    agent.restart(window=20_000, preset=Preset(target_percent=28, recent_tool_tokens=0))
    agent.now += 1_000
    request = agent.send().request
    assert request.results[0].call_id == "call_0"
    return request.results[0].text


def test_the_older_copy_of_a_skill_goes_first(tmp_path):
    older, newer = (Call("Skill", {"skill": "review"}, log(seed, 100)) for seed in (101, 102))
    turn = barely_compacted(tmp_path, [TASK, *chores(2), Step([older]), Step([newer]), *PADDING])
    assert list(turn.result.report.stages) == ["skills and reminders"]
    assert older.output not in turn.request.text and newer.output in turn.request.text


@pytest.mark.parametrize(
    ("older", "newer"),
    [
        (read("/p/a.py", 11, 50), read("/p/a.py", 1, 60)),
        (read("/p/a.py", 11, 50), read("/p/a.py", 1, 60, whole=True)),
        (shell("sed -n '11,50p' /p/a.py", source(1, 40)), shell("cd /p && cat a.py", source(1, 60))),
        (shell("cat /p/a.py", source(1, 60)), read("/p/a.py", 1, 60, whole=True)),
    ],
)
def test_a_read_is_superseded_by_one_that_covers_it(tmp_path, older, newer):
    turn = barely_compacted(tmp_path, [TASK, Step([older]), Step([newer]), *PADDING])
    assert list(turn.result.report.stages) == ["superseded reads"]
    assert "superseded" in turn.request.results[0].text
    assert turn.request.results[1].text == newer.output


@pytest.mark.parametrize(
    ("older", "newer"),
    [
        (read("/p/a.py", 1, 50), read("/p/a.py", 51, 100)),
        (read("/p/a.py", 1, 50), read("/p/b.py", 1, 50)),
        (read("/p/a.py", 1, 50), edit("/p/a.py", "x", "y")),
        (read("/p/a.py", 1, 50), Call("Read", {"file_path": "/p/a.py"}, "No such file", failed=True)),
        (read("/p/a.py", 1, 50), Call("Read", {"file_path": "/p/a.py"}, "File unchanged since last read.")),
        (Call("Grep", {"pattern": "a", "path": "/p"}, log(1, 60)), Call("Grep", {"pattern": "b", "path": "/p"}, "b")),
        (shell("cat /p/a.py", source(1, 60)), shell("sed -n '1,5p' /p/a.py", source(1, 5))),
        (read("/p/a.py", 21, 50), shell("cat /p/a.py", f"{source(1, 20)}\n…900 tokens truncated…\n{source(2, 20)}")),
    ],
)
def test_a_read_is_not_superseded_by_anything_else(tmp_path, older, newer):
    turn = barely_compacted(tmp_path, [TASK, Step([older]), Step([newer]), *PADDING])
    assert turn.result.report.compacted
    assert "superseded reads" not in turn.result.report.stages


def test_a_stale_failed_call_leaves_whole_and_its_reason_stays(tmp_path):
    failed = Call("Write", {"file_path": "/p/a.py", "content": source(1, 80)}, "Permission denied", failed=True)
    request = barely_compacted(tmp_path, [TASK, Step([failed]), *PADDING]).request
    assert "call_0" not in [call.call_id for call in request.calls]
    assert "Permission denied" in request.text and source(1, 2) not in request.text


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (Call("Grep", {"pattern": "x"}, "\n".join(f"src/f{n % 2}.py:{n}:x" for n in range(900))), "src/f0.py, src/f1"),
        (shell("./build", f"{log(1, 400)}\nlinked 12 objects"), "linked 12 objects"),
        (read("/p/a.py", 1, 400, seed=7), "Outline: handle_7_0, handle_7_1"),
        (shell("cat /p/a.py", source(7, 400)), "Outline: handle_7_0, handle_7_1"),
        (shell("pytest", f"{log(1, 400)}\nFAILED test_a.py::test_dates\n1 failed", failed=True), "test_dates"),
    ],
)
def test_a_stub_is_short_and_says_what_was_there(tmp_path, call, expected):
    stub = stub_of(tmp_path, call)
    assert expected in stub
    assert re.match(r"\[archived: (failed, )?\d+ lines; recall bc:\d+\]", stub)
    assert count_tokens(stub) < 250


@pytest.mark.parametrize(
    ("ending", "says_failed"),
    [
        ("Exit Code: 1", True),
        ("Process exited with status 2", True),
        ('{"success": false}', True),
        ("returncode=-9", True),
        ("Exit code: 0", False),
        ("Segmentation fault", False),
    ],
)
def test_a_stub_gives_a_verdict_only_on_evidence(tmp_path, ending, says_failed):
    heading = stub_of(tmp_path, shell("./build", f"{log(1, 400)}\n{ending}")).partition("\n")[0]
    assert ("failed" in heading) is says_failed and "ok" not in heading


def test_no_step_is_folded_where_stubbing_plain_output_is_enough(tmp_path):
    work = [Step([shell(f"./job {n}", log(n, 130))]) for n in range(36)]
    last = Agent(tmp_path, window=30_000, preset="light").play([TASK, *work])
    assert last.result.plan.edits
    assert not last.result.plan.folds


def test_an_error_that_a_later_attempt_mended_is_not_kept(tmp_path):
    error = shell("./migrate --apply", f"{log(3, 90)}\nError: column missing", failed=True)
    agent = Agent(tmp_path, window=20_000)
    request = agent.play([TASK, Step([error]), Step([shell("./migrate --apply -f", "done")]), *chores(25)]).request
    assert error.output not in request.text


def test_the_reply_that_the_latest_prompt_answers_stays(tmp_path):
    options = "There are two ways. First, patch the parser. Second, replace it with the standard one."
    agent = Agent(tmp_path)
    last = agent.play([TASK, *chores(3), Step(text=options), Prompt("Do the second."), *chores(60, start=3)])
    assert last.result.plan.folds
    assert options in [block.text for block in last.request.blocks if block.role == "assistant"]


def test_one_result_larger_than_the_window_keeps_its_head_its_end_and_a_ref(tmp_path):
    agent = Agent(tmp_path)
    last = agent.play([TASK, Step([shell("./dump", log(1, 3_000))])])
    (shown,) = [result.text for result in last.request.results]
    assert shown.startswith("job 1 wrote batch 0 ")
    assert shown.endswith("batch 2999 in 3006 ms")
    assert agent.compactor.recall(re.search(r"bc:\d+", shown)[0]) == log(1, 3_000)


def test_the_longest_old_paste_gives_way_only_when_the_conversation_outgrows_the_window(tmp_path):
    agent = Agent(tmp_path, window=9_000)
    short, long = log(1, 150), log(2, 260)
    within = agent.play([Prompt(short), *chores(12), Step(text="Done."), Prompt(long), *chores(12, start=12)])
    assert {short, long} <= set(within.request.user_texts)
    over = agent.play([Step(text="Done."), Prompt(log(3, 200)), *chores(12, start=24)])
    assert {short, log(3, 200)} <= set(over.request.user_texts)
    (cut,) = [text for text in over.request.user_texts if text.startswith("job 2 ")]
    assert cut.endswith(long[-40:])
    assert agent.compactor.recall(re.search(r"bc:\d+", cut)[0]) == long


ANSWER = f"Never touch the billing tables. {source(7, 6)}"
REFUSAL = "The user doesn't want to proceed with this tool use. To tell you how to proceed, the user said:\n"
FEEDBACK = "The user rejected permission to use this specific tool call with the following feedback: "


@pytest.mark.parametrize(
    "call",
    [
        Call("AskUserQuestion", {"questions": [{"question": "Which?"}]}, f"User has answered your questions: {ANSWER}"),
        Call("request_user_input", {"questions": []}, json.dumps({"answers": {"scope": {"answers": [ANSWER]}}})),
        Call("ExitPlanMode", {"plan": log(1, 80)}, REFUSAL + ANSWER, failed=True),
        Call("write", {"filePath": "/p/a.py", "content": log(1, 80)}, FEEDBACK + ANSWER, failed=True),
    ],
    ids=lambda call: call.name,
)
def test_words_that_the_person_typed_into_a_tool_result_stay(tmp_path, call):
    agent = Agent(tmp_path)
    last = agent.play([TASK, Step([call]), *chores(60)])
    assert last.result.plan.folds
    assert call.output in last.request.text
    assert "job 1 wrote" not in last.request.text
    assert all(value in agent.reachable(last) for value in call.arguments.values() if isinstance(value, str))


@pytest.mark.parametrize(
    "call", [Call("mcp__wiki__ask", {}, log(1, 60)), shell("grep -r said", f"a:{REFUSAL}{ANSWER}")]
)
def test_output_that_only_looks_like_the_persons_answer_is_pruned(tmp_path, call):
    assert call.output not in Agent(tmp_path).play([TASK, Step([call]), *chores(60)]).request.text


def test_a_huge_answer_gives_way_like_a_paste(tmp_path):
    agent = Agent(tmp_path)
    last = agent.play([TASK, Step([Call("question", {}, log(1, 700))]), *chores(3)])
    assert last.request.tokens < 6_000
    assert log(1, 700) in agent.reachable(last)


def test_arguments_of_numbers_count_and_are_pruned(tmp_path):
    plots = [Step([Call("plot", {"points": [[n, x * 37] for x in range(150)]}, "Drawn.")]) for n in range(20)]
    agent = Agent(tmp_path)
    agent.play([TASK, *plots])
    assert max(turn.request.tokens for turn in agent.turns) <= 6_000
