"""What the usual coding tools mean. Wire formats carry any host's tools, so names are matched loosely."""

import re
import shlex
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from better_compact.core.actions import Action, Verb
from better_compact.core.history import Part
from better_compact.core.paths import UNSURE, normal
from better_compact.core.patterns import regex
from better_compact.formats import authorship
from better_compact.formats.authorship import plain_name
from better_compact.formats.tools.acts import script_may_act, tool_only_looks
from better_compact.formats.tools.arguments import PATH_KEYS, first_text
from better_compact.formats.tools.edits import OLD_TEXT_KEYS, edit_action, edits_in_arguments
from better_compact.formats.tools.hashline import hashline_action, hashline_edits
from better_compact.formats.tools.output import EDGE, edges, unframed, without_usage
from better_compact.formats.tools.patches import edits_in_patch
from better_compact.formats.tools.processes import only_polls, process_of
from better_compact.formats.tools.reads import read_action
from better_compact.formats.tools.shell import Ending, interpret_command

_READERS = {"read", "readfile", "view", "viewfile", "open", "cat"}
_EDITORS = {"edit", "multiedit", "write", "writefile", "editfile", "create", "strreplace", "notebookedit", "insert"}
_EDITORS |= {"replace", "writetofile", "createfile", "searchreplace", "replaceinfile"}
_PATCHERS = {"applypatch", "patch"}
_MULTI_TOOLS = {"strreplaceeditor", "strreplacebasededittool"}
_SEARCHERS = {"grep", "glob", "find", "ls", "list", "search", "searchdir", "searchfile", "findfile", "listdir"}
_SHELLS = {"bash", "shell", "execcommand", "shellcommand", "runcommand", "terminal", "powershell", "run", "execute"}
_SKILL_TOOLS = {"skill", "skillview", "loadskill", "activateskill", "useskill"}
_TODO_LISTS = {"todowrite", "updateplan", "todo", "writetodos"}
_TASK_TOOLS = {"taskcreate", "taskupdate"}
_SUBAGENTS = {"task", "agent", "subagent", "taskoutput", "delegate", "delegatetask", "waitagent"}
_FINAL_ANSWERS = {"finalanswer", "attemptcompletion", "finish"}
_SUBJECT_KEYS = ("description", "query", "url", "pattern", "name", "skill", "prompt")

_TASK_NUMBER = regex(r"#(\w+)")
_FAILURE = regex(
    r"\A(?:Error\b|error:|Traceback |apply_patch verification failed)"
    r'|(?:^Exit code:? |exited with code |"exit_code": ?)-?[1-9]',
    re.MULTILINE,
)
_SAYS_FAILED = regex(
    r"""(?:exit(?:ed)?(?: with)?[ _]?(?:code|status)|return[ _]?code)["'>:= ]{1,4}-?[1-9]"""
    r"""|["'](?:success|ok)["']: ?false|["'](?:is_?error)["']: ?true|\A\{\s*"error": ?["{]"""
    r'|"status": ?"(?:error|failed)"'
)
"""For lower-case text."""
_TESTS_FAILED = regex(r"\b[1-9]\d* (?:failed|failing|failures?|fail)\b|^(?:--- )?FAIL(?:ED)?\b", re.MULTILINE)
"""A pipe into `tail` hides the runner's exit status."""
_INCIDENTAL = {"command", "cmd", "workdir", "cwd", "description", "i", "justification", "prefix_rule", "timeout"}
_INCIDENTAL |= {"timeout_ms", "yield_time_ms", "max_output_tokens", "max_tokens", "sandbox_permissions", "login", "tty"}
"""The arguments of a shell that are shown elsewhere, or do not change what a command does."""
_NEVER_RAN = regex(r"<tool_use_error>(?:Sibling tool call errored|Cancelled: parallel tool call)")
"""Claude Code drops the other calls of a step when one fails. They tell no more than a failed search does."""
_SHELL_WAS_RESET = regex(r"^Shell cwd was reset to (.+)$", re.MULTILINE)
_FRESH_SHELLS = {"shell", "execcommand", "shellcommand"}
"""Each command starts in the project's folder."""
_LEAVE_FILES_ALONE = {"webfetch", "websearch", "toolsearch", "tasklist", "taskget", "todoread", "recall", "think"}
_MAY_WRITE = (Verb.RUN, Verb.TEST, Verb.DELEGATE, Verb.OTHER, Verb.EDIT)
_HOSTS_NEWS = regex(r"<system-reminder>[^<]{0,1000}?(?:was modified|changed on disk)")
"""Claude Code tells older models of the person's edit inside the next result."""


def looks_failed(text: str) -> bool:
    """For formats with no error flag: hosts put the exit status at one end of the output."""
    return bool(_FAILURE.search(edges(text)))


def interpret(call: Part, result: Part | None) -> Action:
    if result and authorship.is_persons(call, result):
        return Action(
            Verb.OTHER, normal(first_text(call.arguments, PATH_KEYS)), quotes_person=True, scope=call.arguments
        )
    if result and result.failed and _NEVER_RAN.search(result.text, 0, EDGE // 3):
        return Action(Verb.SEARCH, may_write=False)
    # Some formats have no flag for a refused call, whose edit must not count as made.
    is_refused = result is not None and authorship.reads_as_refusal(result)
    action = _action(call, replace(result, failed=True) if result and is_refused else result)
    action = _described(action, call, result)
    name = plain_name(call.name)
    if name in _LEAVE_FILES_ALONE or (action.verb not in _MAY_WRITE and name not in _SHELLS):
        action = replace(action, may_write=False)
    if result and result.text.rstrip().endswith("</system-reminder>") and _HOSTS_NEWS.search(result.text):
        action = replace(action, may_write=True)
    injected = authorship.injected_in(call, result) if result else ()
    # What a file or a search holds says nothing of the call.
    reports_status = action.verb not in (Verb.READ, Verb.SEARCH, Verb.DELEGATE, Verb.SKILL)
    failed = result is not None and reports_status and bool(_SAYS_FAILED.search(edges(result.text).lower()))
    return replace(action, injected=injected, failed=failed or action.failed) if injected or failed else action


def _described(action: Action, call: Part, result: Part | None) -> Action:
    """With what a record needs to show the call truly."""
    if action.verb in (Verb.READ, Verb.EDIT) and not action.command:
        return action
    name, arguments, output = plain_name(call.name), call.arguments, result.text if result else ""
    process = process_of(name, arguments, output)
    if action.command or (process and process.is_polled):
        is_act = script_may_act(action.command) if action.command else not only_polls(name, arguments)
        scope = {key: value for key, value in arguments.items() if key not in _INCIDENTAL and value not in (None, "")}
        printed = unframed(output)
        has_failed = action.verb is Verb.TEST and bool(_TESTS_FAILED.search(printed[-3 * EDGE :]))
        return replace(
            action,
            scope=scope,
            purpose=first_text(arguments, ("description", "i")),
            is_act=is_act,
            process=process,
            printed=printed if printed != output else None,
            failed=action.failed or has_failed,
        )
    is_unknown = action.verb in (Verb.OTHER, Verb.RUN) or (action.verb is Verb.DELEGATE and "__" in call.name)
    is_act = is_unknown and not tool_only_looks(call.name, arguments)
    # All that a host says of a subagent that it has started is how to wait for it.
    only_instructs = process is not None and not is_act
    report = without_usage(output) if action.verb is Verb.DELEGATE else None
    return replace(action, scope=arguments, is_act=is_act, process=process, printed="" if only_instructs else report)


def _action(call: Part, result: Part | None) -> Action:
    server, name, arguments = call.name.rpartition("__")[0], plain_name(call.name), call.arguments
    output = result.text if result and not result.failed else None
    path = normal(first_text(arguments, PATH_KEYS))
    if name in _MULTI_TOOLS:
        name = "view" if arguments.get("command") == "view" else "edit"
    # Two servers' files are not one file.
    file = f"{server}:{path}" if server else path
    if name in _READERS and path:
        tagged = hashline_action(path, output or "", is_ranged=":" in path[2:])
        read = tagged or read_action(path, file, call.name, arguments, output)
        # An agent that reads from the middle of a skill is working on its text.
        is_skill = path.endswith("/SKILL.md") and arguments.get("offset") in (None, 0, 1)
        return replace(read, verb=Verb.SKILL) if is_skill else read
    if path and (name in _EDITORS or (name in _PATCHERS and arguments.keys() & OLD_TEXT_KEYS)):
        return edit_action(path, tuple(edits_in_arguments(file, arguments)), call, result)
    # A `patch` with no text of a patch may be an HTTP request.
    patch = first_text(arguments, ("input", "patchText", "patch")) if name in _PATCHERS or name == "edit" else ""
    if patch or name == "applypatch":
        edits = tuple(hashline_edits(patch, output or "") if name == "edit" else ()) or tuple(edits_in_patch(patch))
        return edit_action(", ".join(dict.fromkeys(edit.path for edit in edits)), edits, call, result)
    if name in _SHELLS:
        return _shell_action(call, name, result)
    if name in _SEARCHERS:
        return Action(Verb.SEARCH, first_text(arguments, ("pattern", "query")) or path)
    if name == "exitplanmode":
        return Action(Verb.PLAN)
    # A server's tasks and todos are those of some tracker, and each call may change them.
    if name in _TODO_LISTS and not server:
        return Action(Verb.TODO)
    if name in _TASK_TOOLS and not server:
        created = _TASK_NUMBER.search(output or "")
        task = arguments.get("taskId") or (created[1] if created else first_text(arguments, ("subject",)))
        return Action(Verb.TODO, f"task {task}", closes=arguments.get("status") in ("completed", "deleted"))
    verb = Verb.SKILL if name in _SKILL_TOOLS else Verb.DELEGATE if name in _SUBAGENTS else Verb.OTHER
    return Action(Verb.REPLY if name in _FINAL_ANSWERS else verb, path or first_text(arguments, _SUBJECT_KEYS))


def _shell_action(call: Part, name: str, result: Part | None) -> Action:
    arguments, output = call.arguments, result.text if result else ""
    has_failed = result is None or result.failed or _SAYS_FAILED.search(edges(output).lower())
    is_running = arguments.get("run_in_background") or arguments.get("background") or "Process running" in output[:EDGE]
    folder, server = first_text(arguments, ("workdir", "cwd")), call.name.rpartition("__")[0]
    ending = Ending() if is_running else Ending(output, succeeded=not has_failed)
    action = interpret_command(_command(arguments), normal(folder), ending)
    action = replace(action, command=action.subject, folder=folder)
    if server:
        return replace(action, reads=(), changes=(), edits=(), missed=(), moves_to=None, may_write=True)
    if folder or name in _FRESH_SHELLS:
        return replace(action, moves_to=None)
    if reset := _SHELL_WAS_RESET.search(output[-EDGE:]):
        return replace(action, in_shell=True, moves_to=reset[1])
    # Claude Code's shell stays where it was left. Of others, only a `cd` by itself shows that.
    is_unsure = action.moves_to and call.name != "Bash" and re.search("&&|;|\n", action.subject)
    return replace(action, in_shell=True, moves_to=f"{action.moves_to}{UNSURE}" if is_unsure else action.moves_to)


def _command(arguments: Mapping[str, Any]) -> str:
    command = arguments.get("command") or arguments.get("cmd") or ""
    if isinstance(command, list):
        words = [str(word) for word in command]
        return words[-1] if len(words) == 3 and words[1] in ("-c", "-lc") else shlex.join(words)
    return str(command)
