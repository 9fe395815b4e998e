"""In code mode the model has one tool, `exec`, and writes JavaScript that calls the real ones. It is never run here."""

import json
import re
from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from better_compact.core.actions import Action, FileEdit, Passage, Read, Verb
from better_compact.core.history import Kind, Part
from better_compact.core.paths import UNSURE, normal
from better_compact.formats import tools
from better_compact.formats.openai_chat import RAW_INPUT
from better_compact.formats.tools.acts import tool_only_looks
from better_compact.formats.tools.edits import uncertain
from better_compact.formats.tools.output import unframed
from better_compact.formats.tools.patches import edits_in_patch
from better_compact.formats.tools.processes import process_of
from better_compact.formats.tools.reads import without_numbers

_STRING = r'"(?:[^"\\\n]|\\.)*+"' r"|'(?:[^'\\\n]|\\.)*+'" r"|`(?:[^`\\$]|\\.|\$(?!\{))*+`"
_OBJECT = rf"\{{(?P<fields>(?:{_STRING}|[^{{}}\"'`])*+)\}}"
_SHELL_CALL = rf"tools\.(?:exec_command|shell_command)\(\s*+{_OBJECT}\s*+\)"
_SHELL_CALLS = re.compile(_SHELL_CALL)
_FIELD = re.compile(rf"""["']?\b(cmd|command|workdir)["']?\s*+:\s*+({_STRING})\s*+(?=,|\Z)|{_STRING}""")
_SHOWS_ONE_CALL = re.compile(
    rf"\s*+(?:const|let) (?P<name>\w++) ?= ?await {_SHELL_CALL};?\s*+"
    r"text\((?:(?P=name)(?:\.output)?|JSON\.stringify\((?P=name)(?:, ?null, ?\d)?\))\);?\s*+"
)
_POLL = re.compile(
    rf"""write_stdin\(\s*+\{{\s*+"?session_id"?: ?(?P<id>\d++)\s*+"""
    rf"""(?:,\s*+"?chars"?: ?(?P<chars>{_STRING}))?(?![^}}]*chars)"""
)
_TOOL = re.compile(r"\btools\.(\w{1,100})\(")
_PATCHED_FILE = re.compile(r"\*\*\* (?:Update|Add|Delete) File: ([^\n\\]{1,500})")
_STRINGS = re.compile(_STRING)
_REPEATS = re.compile(r"\b(?:for|while|if)\b|=>")
_ESCAPE = re.compile(r"\\(.)")
# A script that prints only a command's output hides its exit code.
_FAILURE = re.compile(r"\AScript failed|\AScript completed\n.*\nOutput:\n+(?:cat|sed|nl|head): ")
_LONGEST_PARSED = 5_000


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
    if used == ["write_stdin"] and (poll := _POLL.search(head)) and len(_TOOL.findall(script)) == 1:
        arguments = {"session_id": poll["id"], "chars": _value_of(poll["chars"] or '""')}
        return tools.interpret(Part(Kind.CALL, name="write_stdin", arguments=arguments), result)
    patched = list(map(normal, _PATCHED_FILE.findall(script))) if "apply_patch" in used else []
    changes = tuple(dict.fromkeys([*patched, *(path for action in shell for path in action.changes)]))
    subject = "; ".join(filter(None, [", ".join(patched), *(action.subject for action in shell)])) or ", ".join(used)
    reads = tuple(Read(read.path, None) for action in shell for read in action.reads)
    literals = [each for each in re.findall(_STRING, head) if "*** Begin Patch" in each[:40]] if patched else []
    edits = tuple(edit for literal in literals for edit in edits_in_patch(_value_of(literal)))
    # Any other change is one whose text we do not know.
    unknown = (FileEdit(path) for path in changes if all(edit.path != path for edit in edits))
    output = result.text if result else ""
    if not output.startswith("Script completed") or "verification failed" in output:
        edits = uncertain(edits)
    # A script touches files only through its tools.
    is_understood = len(shell) == len(re.findall(r"\btools\.(?!apply_patch\(|update_plan\()", script))
    may_write = not is_understood or any(each.may_write for each in shell) or ("apply_patch" in used and not patched)
    passages = partial(_somewhere_in, output, {read.path for read in reads})
    action = Action(Verb.RUN, subject, reads, changes, (*edits, *unknown), passages, may_write=may_write)
    action = _described(action, script, shell, result)
    if "update_plan" in used:
        return replace(action, verb=Verb.TODO, subject="")
    if any(each.verb is Verb.TEST for each in shell):
        return replace(action, verb=Verb.TEST)
    return replace(action, verb=Verb.EDIT) if changes else action


def _described(action: Action, script: str, shell: Sequence[Action], result: Part | None) -> Action:
    """A record shows the script, unless all that it does is to run one command."""
    called = [name for name in _TOOL.findall(script) if name not in ("apply_patch", "update_plan")]
    others = [name for name in called if name not in ("exec_command", "shell_command")]
    is_understood = len(shell) == len(called) - len(others) and all(each.command for each in shell)
    is_act = not is_understood or any(each.is_act for each in shell) or not all(map(tool_only_looks, others))
    output = result.text if result else ""
    action = replace(action, is_act=is_act, process=process_of("exec", {}, output), printed=unframed(output))
    if (
        is_understood
        and len(shell) == len(_TOOL.findall(script)) == 1
        and not _REPEATS.search(_STRINGS.sub("", script))
    ):
        return replace(action, command=shell[0].command, folder=shell[0].folder, failed=shell[0].failed)
    return replace(action, command=script, folder=UNSURE) if called else action


def _somewhere_in(output: str, paths: set[str]) -> list[Passage]:
    lines = without_numbers(output.split("\n"))
    return [Passage(path, None, lines) for path in sorted(paths)]


def _shell_action(fields: str, result: Part | None) -> Action:
    arguments = {key: _value_of(literal) for key, literal in _FIELD.findall(fields) if key}
    return tools.interpret(Part(Kind.CALL, name="exec_command", arguments=arguments), result)


def _value_of(literal: str) -> str:
    try:
        return str(json.loads(literal))
    except ValueError:
        return _ESCAPE.sub(lambda found: {"n": "\n", "t": "\t"}.get(found[1], found[1]), literal[1:-1])
