"""The agents' recall tool: several refs at once, and only what their own session has seen."""

import base64

import pytest

from better_compact.engine.recall import answer_tool_call
from better_compact.store.folder import FolderStore
from support.agent import Agent
from support.steps import Prompt, Step, chores, log, shell

EARLY, LATE = f"{log(70, 60)}\nthe early password is otter", f"{log(71, 60)}\nthe late password is heron"


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    """Alice's session, a fork of it that is made before her second secret, and Bob's."""
    agent = Agent(tmp_path_factory.mktemp("store"), preset="light")
    agent.session = "alice"
    agent.play([Prompt("Start."), Step([shell("./early", EARLY)]), *chores(12)])
    at_the_fork = list(agent.history)
    agent.play([Step([shell("./late", LATE)]), *chores(12, start=12)])
    agent.session, agent.history = "fork", at_the_fork
    agent.send()
    agent.session, agent.history = "bob", []
    agent.play([Prompt("Other work."), *chores(12, start=50)])
    return agent


def ref_of(agent, word):
    return agent.compactor.search(word, session="alice")[0].ref


@pytest.mark.parametrize(
    ("session", "seen"), [("alice", ["otter", "heron"]), ("fork", ["otter"]), ("bob", []), ("", []), ("ali", [])]
)
def test_a_session_reaches_only_what_it_has_seen(agent, session, seen):
    def reached(ask):
        return [word for word in ("otter", "heron") if f"password is {word}" in ask(word)]

    def tool(**arguments):
        return agent.compactor.run_recall_tool(arguments, session=session)

    both = f"{ref_of(agent, 'otter')} {ref_of(agent, 'heron')}"
    assert reached(lambda word: tool(ref=ref_of(agent, word))) == seen
    assert reached(lambda _: tool(ref=both)) == seen
    assert reached(lambda _: tool(query="which password")) == seen
    assert reached(lambda word: str(agent.compactor.search(word, session=session))) == seen


def test_another_sessions_ref_is_answered_like_one_that_does_not_exist(agent):
    real, made_up = ref_of(agent, "otter"), f"bc:{1:018}"
    answers = [agent.compactor.run_recall_tool({"ref": ref}, session="bob").replace(ref, "") for ref in (real, made_up)]
    assert answers[0] == answers[1] and "Nothing is archived" in answers[0]


def test_a_program_that_names_no_session_opens_refs_only_while_it_has_just_one(agent, tmp_path):
    assert "otter" not in agent.compactor.run_recall_tool({"ref": ref_of(agent, "otter")})
    alone = Agent(tmp_path, preset="light")
    alone.play([Prompt("Start."), Step([shell("./early", EARLY)]), *chores(12)])
    assert alone.compactor.run_recall_tool({"ref": ref_of(agent, "otter")}) == EARLY


def test_the_mark_of_another_sessions_picture_brings_no_picture(tmp_path):
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(b"private").decode()}
    agent = Agent(tmp_path, preset="light")
    agent.play([Prompt("Look."), Step([shell("./shot", "")])])
    agent.history[-1]["content"][0]["content"] = [{"type": "image", "source": source}]
    agent.play(chores(12))
    hit = agent.compactor.search("image/png", session="main")[0]
    agent.session, agent.history = "other", []
    agent.play([Prompt("Echo."), Step([shell("./echo", hit.snippet)]), *chores(12, start=20)])
    pictures = [answer_tool_call(FolderStore(tmp_path), {"ref": hit.ref}, session=id)[1] for id in ("main", "other")]
    assert list(map(len, pictures)) == [1, 0]


@pytest.mark.parametrize(
    "spelled", [lambda r: {"ref": " ".join(r)}, lambda r: {"ref": ",".join(r)}, lambda r: {"refs": r}]
)
def test_one_call_recalls_several_refs_and_names_those_that_fail(agent, spelled):
    refs = [ref_of(agent, "otter"), "bc:123", ref_of(agent, "heron")]
    early, unknown, late = agent.compactor.run_recall_tool(spelled(refs), session="alice").split("\n\n")
    assert (early, late) == (f"=== {refs[0]} ===\n{EARLY}", f"=== {refs[2]} ===\n{LATE}")
    assert unknown.startswith("=== bc:123 ===\nNothing is archived")


def test_of_a_result_that_is_one_long_line_a_query_shows_what_is_around_each_match(tmp_path):
    agent, pad = Agent(tmp_path, preset="light"), "-" * 1_500
    agent.play([Prompt("Start."), Step([shell("./json", f"key=1{pad}KEY=2{pad}\nkey=3")]), *chores(12)])
    answer = agent.compactor.run_recall_tool({"ref": agent.compactor.search("key=2")[0].ref, "query": "key="})
    assert answer.split("\n") == [f"1: key=1{pad[:199]}…", f"1: …{pad[:200]}KEY=2{pad[:199]}…", "2: key=3"]


def test_the_tool_and_the_library_take_filters(agent):
    assert [hit.subject for hit in agent.compactor.search("password", session="alice", file="late")] == ["./late"]
    answer = agent.compactor.run_recall_tool({"query": "password", "tool": "Read"}, session="alice")
    assert answer == "Nothing archived matches 'password' in calls of 'Read'."
