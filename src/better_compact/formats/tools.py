"""What the usual coding tools mean. Wire formats carry any host's tools, so names are matched loosely."""

import posixpath
import re
from collections.abc import Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from better_compact.core.history import WHOLE_FILE, Action, FileEdit, Part, Read, Verb
from better_compact.core.text import elements, without_elements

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
    if name in _READERS and (tagged := hashline_read(output or "", is_ranged=":" in path[2:])):
        return Action(Verb.READ, path, reads=(tagged,))
    if name in _READERS and path:
        return Action(Verb.READ, path, reads=() if output is None else _read(file, arguments, output))
    if path and (name in _EDITORS or (name in _PATCHERS and arguments.keys() & _OLD_TEXT_KEYS)):
        return Action(Verb.EDIT, path, changes=(file,), edits=tuple(_edits(file, arguments)))
    if name in _PATCHERS or (name == "edit" and "input" in arguments):
        patch = _first_text(arguments, ("input", "patchText", "patch"))
        edits = tuple(hashline_edits(patch, output or "") if name == "edit" else ()) or tuple(edits_in_patch(patch))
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


# What a shell command or a patch did to files. Some hosts read every file with `cat` or `sed -n`.

_TEST_RUNNER = re.compile(
    r"\b(?:pytest|jest|vitest|rspec|phpunit|ctest|tox|unittest|(?:go|cargo|npm|pnpm|yarn|bun|make|mvn|gradlew?|dotnet|mix|mise)"
    r"(?: run)? (?:test|nextest|check))\b"
)
_SEARCHER = re.compile(r"(?:rg|grep|git grep|find|fd|ls|tree)\b")
_SEPARATOR = re.compile(r"&&|;|\n")
_FILE = r"""(?P<path>'[^']+'|"[^"$`]+"|[\w./~@+][\w./~@+-]*)"""
_SED_RANGE = r"""sed -n ['"]?(?P<first>\d{1,9}),(?P<last>\d{1,9}|\$)p['"]?"""
_READS = [
    re.compile(pattern)
    for pattern in (
        rf"(?:cat(?: -n)?|nl -ba) {_FILE}",
        rf"{_SED_RANGE} {_FILE}",
        rf"(?:cat(?: -n)?|nl -ba) {_FILE} ?\| ?{_SED_RANGE}",
        rf"head -(?:n ?)?(?P<last>\d{{1,9}}) {_FILE}",
    )
]
_CHANGE_FOLDER = re.compile(rf"cd {_FILE}")
_WRITE = re.compile(rf"(?:cat|tee(?: -a)?)(?: <<-? ?\S+)? ?>{{1,2}} ?{_FILE}")
_LONGEST_PARSED = 1_000
_HERE_DOCUMENT = re.compile(r"""<<-? ?(['"]?)(\w+)\1""")
_PATCHED_FILE = re.compile(r"^\*\*\* (Update|Add|Delete) File: (.+)$", re.MULTILINE)
_HUNK_START = re.compile(r"^(?:@@|\*\*\* ).*\n?", re.MULTILINE)


def interpret_command(command: str, folder: str, *, output_is_whole: bool) -> Action:
    # What follows the first line of a here-document is data.
    head, heredoc, rest = command[:_LONGEST_PARSED].partition("<<")
    script = head + heredoc + rest.partition("\n")[0]
    reads: list[Read] = []
    edits: list[FileEdit] = []
    moves_to = None
    others: list[str] = []
    for step in filter(None, map(str.strip, _SEPARATOR.split(script))):
        if moved := _CHANGE_FOLDER.fullmatch(step):
            moves_to = folder = _resolve(folder, moved["path"])
        elif written := _WRITE.match(step):
            edits.append(FileEdit(_resolve(folder, written["path"]), None, _written_text(command, step)))
        elif step.startswith("apply_patch"):
            edits += (edit._replace(path=_resolve(folder, edit.path)) for edit in edits_in_patch(command))
        elif read := _read_of(step, folder):
            reads.append(read if output_is_whole else Read(read.path, None))
        elif not step.startswith("echo "):
            others.append(step)
    if _TEST_RUNNER.search(script) and others:
        verb = Verb.TEST
    elif others or len(command) > _LONGEST_PARSED:
        verb = Verb.SEARCH if others and all(map(_SEARCHER.match, others)) else Verb.RUN
    else:
        verb = Verb.READ if reads else Verb.RUN
    changes = tuple(dict.fromkeys(edit.path for edit in edits))
    verb = Verb.EDIT if changes and not others else verb
    return Action(verb, command, tuple(reads), changes, tuple(edits), moves_to=moves_to)


def _read_of(step: str, folder: str) -> Read | None:
    found = next(filter(None, (pattern.fullmatch(step) for pattern in _READS)), None)
    if not found:
        return None
    fields = found.groupdict()
    stop = WHOLE_FILE.stop if fields.get("last", "$") == "$" else int(fields["last"]) + 1
    return Read(_resolve(folder, fields["path"]), range(int(fields.get("first", 1)), stop) or None)


def _resolve(folder: str, path: str) -> str:
    return posixpath.normpath(posixpath.join(folder, path.strip("'\"")))


def edits_in_patch(patch: str) -> Iterator[FileEdit]:
    """Of a patch in the form of OpenAI's `apply_patch`."""
    _, *pieces = _PATCHED_FILE.split(patch)
    for kind, path, body in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=True):
        hunks = [hunk.strip("\n").split("\n") for hunk in _HUNK_START.split(body) if hunk.strip()]
        if kind != "Update" or "\n*** Move to: " in body:
            added = (line[1:] for hunk in hunks for line in hunk if kind == "Add" and line.startswith("+"))
            yield FileEdit(path, None, "\n".join(added))
            continue
        for hunk in hunks or [[]]:
            old, new = ("\n".join(line[1:] for line in hunk if not line.startswith(other)) for other in "+-")
            yield FileEdit(path, old, new) if old else FileEdit(path)


def _written_text(command: str, step: str) -> str | None:
    """What a here-document puts in a file, where that is all of the file and the shell expands none of it."""
    if (opening := _HERE_DOCUMENT.search(step)) is None or ">>" in step or " -a" in step:
        return None
    text, closed, _ = command.partition(opening[0])[2].partition("\n")[2].partition(f"\n{opening[2]}")
    return text if closed and (opening[1] or not re.search(r"[$`\\]", text)) else None


# Oh My Pi's way with files: a read is headed `[path#TAG]`, and an edit names lines by their numbers in that read.

_HEADER = re.compile(r"^\[([^\n]{1,1000})#[0-9A-Fa-f]{4}\][ \r]*$", re.MULTILINE)
_NUMBER = re.compile(r"^(\d{1,6}):", re.MULTILINE)
_BY_NUMBER = re.compile(r"(?:PUT|CUT) (\d{1,6})\.=(\d{1,6}):?|PUT ([<>])(\d{1,6}):")
_MENDED = re.compile(r"^warnings?:", re.MULTILINE | re.IGNORECASE)
"""The host has moved or repaired the edit, so it did not land as written."""


def hashline_read(output: str, *, is_ranged: bool) -> Read | None:
    """None for output of another shape. Oh My Pi leaves out the bodies of functions, unless the file is short."""
    if not (header := _HEADER.match(output)):
        return None
    numbers = [int(number) for number in _NUMBER.findall(output)]
    if not numbers or numbers[-1] - numbers[0] != len(numbers) - 1:
        return Read(header[1], None)
    is_all = not is_ranged and numbers[0] == 1 and _NUMBER.match(output.rstrip("\n").rpartition("\n")[2])
    return Read(header[1], WHOLE_FILE if is_all else range(numbers[0], numbers[-1] + 1))


def hashline_edits(patch: str, output: str) -> Iterator[FileEdit]:
    """Each file's from the bottom up, so that one does not move the lines of the next."""
    _, *sections = _HEADER.split(patch)
    for path, section in zip(sections[::2], sections[1::2], strict=True):
        hunks = None if _MENDED.search(output) or sections[::2].count(path) > 1 else _hunks(section)
        if hunks is None:
            yield FileEdit(path)
        for lines, rows in sorted(hunks or (), key=lambda hunk: (hunk[0].start, hunk[0].stop))[::-1]:
            yield FileEdit(path, new="".join(f"{row}\n" for row in rows), lines=lines)


def _hunks(section: str) -> list[tuple[range, list[str]]] | None:
    """None where one needs the host's parser or its registers, or moves the file."""
    hunks: list[tuple[range, list[str]]] = []
    for line in section.replace("\r\n", "\n").split("\n"):
        if line.startswith("+") and hunks:
            hunks[-1][1].append(line[1:])
        elif found := _BY_NUMBER.fullmatch(line.strip()):
            start = max(int(found[1] or found[4]) + (found[3] == ">"), 1)
            hunks.append((range(start, max(int(found[2] or 0) + 1, start)), []))
        elif line.strip() not in ("", "*** End Patch"):
            return None
    return hunks
