"""What the usual coding tools mean. Wire formats carry any host's tools, so names are matched loosely."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from better_compact.core.history import WHOLE_FILE, Action, FileEdit, Part, Read, Verb
from better_compact.core.text import elements, without_elements
from better_compact.formats import hashline
from better_compact.formats.shell import edits_in_patch, interpret_command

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
_QUESTION_TOOLS = re.compile(
    r"ask|(?:ask)?(?:followup|clarifying)?questions?|(?:ask)?(?:for)?clarif\w+|human|elicit\w*"
)
_ASKS_A_PERSON = re.compile(
    r"(?:ask|request|prompt|get|consult|contact|waitfor)(?:the|a)?(?:user|human)(?:input|question|feedback|response)?s?"
    r"|(?:user|human)(?:input|feedback|question|response|intheloop|assistance|approval)"
)

_PATH_KEYS = ("file_path", "filePath", "path", "notebook_path", "target_file", "filename", "file")
_OLD_TEXT_KEYS = ("old_string", "oldString", "oldText", "old_str", "old_text")
_NEW_TEXT_KEYS = ("new_string", "newString", "newText", "new_str", "new_text")
_WHOLE_TEXT_KEYS = ("content", "file_text", "contents")
_SUBJECT_KEYS = ("description", "query", "url", "pattern", "name", "skill", "prompt")

_NUMBERED_LINE = re.compile(r"^ *(\d+)(?:→|\t|: ?|\| ?)", re.MULTILINE)
_NOT_SHOWN = re.compile(
    r"unchanged since|<persisted-output>|\[superseded|\[archived|content cleared|output (?:was )?(?:saved|too large)"
    r"|\A\W*(?:file (?:is |has |was )?(?:unchanged|not (?:changed|been modified)|already)"
    r"|(?:\w+ )?already read|wasted call)"
    r'|"status": ?"unchanged"'
)
_CUT_SHORT = re.compile(r"truncated|showing lines|more lines|lines? omitted|use offset")
"""Both are for lower-case text: to ignore case would make them several times slower."""
_CUT_IN_THE_MIDDLE = re.compile(r"(?:tokens|chars|characters|lines) truncated")
_REFUSAL_IN_WORDS = re.compile(
    r"(?:Error: )?(?:The user (?:doesn't want to proceed|rejected permission)|Permission for this tool use was denied)"
    r"[^\n]{0,400}(?:[Tt]he user said|the following feedback):"
)
_TASK_NUMBER = re.compile(r"#(\w+)")
_FAILURE = re.compile(
    r"\A(?:Error\b|error:|Traceback |apply_patch verification failed)"
    r'|(?:^Exit code:? |exited with code |"exit_code": ?)-?[1-9]',
    re.MULTILINE,
)
_SAYS_FAILED = re.compile(
    r"""(?:exit(?:ed)?(?: with)?[ _]?(?:code|status)|return[ _]?code)["'>:= ]{1,4}-?[1-9]"""
    r"""|["'](?:success|ok)["']: ?false|["'](?:is_?error)["']: ?true|\A\{\s*"error": ?["{]"""
    r'|"status": ?"(?:error|failed)"'
)
"""For lower-case text."""
_RIDER_TAGS = ("system-reminder", "system_reminder", "user_message", "feedback", "steering")
_PERSONS_RIDER = re.compile(
    r"<(?:user_message|feedback|steering)>|[Tt]he user (?:has )?(?:sent|typed|wrote|said)|while you were working"
    r"|Contents of [^\n]{1,500}\.md|Instructions from:"
)
_UNTAGGED_RIDER = re.compile(r"\n\[(?:OUT-OF-BAND USER MESSAGE|Subdirectory context discovered)")
_SHELL_WAS_RESET = re.compile(r"^Shell cwd was reset to (.+)$", re.MULTILINE)
_FRESH_SHELLS = {"shell", "execcommand", "shellcommand"}
"""Each command starts in the project's folder."""
_REFUSED = ("Error:", "error:", "<tool_use_error>", '{"error"', '{"success": false')
_EDGE = 300
_USUAL_PAGE = 2_000


def looks_failed(text: str) -> bool:
    """For formats with no error flag: hosts put the exit status at one end of the output."""
    return bool(_FAILURE.search(_edges(text)))


def interpret(call: Part, result: Part | None) -> Action:
    action = _action(call, result)
    riders = tuple(_riders(result.text)) if result and not action.quotes_person else ()
    # What a file or a search holds says nothing of the call.
    reports_status = action.verb not in (Verb.READ, Verb.SEARCH, Verb.DELEGATE, Verb.SKILL)
    failed = result is not None and reports_status and bool(_SAYS_FAILED.search(_edges(result.text).lower()))
    return replace(action, riders=riders, failed=failed) if riders or failed else action


def _action(call: Part, result: Part | None) -> Action:
    server, _, tool = call.name.rpartition("__")
    name, arguments = tool.lower().replace("_", "").replace("-", ""), call.arguments
    output = result.text if result and not result.failed else None
    path = _first_text(arguments, _PATH_KEYS)
    # An MCP server's `ask` asks some other program.
    asks = _ASKS_A_PERSON.fullmatch(name) or (not server and _QUESTION_TOOLS.fullmatch(name))
    was_answered = output is not None and (asks or '"user_response":' in output[:_EDGE])
    if was_answered or (result and _REFUSAL_IN_WORDS.match(result.text)):
        return Action(Verb.OTHER, path, quotes_person=True)
    if name in _MULTI_TOOLS:
        name = "view" if arguments.get("command") == "view" else "edit"
    # Two servers' files are not one file.
    file = f"{server}:{path}" if server else path
    if name in _READERS and path.endswith("/SKILL.md"):
        return Action(Verb.SKILL, path)
    if name in _READERS and (tagged := hashline.read_in(output or "", is_ranged=":" in path[2:])):
        return Action(Verb.READ, path, reads=(tagged,))
    if name in _READERS and path:
        return Action(Verb.READ, path, reads=() if output is None else _read(file, arguments, output))
    if path and (name in _EDITORS or (name in _PATCHERS and arguments.keys() & _OLD_TEXT_KEYS)):
        return Action(Verb.EDIT, path, changes=(file,), edits=tuple(_edits(file, arguments)))
    if name in _PATCHERS or (name == "edit" and "input" in arguments):
        patch = _first_text(arguments, ("input", "patchText", "patch"))
        edits = tuple(hashline.edits_in(patch, output or "") if name == "edit" else ()) or tuple(edits_in_patch(patch))
        paths = tuple(dict.fromkeys(edit.path for edit in edits))
        return Action(Verb.EDIT, ", ".join(paths), changes=paths, edits=edits)
    if name in _SHELLS:
        return _shell_action(call, name, output)
    if name in _SEARCHERS:
        return Action(Verb.SEARCH, _first_text(arguments, ("pattern", "query")) or path)
    if name == "exitplanmode":
        return Action(Verb.PLAN)
    if name in _TODO_LISTS:
        return Action(Verb.TODO)
    if name in _TASK_TOOLS:
        created = _TASK_NUMBER.search(output or "")
        task = arguments.get("taskId") or (created[1] if created else _first_text(arguments, ("subject",)))
        return Action(Verb.TODO, f"task {task}", closes=arguments.get("status") in ("completed", "deleted"))
    verb = Verb.SKILL if name in _SKILL_TOOLS else Verb.DELEGATE if name in _SUBAGENTS else Verb.OTHER
    return Action(Verb.REPLY if name in _FINAL_ANSWERS else verb, path or _first_text(arguments, _SUBJECT_KEYS))


def _shell_action(call: Part, name: str, output: str | None) -> Action:
    arguments = call.arguments
    is_whole = (
        bool(output and output.strip())
        and not _CUT_SHORT.search(_edges(output or "").lower())
        and not _has_a_gap(output or "")
        and not _NOT_SHOWN.search((output or "")[:_EDGE].lower())
    )
    folder, server = _first_text(arguments, ("workdir", "cwd")), call.name.rpartition("__")[0]
    action = interpret_command(_command(arguments), folder, output_is_whole=is_whole)
    if server:
        return replace(action, reads=(), changes=(), edits=(), moves_to=None)
    if folder or name in _FRESH_SHELLS:
        return replace(action, moves_to=None)
    if reset := _SHELL_WAS_RESET.search((output or "")[-_EDGE:]):
        return replace(action, in_shell=True, moves_to=reset[1])
    # Claude Code's shell stays where it was left. Of others, only a `cd` by itself shows that.
    is_unsure = action.moves_to and call.name != "Bash" and re.search("&&|;|\n", action.subject)
    return replace(action, in_shell=True, moves_to=f"{action.moves_to}?" if is_unsure else action.moves_to)


def _edits(path: str, arguments: Mapping[str, Any]) -> Iterator[FileEdit]:
    listed = arguments.get("edits")
    for each in listed if isinstance(listed, list) and listed else [arguments]:
        fields = each if isinstance(each, Mapping) else {}
        old, new = _first_text(fields, _OLD_TEXT_KEYS), _first_text(fields, _NEW_TEXT_KEYS)
        if old:
            yield FileEdit(path, old, new, bool(fields.get("replace_all") or fields.get("replaceAll")))
        elif fields is arguments and fields.keys() & _WHOLE_TEXT_KEYS and not fields.get("append"):
            yield FileEdit(path, None, _first_text(fields, _WHOLE_TEXT_KEYS))
        else:
            yield FileEdit(path)


def _riders(output: str) -> Iterator[str]:
    """Hosts put them last. Anywhere else, such text is part of the output."""
    stop = len(output.rstrip())
    if output.endswith(">", 0, stop):
        last: list[str] = []
        for start, end in reversed(list(elements(output, _RIDER_TAGS))):
            if output[end:stop].strip():
                break
            last.insert(0, output[start:end])
            stop = start
        yield from (text for text in last if _PERSONS_RIDER.search(text, 0, 1_000))
    if found := _UNTAGGED_RIDER.search(output, 0, stop):
        yield output[found.start() + 1 : stop]


def _first_text(arguments: Mapping[str, Any], keys: tuple[str, ...]) -> str:
    return next((value for key in keys if isinstance(value := arguments.get(key), str)), "")


def _command(arguments: Mapping[str, Any]) -> str:
    command = arguments.get("command") or arguments.get("cmd") or ""
    if isinstance(command, list):
        words = [str(word) for word in command]
        return words[-1] if len(words) == 3 and words[1] in ("-c", "-lc") else " ".join(words)
    return str(command)


def _edges(text: str) -> str:
    return text if len(text) <= 2 * _EDGE else f"{text[:_EDGE]}\n{text[-_EDGE:]}"


def _has_a_gap(output: str) -> bool:
    return " truncated" in output and bool(_CUT_IN_THE_MIDDLE.search(output))


def _read(path: str, arguments: Mapping[str, Any], output: str) -> tuple[Read, ...]:
    """The lines that came back. Only a read that asked for everything and was not cut covers the whole file."""
    is_only_a_remark = not without_elements(output[: _EDGE * 10], _RIDER_TAGS).strip() or output.startswith(_REFUSED)
    if is_only_a_remark or _NOT_SHOWN.search(output[:_EDGE].lower()):
        return ()
    if _has_a_gap(output):
        return (Read(path, None),)
    ranged = any(value is not None for key, value in arguments.items() if key not in (*_PATH_KEYS, "command"))
    cut = bool(_CUT_SHORT.search(_edges(output).lower()))
    first = _NUMBERED_LINE.search(output, 0, _EDGE)
    ends = (_NUMBERED_LINE.findall(output, max(0, len(output) - reach)) for reach in (_EDGE, 10 * _EDGE))
    last = first and next(filter(None, ends), None)
    offset = arguments.get("offset", 1)
    if first and last and len(first[1]) + len(last[-1]) < 20:
        lines = range(int(first[1]), int(last[-1]) + 1)
    elif (
        isinstance(offset, int) and not (cut and not ranged) and (not ranged or arguments.keys() & {"offset", "limit"})
    ):
        # A note on how to read further takes the last two lines.
        lines = range(offset, offset + output.count("\n") + (-1 if cut else 1))
    else:
        return (Read(path, None),)
    whole = not ranged and not cut and lines.start <= 1 and len(lines) != _USUAL_PAGE
    return (Read(path, WHOLE_FILE if whole else lines or None),)
