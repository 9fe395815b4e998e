"""In code mode the model has one tool, `exec`, and writes JavaScript that calls the real ones. It is never run here."""

import json
import re
from dataclasses import replace

from better_compact.formats import tools
from better_compact.formats.openai_common import RAW_INPUT
from better_compact.history.actions import Action, Read, Verb
from better_compact.history.parts import Kind, Part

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


def is_script(call: Part) -> bool:
    return call.name == "exec" and isinstance(call.arguments.get(RAW_INPUT), str)


def has_failed(output: str) -> bool:
    return bool(_FAILURE.match(output, 0, 200))


def interpret(call: Part, result: Part | None) -> Action:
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
    action = Action(Verb.RUN, subject, reads, changes)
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
