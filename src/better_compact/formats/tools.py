"""What the usual coding tools mean. Wire formats carry any host's tools, so names are matched loosely."""

import posixpath
import re
from collections.abc import Mapping
from typing import Any

from better_compact.core.history import WHOLE_FILE, Action, Part, Read, Verb

_READERS = {"read", "readfile", "view", "viewfile", "open", "cat"}
_EDITORS = {"edit", "multiedit", "write", "writefile", "editfile", "create", "strreplace", "notebookedit", "insert"}
_PATCHERS = {"applypatch", "patch"}
_MULTI_TOOLS = {"strreplaceeditor", "strreplacebasededittool"}
_SEARCHERS = {"grep", "glob", "find", "ls", "list", "search", "searchdir", "searchfile", "findfile", "listdir"}
_SHELLS = {"bash", "shell", "execcommand", "shellcommand", "runcommand", "terminal", "powershell", "run", "execute"}
_TODO_LISTS = {"todowrite", "updateplan", "todo", "writetodos"}
_TASK_TOOLS = {"taskcreate", "taskupdate"}
_QUESTION_TOOLS = {"askuserquestion", "question", "requestuserinput", "ask", "askuser", "askfollowupquestion"}

_PATH_KEYS = ("file_path", "filePath", "path", "notebook_path", "target_file", "filename", "file")
_REPLACED_TEXT_KEYS = ("old_string", "oldString", "oldText", "old_str", "old_text")
_SUBJECT_KEYS = ("description", "query", "url", "pattern", "name", "skill", "prompt")

_NUMBERED_LINE = re.compile(r"^ *(\d+)(?:→|\t|: ?|\| ?)", re.MULTILINE)
_NOT_SHOWN = re.compile(r"unchanged since|<persisted-output>|\[superseded|\[archived")
_CUT_SHORT = re.compile(r"truncated|showing lines|more lines|lines? omitted|use offset")
"""Both are for lower-case text: to ignore case would make them several times slower."""
_CUT_IN_THE_MIDDLE = re.compile(r"(?:tokens|chars|characters|lines) truncated")
_REFUSAL_IN_WORDS = re.compile(
    r"(?:Error: )?(?:The user (?:doesn't want to proceed|rejected permission)|Permission for this tool use was denied)"
    r"[^\n]{0,400}(?:[Tt]he user said|the following feedback):"
)
_PATCHED_FILE = re.compile(r"^\*\*\* (?:Update|Add|Delete) File: (.+)$", re.MULTILINE)
_TASK_NUMBER = re.compile(r"#(\w+)")
_FAILURE = re.compile(
    r"\A(?:Error\b|error:|Traceback |apply_patch verification failed)"
    r'|(?:^Exit code:? |exited with code |"exit_code": ?)-?[1-9]',
    re.MULTILINE,
)
_EDGE = 300
_USUAL_PAGE = 2_000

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


def looks_failed(text: str) -> bool:
    """For formats with no error flag: hosts put the exit status at one end of the output."""
    return bool(_FAILURE.search(_edges(text)))


def interpret(call: Part, result: Part | None) -> Action:
    name = call.name.rpartition("__")[2].lower().replace("_", "").replace("-", "")
    arguments = call.arguments
    output = result.text if result and not result.failed else None
    path = _first_text(arguments, _PATH_KEYS)
    # An MCP server's tool of such a name asks some other program.
    was_answered = name in _QUESTION_TOOLS and "__" not in call.name and output is not None
    if was_answered or (result and _REFUSAL_IN_WORDS.match(result.text)):
        return Action(Verb.OTHER, path, quotes_person=True)
    if name in _MULTI_TOOLS:
        name = "view" if arguments.get("command") == "view" else "edit"
    if name in _READERS and path:
        return Action(Verb.READ, path, reads=() if output is None else _read(path, arguments, output))
    if name in _EDITORS and path:
        return Action(Verb.EDIT, path, changes=(path,), spent=tuple(k for k in _REPLACED_TEXT_KEYS if k in arguments))
    if name in _PATCHERS:
        paths = tuple(_PATCHED_FILE.findall(_first_text(arguments, ("input", "patchText", "patch"))))
        return Action(Verb.EDIT, ", ".join(paths), changes=paths)
    if name in _SHELLS:
        whole_output = (
            output is not None
            and not _CUT_SHORT.search(_edges(output).lower())
            and not _has_a_gap(output)
            and not _NOT_SHOWN.search(output[:_EDGE].lower())
        )
        folder = _first_text(arguments, ("workdir", "cwd"))
        return interpret_command(_command(arguments), folder, output_is_whole=whole_output)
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
    return Action(Verb.SKILL if name == "skill" else Verb.OTHER, path or _first_text(arguments, _SUBJECT_KEYS))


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
    if _NOT_SHOWN.search(output[:_EDGE].lower()):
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


# What a shell command did. Some hosts read every file with `cat` or `sed -n`.


def interpret_command(command: str, folder: str, *, output_is_whole: bool) -> Action:
    # What follows the first line of a here-document is data.
    head, heredoc, rest = command[:_LONGEST_PARSED].partition("<<")
    script = head + heredoc + rest.partition("\n")[0]
    reads: list[Read] = []
    changes: list[str] = []
    others: list[str] = []
    for step in filter(None, map(str.strip, _SEPARATOR.split(script))):
        if moved := _CHANGE_FOLDER.fullmatch(step):
            folder = _resolve(folder, moved["path"])
        elif written := _WRITE.match(step):
            changes.append(_resolve(folder, written["path"]))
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
    return Action(Verb.EDIT if changes and not others else verb, command, tuple(reads), tuple(changes))


def _read_of(step: str, folder: str) -> Read | None:
    found = next(filter(None, (pattern.fullmatch(step) for pattern in _READS)), None)
    if not found:
        return None
    fields = found.groupdict()
    stop = WHOLE_FILE.stop if fields.get("last", "$") == "$" else int(fields["last"]) + 1
    return Read(_resolve(folder, fields["path"]), range(int(fields.get("first", 1)), stop) or None)


def _resolve(folder: str, path: str) -> str:
    return posixpath.normpath(posixpath.join(folder, path.strip("'\"")))
