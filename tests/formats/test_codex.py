import json

import pytest

from better_compact import Compactor
from better_compact.core.actions import WHOLE_FILE, Read, Verb
from better_compact.core.history import Kind
from better_compact.formats.conversation import Conversation
from better_compact.hosts.codex.format import FORMAT
from support.rollouts import Rollout, message

COMPLETED = "Script completed\nWall time 0.1 seconds\nOutput:\n"
SHOW = "const r = await tools.exec_command({});\ntext({});"


def script_item(script, *outputs, status=COMPLETED):
    call = {"type": "custom_tool_call", "name": "exec", "call_id": "1", "input": script}
    output = [{"type": "input_text", "text": text} for text in (status, *outputs)]
    result = {"type": "custom_tool_call_output", "call_id": "1", "output": output}
    return Conversation(FORMAT, [call, result]).history.items[0]


@pytest.mark.parametrize(
    ("item", "kind"),
    [
        (message("user", "Fix it."), Kind.PROMPT),
        (message("user", "<environment_context>x</environment_context>"), Kind.REMINDER),
        (message("user", "<environment_context>x</environment_context>", origins=["user.text"]), Kind.PROMPT),
        (message("user", "# AGENTS.md instructions for /project"), Kind.REMINDER),
        (message("user", "Anything", origins=["skills.selected_skill_instructions"]), Kind.SKILL),
        (message("user", "So far", origins=["compaction.summary"]), Kind.RECORD),
        (message("user", "From a later release", origins=["not.known"]), Kind.PROMPT),
        ({"type": "additional_tools", "role": "developer", "tools": []}, Kind.SYSTEM),
        ({"type": "compaction", "encrypted_content": "sealed"}, Kind.SYSTEM),
        (message("user", "Message Type: FINAL_ANSWER\nDone") | {"type": "agent_message", "role": None}, Kind.EVENT),
        (message("user", "Message Type: NEW_TASK\nReview") | {"type": "agent_message", "role": None}, Kind.SYSTEM),
    ],
)
def test_tells_what_was_typed_from_what_codex_added(item, kind):
    assert [part.kind for part in FORMAT.parts(item)] == [kind]


@pytest.mark.parametrize(
    ("arguments", "shown", "read"),
    [
        ('{cmd: "cat a.py"}', "r.output", Read("a.py", WHOLE_FILE)),
        ("{cmd:'sed -n \\'5,9p\\' a.py', workdir: `/p`}", "JSON.stringify(r, null, 2)", Read("/p/a.py", range(5, 10))),
        ('{"justification": "cmd: \\"cat b.py\\",", "cmd": "cat a.py"}', "r", Read("a.py", WHOLE_FILE)),
        ('{cmd: "cat a.py"}', "r.output.slice(0, 10)", Read("a.py", None)),
    ],
)
def test_script_covers_a_read_only_if_it_shows_all_of_it(arguments, shown, read):
    assert script_item(SHOW.format(arguments, shown), "text").action.reads == (read,)


def test_script_that_failed_was_cut_or_still_runs_covers_nothing():
    script = SHOW.format('{cmd: "cat a.py"}', "r.output")
    items = [
        script_item(script, "cat: a.py: No such file or directory"),
        script_item(script, "TypeError", status="Script failed\n"),
        script_item(script, "Warning: truncated output (original token count: 11044)"),
        script_item(script, status="Script running with cell ID 1\n"),
    ]

    assert [item.failed for item in items] == [True, True, False, False]
    assert {item.action.reads for item in items} == {(Read("a.py", None),)}
    assert script_item(SHOW.format('{cmd: "cat a.py" + rest}', "r.output"), "text").action.reads == ()


def test_script_is_known_by_the_tools_that_it_calls():
    patch = json.dumps("*** Begin Patch\n*** Update File: src/a.py\n@@\n-a\n+b\n*** End Patch")
    both = 'await Promise.all([tools.exec_command({cmd: "git status"}), tools.exec_command({cmd: "go test ./..."})])'

    edit = script_item(f"const patch = {patch};\ntext(await tools.apply_patch(patch));").action
    assert (edit.verb, edit.changes) == (Verb.EDIT, ("src/a.py",))
    assert script_item("await tools.update_plan({plan: []})").action.verb is Verb.TODO
    assert (script_item(both).action.verb, script_item(both).action.subject) == (Verb.TEST, "git status; go test ./...")


def test_removed_block_takes_its_origin_with_it():
    context, origins = "<environment_context>" + "x y " * 50 + "</environment_context>", ["environment", "user.text"]
    rollout = Rollout().item(message("user", context, "Go.", origins=origins)).work(20).item(message("user", context))
    items = [line["payload"] for line in rollout.work(1).lines[1:]]

    sent = Compactor(window=8_000).prepare(items, format="codex").messages

    assert sent[0] == message("user", "Go.", origins=["user.text"])


def test_lines_of_a_rollout_are_compacted_like_bare_items():
    lines = Rollout().prompt("Go.").work(20).count(9).lines

    result = Compactor(window=8_000).prepare(lines, format="codex")

    assert result.report.tokens_after < 4_000
    assert [line for line in result.messages if line["type"] != "response_item"] == [lines[at] for at in (0, 1, 3, -1)]
