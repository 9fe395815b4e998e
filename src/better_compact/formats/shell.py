"""What a shell command did. Some hosts read every file with `cat` or `sed -n`."""

import posixpath
import re

from better_compact.history.actions import WHOLE_FILE, Action, Read, Verb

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


def interpret(command: str, folder: str, *, output_is_whole: bool) -> Action:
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
