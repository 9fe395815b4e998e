"""The few lines that follow a prompt which refers to something archived."""

import pytest

from better_compact.core.markup import OFFER_HEADING
from better_compact.core.refs import REF
from better_compact.errors import StoreError
from better_compact.store.folder import FolderSummaries
from support.agent import Agent
from support.dialects import AnthropicDialect, BindingDialect, ChatDialect, ResponsesDialect
from support.host_dialects import HOST_DIALECTS
from support.model_server import Reply, prefix_changes
from support.steps import Prompt, Step, chores, log, shell

FACTS = {
    "a path": ("wrote deploy/staging/values.yaml with 3 replicas", "What is in deploy/staging/values.yaml?"),
    "a hash": ("built 4e1243bd22c66e76c2ba9eddc1f91394 from main", "Roll back 4e1243bd."),
    "an error": ("lease held by another worker since noon", "Again I get Error: lease held by another worker"),
    "a name": ("flushIntervalMs = 250", "Halve flushIntervalMs."),
    "a rare phrase": ("the nightly export skips archived tenants", "Why is it that nightly export skips archived ones"),
}
FACT, QUESTION = FACTS["a hash"]


def after_a_cut(home, dialect=AnthropicDialect, **options):
    agent = Agent(home, dialect, window=12_000, preset="light", **{"offer_recall": True} | options)
    output = "\n".join([log(90, 30), *(fact for fact, _ in FACTS.values()), log(91, 30)])
    agent.play([Prompt("Start."), Step([shell("./first", output)]), *chores(16)])
    agent.send(force=True)
    agent.history += agent.dialect.step(agent.turns[-1].request, Reply("Done. See also notes/summary.md."), [])
    return agent


def offers(turn):
    return [block.text for block in turn.request.blocks if block.text.startswith(OFFER_HEADING)]


@pytest.mark.parametrize(("fact", "prompt"), FACTS.values(), ids=FACTS)
def test_a_prompt_that_refers_to_what_has_left_the_view_is_followed_by_it(tmp_path, fact, prompt):
    agent = after_a_cut(tmp_path)
    assert fact not in agent.turns[-1].request.text
    turn = agent.play([Prompt(prompt)])
    (offer,) = offers(turn)
    assert [block.text for block in turn.request.blocks[-2:]] == [prompt, offer]
    assert offer.endswith(f"\n> {fact}") and fact in agent.compactor.recall(REF.findall(offer)[0])


@pytest.mark.parametrize(
    "prompt",
    ["Thanks, now go on with the next job.", "Open notes/summary.md.", "What about unseen/file.py?", '"wrote batch"'],
)
def test_none_follows_a_prompt_about_what_is_in_view_unknown_or_everywhere(tmp_path, prompt):
    assert offers(after_a_cut(tmp_path).play([Prompt(prompt)])) == []


def test_none_is_made_unless_the_setting_is_on(tmp_path):
    assert offers(after_a_cut(tmp_path, offer_recall=False).play([Prompt(QUESTION)])) == []


@pytest.mark.parametrize("dialect", [AnthropicDialect, BindingDialect, ChatDialect, ResponsesDialect, *HOST_DIALECTS])
def test_the_prefix_holds_through_a_restart_a_fork_and_turning_it_off(tmp_path, dialect):
    agent = after_a_cut(tmp_path, dialect)
    start = len(agent.turns) - 1
    (offer,) = offers(agent.play([Prompt(QUESTION), Step([shell("ls", "a")], thinking="Hm.")]))
    agent.restart()
    agent.play([Step(text="Rolled back."), Prompt("Thanks.")])
    agent.restart(offer_recall=False)
    agent.session = "fork"
    agent.play([Step([shell("ls", "b")])])
    agent.compactor.erase("main")
    agent.restart()
    assert offers(agent.send()) == [offer]
    assert prefix_changes([turn.request for turn in agent.turns[start:]]) == []


def test_an_offer_is_counted_and_is_erased_with_its_session(tmp_path):
    sizes = []
    for is_on in (False, True):
        agent = after_a_cut(tmp_path / str(is_on), offer_recall=is_on)
        sizes.append(agent.play([Prompt(QUESTION)]).result.report.tokens_after)
    assert 50 < sizes[1] - sizes[0] < 200
    agent.compactor.erase("main")
    assert not any(b"4e1243b" in path.read_bytes() for path in (tmp_path / "True").rglob("*") if path.is_file())


def test_one_that_cannot_be_recorded_is_not_sent(tmp_path, monkeypatch):
    def refuse(*_):
        raise StoreError("The disk is full.")

    agent = after_a_cut(tmp_path)
    monkeypatch.setattr(FolderSummaries, "put", refuse)
    turn = agent.play([Prompt(QUESTION)])
    assert offers(turn) == [] and turn.result.plan and "disk is full" in turn.result.report.warnings[0]


def test_it_leaves_with_a_prompt_that_is_wound_back(tmp_path):
    agent = after_a_cut(tmp_path)
    before = list(agent.history)
    assert offers(agent.play([Prompt(QUESTION)]))
    agent.history = before
    assert offers(agent.play([Prompt("Never mind.")])) == []
