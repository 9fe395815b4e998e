"""The commands that every host shares, on a session in this process."""

from dataclasses import replace

import pytest

from better_compact import InvalidInput, SummaryReply
from better_compact.core.host_state import HostState
from better_compact.core.ledger import Balance
from better_compact.core.options import Options
from better_compact.core.refs import WHOLE_REF
from better_compact.engine.session import Session
from better_compact.formats import apply_patches
from better_compact.formats.detection import format_named
from better_compact.hosts.commands import COMMANDS, Commands
from better_compact.settings import SettingsSource
from better_compact.store.folder import FolderStore
from support.agent import Agent
from support.cuts import extend
from support.dialects import AnthropicDialect, BindingDialect
from support.steps import Pause, Prompt, Step, chores, log, read, shell

START = [Prompt("Fix the importer."), Step([read("/p/app.py", 1, 200)], text="Reading."), *chores(12, lines=200)]
DONE = Step([], text="Done.")


class Person:
    """Types commands in the session of an agent, from another process."""

    def __init__(self, home, dialect=AnthropicDialect, **options):
        self.agent = Agent(home, dialect, **{"window": 200_000, **options})
        self.home, self.is_subscriber = home, False

    def _opened(self, session=None):
        agent = self.agent
        opened = Session(FolderStore(self.home), session or agent.session, format_named("anthropic"), options=Options())
        opened.conversation.update(agent.history)
        host = HostState(window=agent.options["window"], model=agent.options["model"], now=agent.now, cache_ttl=300)
        return opened, replace(host, subscription=self.is_subscriber)

    def glance(self):
        opened, host = self._opened()
        return opened.status(host).glance().status

    def types(self, name, arguments="", session=None, **facts):
        opened, host = self._opened(session)
        commands = Commands(session=opened, source=SettingsSource(), host=host, spelling="/{}".format)
        self.answer = replace(commands, **facts).run(name, arguments)
        return self.answer.text

    @property
    def cuts(self):
        return [turn.result.report.reason for turn in self.agent.turns if turn.result.report.compacted]


def test_paused_session_starts_no_cut_and_no_other_session_is_paused(tmp_path):
    person, other = Person(tmp_path), Person(tmp_path)
    other.agent.session = "other"

    assert "/resume" in person.types("pause")
    for each in (person, other):
        each.agent.play([*START, *chores(8, start=20, lines=200), DONE, Pause(400), Prompt("Go on.")])

    assert person.cuts == [] and other.cuts
    assert "paused in this session" in person.types("status")
    person.types("resume")
    assert person.agent.play([Pause(400)]).result.report.compacted


@pytest.mark.parametrize("dialect", [AnthropicDialect, BindingDialect])
def test_undo_takes_back_one_cut_at_a_time_and_keeps_the_turns_since(tmp_path, dialect):
    person = Person(tmp_path, dialect, preset="light")
    agent = person.agent

    def thoughtful(first):
        return [Step([shell(f"./job {n}", log(n, 200))], thinking=f"Thought {n}") for n in range(first, first + 8)]

    for first in (0, 10):
        agent.play([Prompt(f"Task {first}."), *thoughtful(first), DONE])
        agent.send(force=True)
    agent.play([Prompt("Since."), *thoughtful(20)[:1]])
    assert log(10, 200) not in agent.send().request.text

    assert "taken back" in person.types("undo")
    request = agent.play(thoughtful(30)[:2]).request
    assert log(10, 200) in request.text and log(20, 200) in request.text and log(0, 200) not in request.text
    assert ("Thought 20" in request.text) == (dialect is AnthropicDialect)
    assert "./job" in person.types("show")

    person.types("undo")
    agent.restart()
    turn = agent.send()
    assert log(0, 200) in turn.request.text
    assert turn.result.messages == apply_patches(agent.history, person.answer.outcome.patches)
    assert (turn.result.messages == agent.history) == (dialect is AnthropicDialect)
    with pytest.raises(InvalidInput, match="no cut to take back"):
        person.types("undo")
    assert "Cuts: 2 (2 taken back)." in person.types("status")


@pytest.mark.parametrize("session", ["main", "fork"])
def test_undo_after_undo_takes_back_one_cut_each_time(tmp_path, session):
    person = Person(tmp_path, window=1_000_000)
    agent, firsts = person.agent, range(0, 60, 10)
    for first in firsts:
        extend(agent, [Prompt(f"Task {first}."), *chores(8, start=first, lines=200), DONE])
        agent.send(force=True)
    agent.session = session
    sent = [agent.send().result.messages]

    for _ in firsts:
        person.types("undo")
        sent.append(agent.send().result.messages)

    in_view = [sum(log(first, 200) in str(each).replace("\\n", "\n") for first in firsts) for each in sent]
    assert in_view == [0, 1, 2, 3, 4, 5, 6] and sent[-1] == agent.history


@pytest.mark.parametrize("dialect", [AnthropicDialect, BindingDialect])
@pytest.mark.parametrize("command", ["pause", "undo"])
def test_pin_takes_nothing_away_while_cuts_are_held(tmp_path, command, dialect):
    person = Person(tmp_path, dialect, handover=lambda messages: "A note.")
    agent = person.agent
    agent.play([*START[:6], DONE])
    agent.send(force=True)
    extend(agent, [Prompt("More."), *(replace(step, thinking="Hm.") for step in chores(4, start=20, lines=200)), DONE])
    ref = agent.compactor.search("job 1 wrote batch 20 ", session=agent.session)[0].ref
    if command == "undo":
        person.types("pin", ref)
        assert log(20, 200) not in agent.send().request.text and agent.turns[-1].result.report.note

    person.types(command)
    person.types("pin", ref)

    text = agent.play([Prompt("Go on.")]).request.text
    assert log(1, 200) in text and log(20, 200) in text and log(0, 200) not in text
    assert not agent.send().result.report.compacted
    person.types("undo")
    assert log(0, 200) in agent.send().request.text


def test_fork_does_not_inherit_a_cut_that_was_taken_back(tmp_path):
    person = Person(tmp_path, preset="light")
    extend(person.agent, START)
    person.agent.send(force=True)
    person.types("undo")

    person.agent.session = "fork"

    assert person.agent.send().result.messages == person.agent.history


def test_hold_after_an_undo_ends_when_the_host_has_summarized_the_turns(tmp_path):
    person = Person(tmp_path)
    extend(person.agent, [event for n in range(9) for event in (Prompt(f"Question {n}."), DONE)] + START)
    person.agent.send(force=True)
    person.types("undo")

    person.agent.history = []
    extend(person.agent, [*START, DONE, Prompt("Go on.")])

    assert person.agent.play([Pause(400)]).result.report.reason == "cold cache"


def test_request_after_an_undo_is_charged_its_write_and_moves_the_status_line(tmp_path):
    person = Person(tmp_path, model="claude-sonnet-4-5")
    agent = person.agent
    extend(agent, START)
    agent.send(force=True)
    person.types("undo")
    before = FolderStore(tmp_path).ledger.balance("main").saved

    tokens = agent.play([DONE, Prompt("Go on."), *chores(2, start=20, lines=200)]).result.report.tokens_after

    assert FolderStore(tmp_path).ledger.balance("main").saved < before - 0.05
    assert person.glance().startswith(f"context {tokens / 1e3:.0f}k/200k")


def test_subscriber_is_shown_no_dollars_and_the_note_counts_against_the_quota(tmp_path):
    reply = SummaryReply("Tabs.", input_tokens=10_500, cached_tokens=10_000, output_tokens=700)
    person = Person(tmp_path, model="claude-sonnet-4-5", handover=lambda _: reply)
    extend(person.agent, START[:6])
    person.agent.send()
    person.agent.send(force=True)

    charged = Balance().after_cut(*FolderStore(tmp_path).ledger.cuts("main"))

    for weight in (0, 0.025):
        note = (10_000 * 3 * weight + 500 * 3.75 + 700 * 15) / 1e6
        assert charged.used.at(weight) == -charged.avoided.at(weight) == pytest.approx(note, rel=0.02)
    assert "$" in person.glance()
    person.is_subscriber = True
    assert "$" not in person.glance() and "quota" in person.glance()
    assert "count 0.025 of a new one (a subscription)" in person.types("status")


def test_no_cut_follows_an_undo_in_that_turn_or_the_next(tmp_path):
    person = Person(tmp_path)
    person.agent.play([*START, DONE, Pause(400)])
    made = len(person.cuts)

    person.types("undo")
    person.agent.play([Pause(400), Prompt("Next."), *chores(3, start=20, lines=200), Pause(400), DONE])
    assert len(person.cuts) == made > 0

    assert person.agent.play([Pause(400), Prompt("The one after.")]).result.report.compacted


def test_undo_that_would_not_fit_changes_nothing(tmp_path):
    person = Person(tmp_path, window=20_000)
    person.agent.play(START[:5])
    person.agent.send(force=True)
    before = person.agent.play(START[5:7]).result
    person.agent.options["window"] = before.report.tokens_after + 1_000

    with pytest.raises(InvalidInput, match="Nothing was changed"):
        person.types("undo")

    assert person.agent.send().result.messages == before.messages


def test_show_says_what_went_and_what_stayed_in_a_persons_words(tmp_path):
    person = Person(tmp_path, preset="light", handover=lambda messages: "Tabs, not \x1b[2Jspaces.")
    assert "No cut" in person.types("show")
    person.agent.play([*START, DONE, Prompt("Go on.")])
    person.agent.send(force=True)

    gone, _, kept = person.types("show").partition("Kept word for word:")

    assert "(manual), took the context from" in gone and "1 file read, " in gone and "p/app.py" in gone
    assert " commands, " in gone and "./job" in gone
    assert "2 messages of yours" in kept and "1 reply of the agent's" in kept
    assert "The agent's note:\nTabs, not ?[2Jspaces." in kept


def test_status_and_show_say_why_there_is_no_note(tmp_path):
    person = Person(tmp_path)
    person.agent.play([*START, Pause(400)])

    assert "No hand-over notes: this host cannot repeat" in person.types("status")
    assert "no hand-over note of its own: the program gave no" in person.types("show")


def test_search_reaches_this_sessions_archive_alone(tmp_path):
    person = Person(tmp_path)
    person.agent.play([*START, Pause(400)])

    hits = person.types("search", "job 3 wrote batch")

    ref = next(word for word in hits.split() if word.startswith("bc:"))
    assert "./job 3" in hits and "job 3 wrote" in person.types("search", ref)
    person.agent.history = []
    assert ref not in person.types("search", "job 3 wrote batch", session="other")


def test_search_tells_a_person_how_to_turn_the_page(tmp_path):
    person = Person(tmp_path)
    person.agent.play([*START, *chores(4, start=20, lines=200), Pause(400)])

    first, second = (person.types("search", f"wrote batch{more}") for more in ("", " --page 2"))

    assert first.endswith("add --page 2.") and "--page" not in second
    assert set(WHOLE_REF.findall(second)) - set(WHOLE_REF.findall(first))


def test_every_command_answers_before_the_first_request_and_is_in_the_help(tmp_path):
    person = Person(tmp_path)

    assert all(person.types(name, host=None) and f"/{name}" in person.types("help") for name in COMMANDS)
