"""Opt-in: a real model behind an OpenAI-compatible server on this machine.

    llama-server -m MODEL.gguf --port 8080 -c 4096
    REAL_MODEL_URL=http://127.0.0.1:8080/v1 pytest -s tests/summaries/test_real_model.py

A small model writes poor summaries, so this proves the transport and the checks, and says nothing of quality.
"""

import os
from dataclasses import replace

import pytest

from better_compact import OpenAIModel, RelevanceJudge, Summarizer, fit
from support.dialects import ResponsesDialect
from support.side_model import SUMMARY_LABEL, TASK, long_history

URL = os.environ.get("REAL_MODEL_URL")
pytestmark = pytest.mark.skipif(not URL, reason="REAL_MODEL_URL names no server, such as http://127.0.0.1:8080/v1")


@pytest.fixture
def replies():
    return []


@pytest.fixture
def summarizer(replies):
    model = OpenAIModel(os.environ.get("REAL_MODEL", "local"), base_url=URL)

    async def recording(request):
        # A small model rambles up to any limit, which takes minutes on one core.
        replies.append(await model(replace(request, max_tokens=250)))
        print(replies[-1])
        return replies[-1]

    return Summarizer(recording, window=4_000, effort="low", timeout=600, attempts=1)


def test_real_summary_is_used_or_rejected_and_the_context_is_valid(summarizer, replies):
    dialect = ResponsesDialect()

    fitted = fit(long_history(dialect, 6), 2_500, summarizer=summarizer, concurrency=1, wait=1_200)

    request, report = dialect.request(fitted), fitted.report
    dialect.provider.check(request)
    assert report.tokens_after <= 2_500
    assert "[Archive record of" in request.text
    assert replies and all(reply.text and reply.input_tokens > 500 and reply.output_tokens for reply in replies)
    assert report.summary_spending.input_tokens == sum(reply.input_tokens for reply in replies)
    rejected = any("the side model's reply" in warning for warning in report.warnings)
    assert (SUMMARY_LABEL in request.text) != rejected
    print(report.summary_spending, report.warnings)


def test_real_grading_gives_a_score_for_each_text(summarizer, replies):
    scores = RelevanceJudge(summarizer).score(["The export took nine hours.", "The logo is purple."], TASK)

    assert len(replies) == 1
    assert len(scores) == 2 and all(0 <= score <= 1 for score in scores)
    print(scores)
