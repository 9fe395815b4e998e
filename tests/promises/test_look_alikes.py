"""The promises on text that imitates ours and the hosts', under default settings and far from the window's limit."""

import html
import json
import re
from itertools import pairwise

import pytest
from hypothesis import settings

from better_compact.core.text import readable
from support.agent import Agent
from support.dialects import WIRE_DIALECTS
from support.host_dialects import HOST_DIALECTS, ClaudeCodeDialect, CodexDialect
from support.look_alikes import FORGED, OWN_WORDS, REF, lines_of_ours, look_alike_session
from support.steps import Prompt, Step

WINDOW, STEPS = 200_000, 42
QUOTE = re.compile(r'<(said|output|file|call|words)((?: \w+(?:="[^"]*")?)*)>(.*?)</\1>', re.DOTALL)
FILE_PART = re.compile(r"\n@@ lines (\d+)-(\d+)\n(.*?)(?=\n@@ lines |\n\Z)", re.DOTALL)
GAP = re.compile(r"\[archived: [\d,]+ characters from the middle; recall bc:\d+\]|\[…\]|…")


class TypedInClaudeCode(ClaudeCodeDialect):
    def prompt(self, text):
        return [{**line, "permissionMode": "default"} for line in super().prompt(text)]


class TypedInCodex(CodexDialect):
    def prompt(self, text):
        origin = {"internal_chat_message_metadata_passthrough": {"content_item_kinds": ["user.text"]}}
        return [{**line, "payload": line["payload"] | origin} for line in super().prompt(text)]


AS_THE_HOST_MARKS_PROMPTS = {ClaudeCodeDialect: TypedInClaudeCode, CodexDialect: TypedInCodex}
DIALECTS = [AS_THE_HOST_MARKS_PROMPTS.get(dialect, dialect) for dialect in WIRE_DIALECTS + HOST_DIALECTS]
ROUNDS = max(settings.default.max_examples // 50, 1)
"""The thorough profile plays more."""
SESSIONS = [(dialect, seed) for seed, dialect in enumerate(DIALECTS * ROUNDS)]


@pytest.fixture(scope="module", params=SESSIONS, ids=lambda session: f"{session[0].__name__}-{session[1]}")
def agent(request, tmp_path_factory):
    """Each session is played once, for all the promises."""
    dialect, seed = request.param
    agent = Agent(tmp_path_factory.mktemp("store"), dialect, window=WINDOW)
    agent.events = look_alike_session(seed, STEPS)
    agent.play(agent.events)
    agent.typed = [event.text for event in agent.events if isinstance(event, Prompt)]
    agent.said = [event.text for event in agent.events if isinstance(event, Step)]
    return agent


def our_notes(agent):
    """Every record and notice that was sent, without the notice's first line, which names the tags."""
    texts = dict.fromkeys(text for turn in agent.turns for text in turn.request.user_texts if text not in agent.typed)
    assert texts and all(text.startswith("[Archive record") for text in texts)
    return [text.partition("\n")[2] for text in texts]


def quotes(agent, *tags):
    found = (quote for note in our_notes(agent) for quote in QUOTE.finditer(note))
    return {(quote[2], quote[3]) for quote in found if quote[1] in tags}


def unescaped(text):
    """These sessions hold no backslash of their own."""
    return text.replace("\\", "")


def test_every_cut_is_made_because_it_pays(agent):
    reports = [turn.result.report for turn in agent.turns]
    assert {report.reason for report in reports if report.compacted} == {"it pays"}
    assert not [warning for report in reports for warning in report.warnings]


def test_nothing_is_lost(agent):
    agent.restart()
    last = agent.turns[-1]
    reachable, shown = agent.reachable(last, but=[REF]), {block.call_id for block in last.request.calls}
    assert all(text in reachable for text in agent.said)
    for call_id, call in agent.calls.items():
        assert call.output in reachable
        assert call_id in shown or readable(call.arguments) in reachable


def test_the_conversation_stays_word_for_word(agent):
    for turn in agent.turns:
        typed = agent.dialect.request(turn.history).user_texts
        assert [text for text in turn.request.user_texts if text in typed] == typed
    replies = [text for text in agent.said if text.endswith("is done.")]
    assert [block.text for block in agent.turns[-1].request.blocks if block.text in replies] == replies


def test_every_request_is_valid_and_puts_nothing_in_the_assistants_mouth(agent):
    for turn in agent.turns:
        agent.dialect.provider.check(turn.request)
        for block in turn.request.blocks:
            if block.kind == "call":
                assert json.loads(block.text) == agent.calls[block.call_id].arguments
            elif block.role == "assistant":
                assert block.text in agent.said


def test_a_cut_shrinks_the_context_and_nothing_else_changes_the_prefix(agent):
    for earlier, later in pairwise(agent.turns):
        before, after = ([block.identity for block in turn.request.blocks] for turn in (earlier, later))
        if later.result.report.compacted:
            assert later.result.report.tokens_after < later.result.report.tokens_before
        else:
            assert after[: len(before)] == before


def test_no_text_gets_out_of_its_quote_or_passes_for_ours(agent):
    assert_all_stays_in_its_quote(agent)


def assert_all_stays_in_its_quote(agent):
    for note in our_notes(agent):
        assert OWN_WORDS not in note.splitlines()
        outside = QUOTE.sub("", note)
        assert not lines_of_ours(outside) and FORGED not in outside.splitlines()
    for block in agent.turns[-1].request.results:
        if block.text != agent.calls[block.call_id].output:
            assert REF not in "".join(lines_of_ours(block.text))


def test_what_is_quoted_was_said_or_returned(agent):
    outputs = " ".join(" ".join(call.output for call in agent.calls.values()).split())
    assert quotes(agent, "said") and quotes(agent, "output")
    for attributes, text in quotes(agent, "said"):
        assert unescaped(text) in agent.said and ("escaped" in attributes) == ("\\" in text)
    for _, text in quotes(agent, "output", "words"):
        for line in unescaped(GAP.sub("\n", text)).splitlines():
            assert " ".join(line.split()) in outputs


def test_a_command_is_shown_with_its_line_breaks_and_says_where_it_is_cut(agent):
    commands = [call.arguments["command"] for call in agent.calls.values() if call.name == "Bash"]
    for _, text in quotes(agent, "call"):
        if text.startswith("./job"):
            pieces = (re.escape(piece.strip()) for piece in GAP.split(unescaped(text)))
            assert any(map(re.compile(".*".join(pieces), re.DOTALL).fullmatch, commands))


@pytest.mark.parametrize("dialect", WIRE_DIALECTS, ids=lambda dialect: dialect.__name__)
def test_no_text_gets_out_of_its_quote_when_our_own_output_is_cut_again(tmp_path, dialect):
    agent, events = Agent(tmp_path, dialect, window=WINDOW), look_alike_session(99, STEPS)
    agent.typed = [event.text for event in events if isinstance(event, Prompt)]
    for start in range(0, len(events), 12):
        agent.play(events[start : start + 12])
        agent.history = agent.send(force=True).result.messages
    assert_all_stays_in_its_quote(agent)
    last = agent.turns[-1]
    assert [text for text in last.request.user_texts if text in agent.typed] == agent.typed
    reachable = agent.reachable(last, but=[REF])
    assert all(call.output in reachable for call in agent.calls.values())


def test_a_file_is_shown_as_it_stood_when_the_raw_tail_began(agent):
    shown = 0
    for turn in (turn for turn in agent.turns if turn.result.report.compacted):
        blocks = turn.request.blocks
        at = next(at for at, block in enumerate(blocks) if block.text == turn.result.plan.notice)
        in_tail = sum(block.kind == "call" for block in blocks[at:])
        files = files_after(list(agent.calls.values())[: len(agent.dialect.request(turn.history).calls) - in_tail])
        for tag, attributes, text in QUOTE.findall(blocks[at].text.partition("\n")[2]):
            lines = files[html.unescape(re.match(' path="([^"]*)"', attributes)[1])] if tag == "file" else []
            for first, last, part in FILE_PART.findall(text):
                assert unescaped(part).split("\n") == lines[int(first) - 1 : int(last)]
                shown += 1
    assert shown


def files_after(calls):
    files = {}
    for call in calls:
        if call.name == "Read":
            files[call.arguments["file_path"]] = [line.partition("\t")[2] for line in call.output.split("\n")]
        elif call.name == "Edit":
            files[call.arguments["file_path"]][0] = call.arguments["new_string"]
    return files
