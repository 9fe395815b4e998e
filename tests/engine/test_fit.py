"""`fit` meets its budget by the stated rule, or says why it cannot."""

import base64
import copy
import json
import random
import re

import pytest
import toktok
from hypothesis import given, settings
from hypothesis import strategies as st

from better_compact import Compactor, DoesNotFit, FitConfig, InvalidInput, Summarizer, fit
from better_compact.core.refs import REF
from support.dialects import SYSTEM, WIRE_DIALECTS, ResponsesDialect
from support.side_model import SUMMARY_LABEL, TASK, SideModel, history_of, long_history, needle, shaped, stages
from support.steps import Pause, Prompt, Step, log, sessions, shell


def size_of(items):
    texts = [json.dumps(item, ensure_ascii=False, separators=(",", ":")) for item in items]
    texts = [text.encode("utf-8", "backslashreplace").decode() for text in texts]
    return sum(toktok.batch_count(texts, "o200k_base", threads=1)) + 8 * len(items)


def reachable(text):
    texts, seen = [text], set()
    for each in texts:
        fresh = {ref for ref in REF.findall(each) if len(ref) > 20} - seen
        seen |= fresh
        texts += map(Compactor().recall, fresh)
    return "\n".join(texts)


def test_size_is_the_count_of_compact_json_plus_eight():
    item = {"role": "user", "content": "hello world"}
    # {" role ":" user "," content ":" hello  world "}
    assert fit([item]).report.tokens_after == 10 + 8


def test_history_at_the_limit_is_untouched_and_one_token_over_is_not(throwaway_home):
    history = long_history(ResponsesDialect(), 10)
    size = size_of(history)

    assert all(ours is theirs for ours, theirs in zip(fit(history, size), history, strict=True))
    assert not list(throwaway_home.iterdir())
    assert size_of(fit(history, size - 1)) < size


@pytest.mark.parametrize("dialect", WIRE_DIALECTS)
@pytest.mark.parametrize("limit", [1_200, 5_000, 15_000])
def test_result_is_valid_within_the_limit_and_loses_nothing(dialect, limit):
    dialect = dialect()
    history = long_history(dialect)
    original = copy.deepcopy(history)

    fitted = fit(history, limit, model=dialect.model)

    request = dialect.request(fitted)
    dialect.provider.check(request)
    assert 0.7 * limit < size_of(fitted) <= limit
    assert (fitted.report.tokens_before, fitted.report.tokens_after) == (size_of(history), size_of(fitted))
    assert fitted[: len(dialect.opening()) + 1] == history[: len(dialect.opening()) + 1]
    everything = reachable(request.text)
    assert all(needle(stage) in everything for stage in range(40))
    assert history == original


@pytest.mark.parametrize("dialect", WIRE_DIALECTS)
@settings(max_examples=15)
@given(events=sessions(), limit=st.integers(1, 8_000))
def test_any_history_fits_or_is_refused(dialect, events, limit):
    dialect = dialect()
    history = history_of(dialect, [event for event in events if not isinstance(event, Pause)])
    try:
        fitted = fit(history, limit, model=dialect.model)
    except DoesNotFit as error:
        least = int(re.search(r"below ([\d,]+)", str(error))[1].replace(",", ""))
        assert least > limit
        limit, fitted = least, fit(history, least, model=dialect.model)
    assert size_of(fitted) <= limit
    dialect.provider.check(dialect.request(fitted))


def test_instructions_too_large_are_an_error_with_figures_and_nothing_is_written_or_paid(throwaway_home):
    rules = {"role": "system", "content": log(0, 300)}
    history, model = [rules, *long_history(ResponsesDialect())], SideModel()

    with pytest.raises(DoesNotFit) as refusal:
        fit(history, 2_000, summarizer=model)

    assert f"system and developer instructions {size_of(history[:2]):,}" in str(refusal.value)
    assert f"takes {size_of(history):,} tokens" in str(refusal.value)
    assert "context_limit is 2,000" in str(refusal.value)
    assert not list(throwaway_home.iterdir())
    assert not model.requests


def test_instructions_in_the_middle_stay_whole():
    history = long_history(ResponsesDialect())
    late = {"type": "message", "role": "developer", "content": f"Late rule. {log(0, 30)}"}
    history.insert(42, late)

    assert late in fit(history, 2_000)


def test_picture_goes_without_taking_the_rest_with_it():
    data = base64.b64encode(random.Random(1).randbytes(60_000)).decode()
    picture = {"role": "user", "content": [{"type": "input_image", "image_url": f"data:image/png;base64,{data}"}]}
    history = long_history(ResponsesDialect(), 8)
    history.insert(6, picture)

    text = json.dumps(fit(history, 20_000))

    assert data not in text
    assert all(needle(stage) in text for stage in range(1, 8))


def test_one_huge_last_result_keeps_its_ends():
    history = history_of(ResponsesDialect(), [Prompt(TASK), Step([shell("./dump", f"FIRST\n{log(1, 5_000)}\nLAST")])])

    fitted = fit(history, 3_000)

    assert 2_000 < size_of(fitted) <= 3_000
    assert re.fullmatch(r"FIRST\n.*recall bc:.*\nLAST", fitted[-1]["output"], re.DOTALL)


def test_history_can_be_fitted_again_and_again():
    dialect = ResponsesDialect()
    whole = long_history(dialect, 200)
    history = whole[:2]
    for start in range(2, len(whole), 20):
        history = fit([*history, *whole[start : start + 20]], 2_500, session="long")
        assert size_of(history) <= 2_500

    request = dialect.request(history)
    dialect.provider.check(request)
    assert SYSTEM in request.text
    assert TASK in request.user_texts
    assert request.text.count("not a message from the user") == 1
    everything = reachable(request.text)
    assert [stage for stage in range(200) if needle(stage) not in everything] == []


def test_pasted_record_is_still_the_persons_text():
    dialect = ResponsesDialect()
    fitted = fit(long_history(dialect), 2_000)
    notice = next(text for text in dialect.request(fitted).user_texts if "not a message from the user" in text)
    pasted = f"{notice}\nWhat does this mean?"

    again = fit(history_of(dialect, [Prompt(pasted), *stages(40)]), 2_000)

    assert pasted in dialect.request(again).user_texts


@pytest.mark.parametrize("limit", [1_500, 6_000])
def test_summary_counts_towards_the_limit(limit):
    costly = shaped(decisions=[f'Set "{n}" to "\\{n}\\" and "\\\\" for stage {n}.' for n in range(60)])
    summarizer = Summarizer(SideModel(lambda prompt: costly), window=100_000)

    fitted = fit(long_history(ResponsesDialect()), limit, summarizer=summarizer)

    assert SUMMARY_LABEL in json.dumps(fitted)
    assert size_of(fitted) == fitted.report.tokens_after <= limit
    assert fitted.report.summary_spending.calls == 1


def test_second_fit_summarizes_what_the_stubs_stand_for():
    steps = [Step([shell(f"./job {n}", f"{log(n, 60)}\n{needle(n)}\n{log(n, 60)}")]) for n in range(60)]
    stubbed = fit(history_of(ResponsesDialect(), [Prompt(TASK), *steps]), 30_000)
    assert stubbed[3]["output"].startswith("[archived")
    model = SideModel()

    fit(stubbed, 3_000, summarizer=model)

    assert needle(0) in model.prompts
    assert "[archived" not in model.prompts


def test_settings_come_from_ochats_file_unless_given(throwaway_home):
    (throwaway_home / ".ochat").mkdir()
    (throwaway_home / ".ochat/context_compaction.json").write_text('{"context_limit": 3000}')
    history = long_history(ResponsesDialect())

    assert fit(history).report.target == 3_000
    assert fit(history, 4_000).report.target == 4_000
    assert fit(history, config=FitConfig()).report.target == 20_000


@pytest.mark.parametrize(
    ("history", "options", "cause"),
    [
        ("text", {}, "must be a list"),
        ([1], {}, "Message 0"),
        ([{"role": "user", "content": "x", "blob": b"x"}], {}, "plain JSON"),
        ([], {"context_limit": 0}, "positive integer"),
        ([], {"context_limit": True}, "positive integer"),
        ([], {"format": "pi"}, "openai-responses"),
        ([], {"summarizer": "gpt"}, "callable"),
        ([], {"wait": "long"}, "seconds"),
    ],
)
def test_bad_input_is_named(history, options, cause):
    with pytest.raises(InvalidInput, match=cause):
        fit(history, **options)
