"""A pin brings back what has left the view, with the next request."""

import pytest

from better_compact import InvalidInput
from better_compact.core.history import Attachment
from support.claude_plugin import IMAGE, PICTURE
from support.cuts import after_cuts, both_ways, cut_again, extend
from support.dialects import AnthropicDialect, BindingDialect, ResponsesDialect
from support.host_dialects import PiDialect
from support.steps import Call, Prompt, Step, chores, edit, log, shell
from support.views import read_of

LINES = [f"rate_of_region_{n} = {n}" for n in range(50)]
TEXT, CHANGED = "\n".join(LINES) + "\n", "rate_of_region_7 = 21"
MUCH_LATER = [Step([shell(f"true {n}", "")]) for n in range(420)]


def after_the_file_left(home, events, **options):
    agent = after_cuts(home / "store", [Prompt("Go."), *events, *MUCH_LATER], cuts=2, **options)
    assert LINES[20] not in agent.turns[-1].request.text
    agent.compactor.pin("tax.py", session=agent.session)
    return agent


@both_ways
def test_a_file_that_has_left_is_back_at_once_and_stays(tmp_path, rewritten):
    agent = after_the_file_left(tmp_path, [read_of("/p/tax.py", TEXT)], rewritten=rewritten)
    turn = agent.send()
    assert TEXT.strip() in turn.request.text and turn.result.report.reason == "pin"
    if rewritten:
        agent.history = list(turn.result.messages)
    extend(agent, chores(1))
    assert not agent.send().result.report.compacted
    assert cut_again(agent, rewritten=rewritten).count(LINES[20]) == 1


@both_ways
def test_it_comes_back_as_it_stands(tmp_path, rewritten):
    file = tmp_path.resolve() / "tax.py"
    file.write_text(TEXT.replace(LINES[7], CHANGED).replace(LINES[30], "never_seen = 1"))
    events = [read_of(file, TEXT), edit(str(file), LINES[7], CHANGED)]
    text = after_the_file_left(tmp_path, events, rewritten=rewritten, workspace=tmp_path).send().request.text
    assert LINES[20] in text and LINES[7] not in text and LINES[30] not in text and "never_seen" not in text


@both_ways
def test_a_file_that_the_agent_wrote_comes_back_too(tmp_path, rewritten):
    file = tmp_path.resolve() / "tax.py"
    file.write_text(TEXT)
    written = Call("Write", {"file_path": str(file), "content": TEXT}, "File created successfully")
    agent = after_the_file_left(tmp_path, [written], rewritten=rewritten, workspace=tmp_path)
    assert TEXT.strip() in agent.send().request.text


def test_the_error_of_a_failed_read_does_not_come_back_as_the_file(tmp_path):
    failed = Call("Bash", {"command": "cat /p/tax.py"}, "The sandbox is not ready.", failed=True)
    agent = after_the_file_left(tmp_path, [read_of("/p/tax.py", TEXT), failed], rewritten=True)
    assert TEXT.strip() in agent.send().request.text


def test_a_note_that_speaks_of_a_pin_does_not_stand_for_it(tmp_path):
    agent = after_cuts(tmp_path, [Prompt("Go."), read_of("/p/tax.py", TEXT)], cuts=0)
    agent.restart(handover=lambda _: "I think so: The user pinned the file tax.py.\nThat is all.")
    agent.send()
    assert LINES[20] not in cut_again(agent)
    agent.compactor.pin("tax.py", session=agent.session)
    assert LINES[20] in agent.send().request.text


def test_a_ref_comes_back_into_a_history_that_a_cut_has_rewritten(tmp_path):
    spec = shell("./spec", log(1, 50))
    agent = after_cuts(tmp_path, [Prompt("Go."), spec], rewritten=True)
    assert spec.output not in agent.turns[-1].request.text
    ref = agent.compactor.search("job 1 wrote batch 20 ", session=agent.session)[0].ref
    agent.compactor.pin(ref, session=agent.session)
    assert spec.output in agent.send().request.text


PICTURE_REF = Attachment("image/png", PICTURE).ref
AS_A_RESULT = {
    AnthropicDialect: ("content", [IMAGE]),
    BindingDialect: ("content", [IMAGE]),
    ResponsesDialect: ("output", [{"type": "input_image", "image_url": f"data:image/png;base64,{PICTURE}"}]),
    PiDialect: ("content", [{"type": "image", "mimeType": "image/png", "data": PICTURE}]),
}


def having_seen_a_picture(home, dialect=AnthropicDialect, tool="Read"):
    look = Step([shell("./job 7", log(7, 60)), Call(tool, {"path": "/p/mock.png"}, "")], thinking="Let me look.")
    agent = after_cuts(home, [Prompt("Go."), *chores(2), look], dialect, cuts=0)
    result, (key, content) = agent.history[-1], AS_A_RESULT[dialect]
    (result["content"][-1] if result.get("role") == "user" else result)[key] = content
    extend(agent, chores(2, start=10))
    return agent


def pictures_sent(agent):
    return repr(agent.turns[-1].result.messages).count(PICTURE)


@pytest.mark.parametrize(("tool", "name"), [("Read", "mock.png"), ("view_image", "mock.png"), ("Read", PICTURE_REF)])
@pytest.mark.parametrize("dialect", AS_A_RESULT, ids=lambda each: each.__name__)
def test_a_picture_that_has_left_is_back_at_once_and_stays_until_it_is_unpinned(tmp_path, dialect, tool, name):
    agent = having_seen_a_picture(tmp_path, dialect, tool)
    cut_again(agent)
    assert pictures_sent(agent) == 0
    agent.compactor.pin(name, session=agent.session)
    assert agent.send().result.report.reason == "pin" and pictures_sent(agent) == 1
    extend(agent, chores(1, start=20))
    assert not agent.send().result.report.compacted
    assert log(7, 60) not in cut_again(agent, start=3_000) and pictures_sent(agent) == 1
    agent.compactor.unpin(name, session=agent.session)
    cut_again(agent, start=4_000)
    assert pictures_sent(agent) == 0


@both_ways
def test_a_picture_that_is_pinned_while_in_view_stays(tmp_path, rewritten):
    agent = having_seen_a_picture(tmp_path)
    agent.send()
    agent.compactor.pin("mock.png", session=agent.session)
    cut_again(agent, rewritten=rewritten)
    cut_again(agent, start=3_000)
    assert pictures_sent(agent) == 1


def test_a_rewritten_history_is_told_the_ref_of_a_pinned_picture(tmp_path):
    agent = having_seen_a_picture(tmp_path)
    cut_again(agent, rewritten=True)
    agent.send()
    agent.compactor.pin("mock.png", session=agent.session)
    assert f"The user pinned {PICTURE_REF}: <output>mock.png [image/png" in agent.send().request.text


def test_a_name_that_means_nothing_is_refused(tmp_path):
    (tmp_path / "unread.md").write_text("Not read yet.")
    agent = after_cuts(tmp_path / "store", [Prompt("Go.")], workspace=tmp_path)
    (tmp_path / "unread.png").write_bytes(b"\x89PNG\0")
    agent.compactor.pin("unread.md", session=agent.session)
    agent.compactor.pin("unread.png", session=agent.session)
    with pytest.raises(InvalidInput, match=r"no file named 'tax\.py'"):
        agent.compactor.pin("tax.py", session=agent.session)
    assert not agent.send().result.report.compacted
