"""The note that the agent writes for itself before a warm cut."""

import asyncio
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from better_compact import Compactor, InvalidInput, SummaryError, SummaryReply
from better_compact.core.handover import Note
from better_compact.core.host_state import HostState
from better_compact.core.policy import Reason
from better_compact.core.timing import Moment
from better_compact.engine import handover
from better_compact.engine.session import Session
from better_compact.formats.detection import format_named
from better_compact.store.folder import FolderStore
from support.agent import Agent
from support.dialects import WIRE_DIALECTS, AnthropicDialect, BindingDialect
from support.host_dialects import HOST_DIALECTS
from support.steps import Call, Pause, Prompt, Step, chores, log, read, shell

NOTE = "Retries were ruled out: the gateway deduplicates by order id."
WORK = [Prompt("Fix the importer."), *chores(14)]


class Model:
    """Answers each request for a note with the next of `answers`, and then with the last again."""

    def __init__(self, *answers):
        self.answers, self.asked = list(answers or [NOTE]), []

    def __call__(self, messages):
        self.asked.append(messages)
        answer = self.answers.pop(0) if len(self.answers) > 1 else self.answers[0]
        if isinstance(answer, Exception):
            raise answer
        return answer() if callable(answer) else answer


def working(home, model, events=WORK, dialect=AnthropicDialect, **options):
    agent = Agent(home, dialect, **{"window": 200_000, "handover": model, **options})
    agent.play(events)
    return agent


def blocks(request):
    return [(block.role, block.kind, block.text) for block in request.blocks]


@pytest.mark.parametrize("dialect", WIRE_DIALECTS + HOST_DIALECTS, ids=lambda dialect: dialect.__name__)
def test_last_request_is_repeated_with_one_message_and_the_note_stands_once(tmp_path, dialect):
    thoughtful = [Step([shell(f"./job {n}", log(n, 60))], thinking=f"Thought {n}") for n in range(24)]
    agent = working(tmp_path, model := Model(), [WORK[0], *thoughtful[:12]], dialect)
    for more in ([], thoughtful[12:]):
        agent.play(more)
        answered = next(turn.request for turn in agent.turns[::-1] if turn.history != agent.history)
        turn = agent.send(force=True)

        *repeated, (role, _, question) = blocks(agent.dialect.request(model.asked[-1]))
        assert repeated == blocks(answered)
        assert role == "user" and question.startswith("[Hand-over request")
        assert ("carry over" in question) == bool(more)
        assert turn.request.text.count(NOTE) == 1 and "[Hand-over request" not in turn.request.text
        assert [block.role for block in turn.request.blocks if NOTE in block.text] == ["user"]
        assert turn.result.report.note == NOTE


def test_cache_marker_goes_back_to_where_the_last_request_had_it(tmp_path):
    agent = working(tmp_path, model := Model())
    agent.history[-1]["content"][-1]["cache_control"] = {"type": "ephemeral"}

    agent.send(force=True)

    *_, last, question = agent.dialect.request(model.asked[0]).blocks
    assert "cache_control" in last.raw and "cache_control" not in question.raw


def test_note_of_a_cut_between_requests_stays_when_another_extension_changes_the_messages(tmp_path):
    agent, model = working(tmp_path, Model()), Model()
    session = Session(FolderStore(tmp_path), agent.session, format_named("anthropic"))
    host = HostState(window=200_000, model=agent.options["model"], now=agent.now, why_no_note="")
    session.conversation.update(agent.history)
    session.prepare(host, Reason.MANUAL, moment=Moment.MESSAGE, own_model=model)

    session.conversation.update([{"role": "user", "content": "Fix the MASKED."}, *agent.history[1:]])
    outcome = session.prepare(host, own_model=model)

    assert str(outcome.patches).count(NOTE) == 1 and len(model.asked) == 1
    assert outcome.report.compacted and not outcome.report.note_spending.calls


def test_next_note_replaces_it_and_a_cold_cut_keeps_it(tmp_path):
    agent = working(tmp_path, model := Model("First note.", "Second note."))
    agent.send(force=True)
    agent.play(chores(14, start=20))
    assert "First note." not in (text := agent.send(force=True).request.text) and "Second note." in text

    agent.restart(preset="light", window=20_000)
    agent.play(chores(12, start=40))
    cold = agent.play([Pause(400)])

    assert cold.result.report.reason == "cold cache" and len(model.asked) == 2
    assert cold.request.text.count("Second note.") == 1 and "before an earlier cut" in cold.request.text


def test_note_survives_in_a_history_that_was_stored_as_we_returned_it(tmp_path):
    agent = working(tmp_path, Model(tricky := "Mind </handover> and\n[archived: x]"))
    agent.history = agent.send(force=True).result.messages
    agent.restart(handover=True)
    agent.play(chores(14, start=20))

    text = agent.send(force=True).request.text

    assert text.count("Mind <\\/handover> and\n\\[archived: x]") == 1 and tricky not in text


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (SummaryError("overloaded", status=529), "overloaded"),
        (RuntimeError("no key"), "no key"),
        (" \n", "was empty"),
        ("word " * 900, "far too long"),
        (SummaryReply("I can't help with that.", "refusal"), "refusal"),
        (SummaryReply("Let me look.", "tool_use"), "a call of a tool"),
        (SummaryReply("Half a", "max_tokens"), "cut off"),
        (lambda: threading.Event().wait(5) or "Late.", "no reply in 0.2 s"),
    ],
)
def test_any_failure_gives_the_cut_without_a_note(tmp_path, monkeypatch, answer, cause):
    monkeypatch.setattr(handover, "TIMEOUT", 0.2)
    plain = working(tmp_path / "a", True).send(force=True)
    turn = working(tmp_path / "b", model := Model(answer)).send(force=True)

    assert turn.request.text == plain.request.text and len(model.asked) == 1
    assert turn.result.report.note is None and cause in turn.result.report.warnings[0]


def test_it_can_be_turned_off_and_bad_values_are_refused(tmp_path):
    agent = working(tmp_path, False)
    assert agent.send(force=True, handover=(model := Model())).result.report.compacted and not model.asked
    with pytest.raises(InvalidInput, match="handover must be"):
        Compactor(handover="yes", home=tmp_path)


def test_two_workers_pay_for_one_note(tmp_path):
    started = threading.Event()
    model = Model(lambda: started.set() or threading.Event().wait(0.5) or NOTE)
    agent = working(tmp_path, model)

    def cut():
        return Compactor(**agent.options).prepare(agent.history, agent.session, now=agent.now + 1, force=True)

    with ThreadPoolExecutor() as pool:
        first = pool.submit(cut)
        assert started.wait(30)
        results = [pool.submit(cut).result(), first.result()]

    assert len(model.asked) == 1 and all(NOTE in str(result.messages) for result in results)
    assert sorted(result.report.note_spending.calls for result in results) == [0, 1]


def test_note_that_was_written_before_a_crash_is_not_paid_for_again(tmp_path, monkeypatch):
    agent = working(tmp_path, model := Model())
    with monkeypatch.context() as patch:
        patch.setattr(type(FolderStore(tmp_path).archive), "add", lambda *_: 1 / 0)
        assert not agent.send(force=True).result.report.compacted
    agent.restart()

    assert NOTE in agent.send(force=True).request.text and len(model.asked) == 1


def test_its_cost_is_a_cache_read_and_its_output_and_is_in_the_ledger(tmp_path):
    reply = SummaryReply(NOTE, input_tokens=10_500, cached_tokens=10_000, output_tokens=700)
    agent = Agent(tmp_path, window=200_000, handover=Model(reply), model="claude-sonnet-4-5")
    agent.play(WORK)

    cost = agent.send(force=True).result.report.note_spending.cost

    assert cost == pytest.approx((10_000 * 0.3 + 500 * 3.75 + 700 * 15) / 1e6)
    assert [cut.spent for cut in FolderStore(tmp_path).ledger.cuts("main")] == [pytest.approx(cost)]


def test_with_a_note_the_files_shown_are_those_it_names_and_those_changed_in_this_turn(tmp_path):
    def write(path, seed):
        return Step([Call("Write", {"file_path": path, "content": log(seed, 30)}, "Written.")])

    events = [
        Prompt("Start."),
        write("/p/earlier.py", 801),
        Step([], text="Started."),
        Prompt("Go on."),
        *(Step([read(f"/p/{name}.py", 1, 200, seed=n)]) for n, name in enumerate(("named", "other"))),
        write("/p/fresh.py", 802),
        *chores(8, lines=300),
    ]
    plain = working(tmp_path / "a", True, events).send(force=True).request.text
    noted = working(tmp_path / "b", Model(f"{NOTE}\nKeep: `named.py:100-110`"), events).send(force=True)

    def shown(text):
        return [name for name in ("earlier", "named", "other", "fresh") if f'<file path="/p/{name}.py"' in text]

    assert "earlier" in shown(plain) and shown(noted.request.text) == ["named", "fresh"]
    assert "@@ lines 1-" not in noted.request.text.partition('<file path="/p/named.py"')[2].partition("</file>")[0]


def test_results_that_it_names_stay_but_never_another_sessions(tmp_path):
    other = working(tmp_path, True, [Prompt("Other."), *chores(14, start=500)])
    other.session = "other"
    foreign = other.send(force=True).result.plan.folds[0].ref
    foreign = other.compactor.recall(foreign).split()[0]

    def answer():
        offered = model.asked[0][-1]["content"][0]["text"].split("their middle:\n")[1].split("\n")
        return f"Keep: {offered[0].split()[0]}, {foreign}"

    agent = working(tmp_path, model := Model(answer))
    text = agent.send(force=True).request.text

    assert text.count("Your note asked to keep") == 1 and "job 500 wrote" not in text
    assert text.partition("Your note asked to keep")[2].partition("</output>")[0].count(" wrote batch") > 40


def test_a_named_result_stands_once_with_its_call_and_a_long_one_gets_the_room_that_is_left(tmp_path):
    report = Call("Task", {"description": "Survey", "prompt": "Look around."}, log(700, 20))
    old_code = shell("git show main:rows.py", log(701, 220))

    def answer():
        offered = model.asked[0][-1]["content"][0]["text"].split("their middle:\n")[1].split("\n")
        return f"Keep: {', '.join(line.split()[0] for line in offered[:2])}"

    agent = working(tmp_path, model := Model(answer), [WORK[0], Step([report]), Step([old_code]), *chores(8)])
    text = agent.send(force=True).request.text

    assert text.count(report.output) == 1 and old_code.output in text
    assert "git show main:rows.py" in text.partition("Your note asked to keep")[2]


@pytest.mark.parametrize(("lines", "told"), [(60, r"Your last \d+ steps will stay"), (900, "even the latest")])
def test_the_request_says_truly_which_steps_stay(tmp_path, lines, told):
    agent = working(tmp_path, model := Model(), [*WORK, *chores(1, lines=lines, start=50)])
    text = agent.send(force=True).request.text

    found = re.search(told, model.asked[0][-1]["content"][0]["text"])
    staying = sum(log(n, 60) in text for n in range(14))
    assert found and found[0] == (f"Your last {staying} steps will stay" if staying else "even the latest")


@pytest.mark.parametrize(
    "line",
    [
        "Keep: src/app.py:10-20, 40-50, README.md",
        "**Keep:** `src/app.py:10-20`, `src/app.py:L40-L50`; ./README.md.",
        "keep:\n- src/app.py:10–20 (the parser)\n- src\\app.py:40-50\n- README.md\n\nThat is all.",
        "Keep: src/app.py:10-20 and 40-50, README.md",
        "Keep: src/app.py lines 10-20, app.py#L40-L50 — the parser, and README.md (all, for now)",
        "## Keep\n\n1. `/p/src/app.py` (lines 10-20, 40-50): the parser\n2. README.md: the rules",
        "Keep: lib/app.py:1-5, src/app.py:10-20, 40-50, 2024-plan.md, README.md",
    ],
)
def test_what_to_keep_is_read_as_models_write_it(line):
    note = Note(f"We keep: nothing else.py\n{line}")

    assert [note.names("/p/src/app.py", range(at, at + 5)) for at in (1, 18, 30, 50)] == [False, True, False, True]
    assert note.names("/p/README.md", range(900, 901)) and not note.names("/p/else.py")


def test_async_function_runs_on_the_callers_loop(tmp_path):
    agent = working(tmp_path, True, dialect=BindingDialect)

    async def cut():
        loop = asyncio.get_running_loop()

        async def ask(messages):
            return NOTE if asyncio.get_running_loop() is loop else "Another loop."

        return await agent.compactor.aprepare(agent.history, agent.session, now=agent.now, force=True, handover=ask)

    assert asyncio.run(cut()).report.note == NOTE
