"""The judge by itself, and what filtering changes in a compaction."""

import re

import pytest

from better_compact import Compactor, FitConfig, InvalidInput, RelevanceJudge, Summarizer, SummaryError, fit
from support.dialects import AnthropicDialect, ChatDialect, ResponsesDialect
from support.side_model import DEADLINE, SideModel, history_of, shaped, stages
from support.steps import Prompt, Step, chores, log, shell, todos

TASK = "Fix the login timeout in the session store."
ON_TOPIC = Step([shell("grep -rn loginTimeout .", "session_store.py:4: loginTimeout = 30")], "Looking.")
OFF_TOPIC = Step(
    [shell("./paint", f"{log(1, 400)}\ngradient.css: purple is unknown", failed=True), shell("ls", "logo.svg")],
    "Painting.",
)
EVENTS = [Prompt("Be polite."), OFF_TOPIC, ON_TOPIC, Step([todos("Water plants")]), Prompt(TASK), *stages(1)]


def grader(prompt):
    parts = re.findall(r"Part (\d+):\n<part>(.*?)</part>", prompt, re.DOTALL)
    if not parts:
        return shaped(decisions=["Summarized."])
    return "\n".join(f"{number}: {0.1 if 'purple' in text else 0.9}" for number, text in parts)


def test_lexical_score_follows_the_task():
    texts = ["LOGIN_TIMEOUT is read by SessionStore", "the sessions table", "purple gradient for the logo"]

    high, middle, low = RelevanceJudge().score(texts, TASK)
    assert 1 > high > 0.5 > middle > low == 0
    assert RelevanceJudge().score(texts, "Make the logo purple")[2] > 0.5


@pytest.mark.parametrize(
    ("task", "near", "far"),
    [
        ("修复登录超时的问题", "登录超时设置为三十秒", "按钮颜色是紫色"),
        ("Исправь таймаут входа", "ТАЙМАУТ входа: 30", "цвет"),
    ],
)
def test_lexical_score_needs_no_english(task, near, far):
    high, low = RelevanceJudge().score([near, far], task)
    assert high > 0.5 > low


def test_task_that_says_nothing_rules_nothing_out():
    assert RelevanceJudge().score(["anything"], "ok, please continue") == [1]


@pytest.mark.parametrize("dialect", [AnthropicDialect, ChatDialect, ResponsesDialect])
@pytest.mark.parametrize("model", [None, SideModel(grader)], ids=["lexical", "model"])
def test_group_goes_whole_and_instructions_and_the_latest_stay(dialect, model):
    dialect = dialect()
    history = history_of(dialect, EVENTS)

    request = dialect.request(RelevanceJudge(model).filter(history))

    dialect.provider.check(request)
    assert not re.search("Painting|paint|purple|logo", request.text)
    assert all(words in request.text for words in ("Be polite.", "loginTimeout = 30", "Water plants", TASK, "Stage 0"))


def test_call_stays_when_the_person_typed_beside_its_result():
    history = history_of(AnthropicDialect(), EVENTS)
    history[2]["content"].append({"type": "text", "text": "Never mind that."})

    assert RelevanceJudge().filter(history) == history


def test_threshold_decides():
    history = history_of(ChatDialect(), EVENTS)
    lengths = [len(RelevanceJudge(threshold=threshold).filter(history)) for threshold in (0, 0.5, 1)]

    assert lengths == [len(history), len(history) - 3, len(history) - 5]


def test_side_model_grades_in_batches():
    model = SideModel(grader)
    judge = RelevanceJudge(model)

    scores = judge.score([f"purple {n}" if n % 2 else f"grey {n}" for n in range(50)], TASK)

    assert scores == [0.9, 0.1] * 25
    assert len(model.requests) == judge.spending.calls == 3


def refusing(prompt):
    raise SummaryError("no", status=400)


@pytest.mark.parametrize(
    ("answer", "scores"),
    [
        (refusing, [1, 1, 1]),
        (lambda prompt: "They all look fine.", [1, 1, 1]),
        (lambda prompt: "1: 0.2\n2: 7\n9: 0.0", [0.2, 1, 1]),
        (lambda prompt: "- **Part 1**: 0.0\n2: -0.5\n3: 0,9", [0, 1, 1]),
    ],
)
def test_failed_grading_keeps_the_group(answer, scores):
    assert RelevanceJudge(SideModel(answer)).score(["a", "b", "c"], TASK) == scores


@pytest.mark.parametrize("threshold", [None, 0.5])
def test_filtered_group_leaves_the_summarizers_input_and_not_the_archive(threshold):
    model = SideModel(grader)
    compactor = Compactor(window=12_000, summarizer=Summarizer(model, window=100_000), relevance_threshold=threshold)
    history = history_of(AnthropicDialect(), [Prompt(TASK), OFF_TOPIC, ON_TOPIC, *stages(40)])

    assert compactor.prepare(history, wait=DEADLINE).report.summaries == 1

    (summarized,) = (request.prompt for request in model.requests if "<steps>" in request.prompt)
    assert "loginTimeout = 30" in summarized
    assert ("purple" in summarized) == (threshold is None)
    assert "purple is unknown" in compactor.recall(compactor.search("purple")[0].ref)


@pytest.mark.parametrize("filtering", [False, True])
def test_without_a_side_model_the_digest_leaves_it_out(filtering):
    history = history_of(ChatDialect(), [Prompt(TASK), OFF_TOPIC, ON_TOPIC, *stages(60)])

    fitted = fit(history, config=FitConfig(3_000, relevance_filtering=filtering))

    assert ("Painting." in str(fitted)) != filtering
    assert "Looking." in str(fitted)
    assert Compactor().search("purple is unknown")


@pytest.mark.parametrize("threshold", [-0.1, 2, float("nan"), True, "0.5"])
def test_bad_threshold_is_refused(threshold):
    with pytest.raises(InvalidInput, match="from 0 to 1"):
        Compactor(relevance_threshold=threshold)


def test_no_summary_is_paid_for_where_filtering_leaves_next_to_nothing():
    model = SideModel(lambda prompt: "\n".join(f"{number}: 0.0" for number in range(1, 21)))
    history = history_of(ChatDialect(), [Prompt(TASK), *chores(200, lines=2)])

    report = fit(history, config=FitConfig(3_000, relevance_filtering=True), summarizer=model).report

    assert model.requests and "<steps>" not in model.prompts
    assert (report.summaries, report.warnings) == (0, ())
