"""What a shell command or a patch did to files. Some hosts read every file with `cat` or `sed -n`."""

import posixpath
import re
from collections.abc import Iterator

from better_compact.core.history import WHOLE_FILE, Action, FileEdit, Read, Verb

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
