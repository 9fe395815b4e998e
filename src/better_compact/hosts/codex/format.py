"""Codex's history: items of the Responses API, bare or in the lines of a rollout, and what Codex adds to them."""

import json
import re
from collections.abc import Sequence

from msgspec.structs import replace

from better_compact.core.history import NOTICE_TOPIC, Action, FileEdit, Kind, Part, Read, Rule, Verb
from better_compact.core.layout import Answer, Change, Note
from better_compact.formats import Format, Message, blocks, tools
from better_compact.formats.openai_chat import RAW_INPUT
from better_compact.formats.openai_responses import FORMAT as RESPONSES
from better_compact.formats.tools import edits_in_patch

ITEM_LINE = "response_item"
OWN_NOTE = "better_compact"
"""A key of a line as we read it, never of a stored one. Its value is `NOTICE` or `RECORD`."""
NOTICE, RECORD = "notice", "record"
WAY_BACK = (
    "call `recall` in the mcp__better_compact tool namespace if you have it, else run `better-compact recall REF` or "
    "`better-compact search TEXT`"
)
"""Codex shows the model only the namespace of an MCP server, and not its tools."""

_ORIGINS = "internal_chat_message_metadata_passthrough"
_PER_BLOCK = ("content_item_kinds", "content_item_metadata")
_KIND_OF_ORIGIN = {
    "user.text": Kind.PROMPT,
    "compaction.summary": Kind.RECORD,
    "skills.selected_skill_instructions": Kind.SKILL,
}
_KIND_OF_OPENING = {
    "# AGENTS.md instructions": Kind.REMINDER,
    "<user_instructions>": Kind.REMINDER,
    "<recommended_plugins>": Kind.REMINDER,
    "<turn_aborted>": Kind.EVENT,
    "Another language model started to solve this problem": Kind.RECORD,
}
_REPORT_OPENING = "Message Type: FINAL_ANSWER\n"

_STRING = r'"(?:[^"\\\n]|\\.)*+"' r"|'(?:[^'\\\n]|\\.)*+'" r"|`(?:[^`\\$]|\\.|\$(?!\{))*+`"
_OBJECT = rf"\{{(?P<fields>(?:{_STRING}|[^{{}}\"'`])*+)\}}"
_SHELL_CALL = rf"tools\.(?:exec_command|shell_command)\(\s*+{_OBJECT}\s*+\)"
_SHELL_CALLS = re.compile(_SHELL_CALL)
_FIELD = re.compile(rf"""["']?\b(cmd|command|workdir)["']?\s*+:\s*+({_STRING})\s*+(?=,|\Z)|{_STRING}""")
_SHOWS_ONE_CALL = re.compile(
    rf"\s*+(?:const|let) (?P<name>\w++) ?= ?await {_SHELL_CALL};?\s*+"
    r"text\((?:(?P=name)(?:\.output)?|JSON\.stringify\((?P=name)(?:, ?null, ?\d)?\))\);?\s*+"
)
_TOOL = re.compile(r"\btools\.(\w{1,100})\(")
_PATCHED_FILE = re.compile(r"\*\*\* (?:Update|Add|Delete) File: ([^\n\\]{1,500})")
_ESCAPE = re.compile(r"\\(.)")
# A script that prints only a command's output hides its exit code.
_FAILURE = re.compile(r"\AScript failed|\AScript completed\n.*\nOutput:\n+(?:cat|sed|nl|head): ")
_LONGEST_PARSED = 5_000


# What Codex adds to the Responses API: context in the user's role, subagents' reports, and code mode.


class CodexFormat(Format):
    name = "codex"
    joins_replies = True
    rules = Rule.CALLS_ARE_ANSWERED

    def parts(self, message: Message) -> Sequence[Part]:
        if "payload" in message and message["type"] != ITEM_LINE:
            return ()
        item = message.get("payload", message)
        if item.get("type") == "agent_message" and (report := _report_parts(item)):
            return report
        parts = RESPONSES.parts(item)
        if own := message.get(OWN_NOTE):
            kind, topic = (Kind.REMINDER, NOTICE_TOPIC) if own == NOTICE else (Kind.RECORD, "")
            return [replace(part, kind=kind, name=topic) for part in parts]
        if item.get("role") == "user":
            return [_by_origin(part, item) for part in parts]
        if parts[0].kind is Kind.RESULT and script_has_failed(parts[0].text):
            return [replace(parts[0], failed=True)]
        return parts

    def rewrite(self, message: Message, changes: Sequence[tuple[Part, Change]]) -> Message:
        item = RESPONSES.rewrite(message.get("payload", message), changes)
        gone = {part.slot for part, change in changes if change.remove}
        if gone and (origins := item.get(_ORIGINS)):
            lists = {key: origins[key] for key in _PER_BLOCK if origins.get(key)}
            kept = {key: [each for at, each in enumerate(old) if at not in gone] for key, old in lists.items()}
            item[_ORIGINS] = origins | kept
        return {**message, "payload": item} if "payload" in message else item

    def note(self, note: Note, beside: Message) -> Message:
        item = RESPONSES.note(note, beside)
        line = {"type": ITEM_LINE, "payload": item, OWN_NOTE: NOTICE if note.is_notice else RECORD}
        return line if "payload" in beside else item

    def answer(self, answer: Answer, call: Message) -> Message:
        item = RESPONSES.answer(answer, call.get("payload", call))
        return {"type": ITEM_LINE, "payload": item} if "payload" in call else item

    def interpret(self, call: Part, result: Part | None) -> Action:
        return interpret_script(call, result) if is_script(call) else super().interpret(call, result)


def _by_origin(part: Part, item: Message) -> Part:
    """Newer releases record where each block came from. For older ones there is only its opening to go by."""
    if not part.text:
        return part
    origins = (item.get(_ORIGINS) or {}).get(_PER_BLOCK[0]) or ()
    kind = _KIND_OF_ORIGIN.get(origins[part.slot]) if part.slot < len(origins) else None
    kind = kind or next((kind for opening, kind in _KIND_OF_OPENING.items() if part.text.startswith(opening)), None)
    return replace(part, kind=kind) if kind else part


def _report_parts(item: Message) -> list[Part]:
    """A subagent's last word. Other messages between agents can be orders, which stay."""
    content = blocks.blocks_of(item.get("content"))
    if len(content) != 1 or content[0].get("type") not in blocks.TEXT_TYPES:
        return []
    text = blocks.text_of(content[0])
    return [Part(Kind.EVENT, 0, text)] if text.startswith(_REPORT_OPENING) else []


# In code mode the model has one tool, `exec`, and writes JavaScript that calls the real ones. It is never run here.


def is_script(call: Part) -> bool:
    return call.name == "exec" and isinstance(call.arguments.get(RAW_INPUT), str)


def script_has_failed(output: str) -> bool:
    return bool(_FAILURE.match(output, 0, 200))


def interpret_script(call: Part, result: Part | None) -> Action:
    script = call.arguments[RAW_INPUT]
    head, used = script[:_LONGEST_PARSED], list(dict.fromkeys(_TOOL.findall(script)))
    shell = [_shell_action(found["fields"], result) for found in _SHELL_CALLS.finditer(head)]
    # Any other script may print only a part of what it read, so it covers no earlier read.
    if shell and _SHOWS_ONE_CALL.fullmatch(script) and result and result.text.startswith("Script completed"):
        return shell[0]
    patched = _PATCHED_FILE.findall(script) if "apply_patch" in used else []
    changes = tuple(dict.fromkeys([*patched, *(path for action in shell for path in action.changes)]))
    subject = "; ".join(filter(None, [", ".join(patched), *(action.subject for action in shell)])) or ", ".join(used)
    reads = tuple(Read(read.path, None) for action in shell for read in action.reads)
    literals = [each for each in re.findall(_STRING, head) if "*** Begin Patch" in each[:40]] if patched else []
    edits = tuple(edit for literal in literals for edit in edits_in_patch(_value_of(literal)))
    # Any other change is one whose text we do not know.
    unknown = (FileEdit(path) for path in changes if all(edit.path != path for edit in edits))
    action = Action(Verb.RUN, subject, reads, changes, edits=(*edits, *unknown))
    if "update_plan" in used:
        return replace(action, verb=Verb.TODO, subject="")
    if any(each.verb is Verb.TEST for each in shell):
        return replace(action, verb=Verb.TEST)
    return replace(action, verb=Verb.EDIT) if changes else action


def _shell_action(fields: str, result: Part | None) -> Action:
    arguments = {key: _value_of(literal) for key, literal in _FIELD.findall(fields) if key}
    return tools.interpret(Part(Kind.CALL, name="exec_command", arguments=arguments), result)


def _value_of(literal: str) -> str:
    try:
        return str(json.loads(literal))
    except ValueError:
        return _ESCAPE.sub(lambda found: {"n": "\n", "t": "\t"}.get(found[1], found[1]), literal[1:-1])


FORMAT = CodexFormat()
