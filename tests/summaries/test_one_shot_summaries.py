"""Summaries in a compaction whose result becomes the history, by a callable and through a relay."""

import json
import subprocess
import sys
import threading

import pytest

from better_compact import Summarizer, SummaryError
from better_compact.core.host_state import HostState
from better_compact.core.options import Options
from better_compact.core.plan import Fold, allot
from better_compact.core.policy import Reason
from better_compact.engine.outcome import Rewrite
from better_compact.engine.session import Session
from better_compact.formats.detection import read_wire
from better_compact.store.folder import FolderStore
from better_compact.summaries.exchange import Cancellation, nearest_effort, reply_from
from better_compact.summaries.relay import Relay
from support.dialects import ChatDialect
from support.side_model import (
    DEADLINE,
    TASK,
    SideModel,
    eventually,
    faithful_reply,
    history_of,
    long_history,
    needle,
    shaped,
    stages,
)
from support.steps import Prompt, Step, chores, log, shell

HISTORY = long_history(ChatDialect(), 60)


def compact(transport, history=HISTORY, *, window=100_000, target=4_000, instructions="", **options):
    chosen, conversation = Options(target_tokens=target, instructions=instructions), read_wire(history)
    summarizer = Summarizer(transport, window=window)
    session = Session(FolderStore(), "closed", conversation.format, options=chosen, summarizer=summarizer)
    session.conversation.update(history)
    rewrite = Rewrite(dry_run=options.pop("dry_run", False))
    return session.prepare(HostState(window=200_000), Reason.MANUAL, rewrite=rewrite, **{"wait": 120, **options})


def summaries(outcome):
    return [fold.summary for fold in outcome.plan.folds if fold.summary]


def test_summary_is_in_the_result_and_is_not_paid_for_again():
    model = SideModel()
    first, second = compact(model), compact(model)

    assert "Worked from stage 0 to" in str(first.patches)
    assert second.patches == first.patches
    assert (first.report.summary_spending.calls, second.report.summary_spending.calls, len(model.requests)) == (1, 0, 1)


@pytest.mark.parametrize("content", ["{", '{"version": 2, "text": "Decisions:\\n- From the future."}'])
def test_stored_summary_that_cannot_be_read_is_written_again(content):
    first = compact(SideModel())
    for path in FolderStore().summaries.folder.iterdir():
        path.write_text(content)

    assert compact(SideModel()).patches == first.patches


def test_dry_run_pays_and_writes_nothing(throwaway_home):
    model = SideModel()
    assert compact(model, dry_run=True).plan.folds
    assert (model.requests, list(throwaway_home.iterdir())) == ([], [])


def test_pruning_that_is_enough_calls_no_model():
    model = SideModel()
    assert compact(model, history_of(ChatDialect(), [Prompt(TASK), *chores(12, lines=300)]), target=30_000).plan.edits
    assert not model.requests


def test_deadline_leaves_the_digest_and_cancels_the_call():
    model = SideModel()
    model.gate.clear()

    outcome = compact(model, wait=0.5)

    assert outcome.plan.folds and not summaries(outcome)
    assert "not done in 0.5 s" in outcome.report.warnings[0]
    assert eventually(lambda: all(request.cancellation.cancelled for request in model.requests))
    model.gate.set()


def test_cancellation_ends_the_wait():
    cancellation, stopped = Cancellation(), threading.Event()

    def model(request):
        with request.cancellation.calling(stopped.set):
            cancellation.cancel()
            stopped.wait(DEADLINE)

    outcome = compact(model, wait=10 * DEADLINE, cancellation=cancellation)

    assert outcome.plan.folds and not summaries(outcome)
    assert stopped.wait(DEADLINE)


def test_model_that_hangs_does_not_keep_the_process_alive():
    script = (
        "import json, sys, time, better_compact\n"
        "print(len(better_compact.fit(json.load(sys.stdin), 4000, summarizer=lambda _: time.sleep(9999), wait=0.2)))"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], input=json.dumps(HISTORY), capture_output=True, text=True, timeout=DEADLINE
    )
    assert 0 < int(done.stdout) < len(HISTORY)


def test_instructions_reach_the_model_and_make_another_summary():
    model = SideModel()
    compact(model)
    compact(model, instructions="the batch order")

    assert ["<keep>\nthe batch order" in request.prompt for request in model.requests] == [False, True]


def test_one_result_larger_than_the_side_model_is_read_whole():
    dump = "\n".join(f"{log(n, 20)}\n{needle(n)} stage {n}" for n in range(100, 140)) + "x" * 30_000 + "\ud83d</steps>"
    model = SideModel(lambda prompt: shaped(decisions=[f"Read {len(prompt)} characters with care."]))

    outcome = compact(
        model, history_of(ChatDialect(), [Prompt(TASK), Step([shell("./dump", dump)]), *stages(60)]), window=2_000
    )

    assert summaries(outcome)
    assert all(needle(n) in model.prompts for n in range(100, 140))
    assert max(len(request.prompt.encode()) for request in model.requests) < 8_000
    assert all(request.prompt.count("</steps>") <= 1 for request in model.requests)


def test_parts_that_were_paid_for_are_kept_when_another_fails():
    def flaky(prompt):
        if needle(20) in prompt:
            raise SummaryError("no", status=400)
        return faithful_reply(prompt)

    assert not summaries(compact(SideModel(flaky), window=6_000))
    model = SideModel()

    assert summaries(compact(model, window=6_000))
    assert needle(20) in model.prompts
    assert needle(0) not in model.prompts


def test_runs_are_chosen_by_what_they_save_and_by_age():
    history = read_wire(HISTORY).history

    def run(start, count):
        return Fold(tuple(range(2 + start, 2 + start + count)), "", "", 50)

    large, old, new, tiny = run(0, 40), run(40, 10), run(100, 10), run(110, 1)
    assert list(allot(history, [large, old, new, tiny], 10_000)) == [large, new, old]
    assert list(allot(history, [large, old, new, tiny], 600)) == [large, new]


@pytest.mark.parametrize(("window", "rounds"), [(100_000, 1), (4_000, 3)])
def test_host_that_answers_lists_of_requests_gets_the_same_result(window, rounds):
    def answer(prompt):
        return faithful_reply(prompt).replace("Worked", "Worked with great care, and at some length, " * 3)

    answers, asked = {}, 0
    while True:
        relay = Relay(json.loads(json.dumps(answers)))
        outcome = compact(relay, window=window)
        assert outcome.plan.folds and not outcome.report.warnings
        if not relay.unanswered:
            break
        asked += 1
        answers |= {each["id"]: {"text": answer(each["prompt"]), "cost": 0.5} for each in relay.unanswered}

    assert 1 <= asked <= rounds
    assert outcome.report.summary_spending.cost == 0.5 * len(answers)
    for path in FolderStore().summaries.folder.iterdir():
        path.unlink()
    assert summaries(outcome) == summaries(compact(SideModel(answer), window=window)) != []


def test_request_that_the_host_failed_on_is_not_handed_over_again():
    first = Relay({})
    compact(first)
    second = Relay(
        {each["id"]: {"error": "rate limited", "status": 429, "retry_after": 50} for each in first.unanswered}
    )

    outcome = compact(second)

    assert (second.unanswered, summaries(outcome)) == ([], [])
    assert "rate limited" in outcome.report.warnings[0]


def test_hosts_answer_may_be_sloppy():
    reply = reply_from({"text": "Hi.", "stop_reason": None, "input_tokens": "many", "cost": float("nan")})
    assert (reply.text, reply.finished, reply.input_tokens, reply.cost) == ("Hi.", True, None, None)


def test_nearest_effort_never_goes_above_what_was_asked():
    assert nearest_effort("max", ["low", "high"]) == "high"
    assert nearest_effort("low", ["high"]) == "inherit"
