"""What a shell command did to files. Some hosts read every file with `cat` or `sed -n`."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from better_compact.core.actions import WHOLE_FILE, Action, FileEdit, Passage, Read, Verb
from better_compact.core.paths import UNSURE, under
from better_compact.core.patterns import regex
from better_compact.formats.tools import programs
from better_compact.formats.tools.edits import uncertain
from better_compact.formats.tools.output import EDGE, has_a_gap, is_cut_short, is_not_shown, unframed
from better_compact.formats.tools.patches import edits_in_patch
from better_compact.formats.tools.reads import without_numbers
from better_compact.formats.tools.shell_syntax import Command, commands_in

_RANGE = regex(r"(\d{1,9})(?:,(\d{1,9}|\$))?p")
_COUNT = regex(r"-(?:n ?)?(\d{1,9})")
_NUMBERS_LINES = (["cat", "-n"], ["nl", "-ba"])
_NUMBER = regex(r" *\d+\t")
_COMPLAINT = regex(r"^(?:cat|sed|nl|head|cd|(?:/\S+/)?(?:ba|z)?sh): ", re.MULTILINE)
_EXIT_STATUS = regex(r'^Exit code:? -?\d|exited with code -?\d|"exit_code": ?-?\d', re.MULTILINE)


@dataclass(frozen=True)
class Ending:
    """How a command ended, as far as its result says."""

    output: str = ""
    succeeded: bool = False

    @property
    def is_whole(self) -> bool:
        """Whether the output is all that the command printed, and all that it meant to."""
        lacks_some = is_cut_short(self.output) or has_a_gap(self.output) or is_not_shown(self.output)
        return self.succeeded and bool(self.output.strip()) and not lacks_some

    @property
    def ran(self) -> bool:
        """A command that was refused, or is still running, has no exit status."""
        return self.succeeded or bool(_EXIT_STATUS.search(f"{self.output[:EDGE]}\n{self.output[-EDGE:]}"))


class _Printed(NamedTuple):
    """What one step of a script prints: lines of a file, or a line of its own."""

    read: Read | None = None
    is_numbered: bool = False
    line: str | None = None


def interpret_command(script: str, folder: str, ending: Ending) -> Action:
    if (commands := commands_in(script)) is None:
        return Action(Verb.RUN, script)
    printed, edits, others = list[_Printed](), list[FileEdit](), list[Command]()
    moves_to, may_write = None, False
    for at, pipeline in _pipelines(commands):
        first = pipeline[0]
        is_plain = all(each.is_literal and not each.is_nested for each in pipeline)
        if first.program in ("cd", "pushd", "popd") and not first.in_subshell:
            is_known = is_plain and len(first.words) == 2 and first.words[1] != "-" and "cd:" not in ending.output
            moves_to = folder = under(folder, first.words[1] if is_known else UNSURE)
        elif is_plain and len(pipeline) == 1 and (written := _edits_of(first, folder)):
            is_certain = _surely_ran(commands, at, ending) and not _complains_of(first, ending.output)
            edits += written if is_certain else uncertain(written)
        elif is_plain and (shown := _printed_by(pipeline, folder)):
            printed.append(shown)
        else:
            others += [first] if first.program not in ("echo", "cd") or programs.files_written_by(first) else []
            edits += (FileEdit(under(folder, path)) for path in programs.files_removed_by(first) if is_plain)
            printed.append(_Printed())
            may_write |= not all(map(programs.leaves_files_alone, pipeline))
    has_read = any(each.read for each in printed)
    is_whole = has_read and ending.is_whole and not any(each.joined_by in ("||", "&") for each in commands)
    reads = tuple(each.read if is_whole else Read(each.read.path, None) for each in printed if each.read)
    changes = tuple(dict.fromkeys(edit.path for edit in edits))
    return Action(
        _verb(commands, others, has_read=has_read, has_edited=bool(edits)),
        script,
        reads,
        changes,
        tuple(edits),
        moves_to=moves_to,
        missed=() if ending.succeeded or edits or others else tuple(read.path for read in reads),
        may_write=may_write,
        # What a command has both read and written may be shown from before or after.
        passages=partial(_passages, printed, ending.output, is_whole=is_whole and not edits) if reads else tuple,
    )


def _verb(commands: Sequence[Command], others: Sequence[Command], *, has_read: bool, has_edited: bool) -> Verb:
    if any(map(programs.runs_tests, commands)):
        return Verb.TEST
    if others:
        return Verb.SEARCH if all(map(programs.searches, others)) and not has_edited else Verb.RUN
    return Verb.EDIT if has_edited else Verb.READ if has_read else Verb.RUN


def _pipelines(commands: Sequence[Command]) -> list[tuple[int, list[Command]]]:
    """Each with the index of its first command."""
    pipelines: list[tuple[int, list[Command]]] = []
    for at, command in enumerate(commands):
        if command.joined_by == "|" and pipelines:
            pipelines[-1][1].append(command)
        else:
            pipelines.append((at, [command]))
    return pipelines


def _surely_ran(commands: Sequence[Command], at: int, ending: Ending) -> bool:
    """The exit status is that of the last command to run, so it speaks for an earlier one only through `&&`."""
    joints = [command.joined_by for command in commands[at:]]
    if any(command.joined_by in ("||", "&") or command.program in ("exit", "set", "exec") for command in commands):
        return False
    if ending.succeeded and ";" not in joints[1:]:
        return True
    # After `cd` or `mkdir -p` it would take a complaint to stop it, and the caller looks for one.
    before = commands[:at]
    start = max((index for index, command in enumerate(commands[: at + 1]) if command.joined_by == ";"), default=0)
    return ending.ran and all(each.program == "cd" or each.words[:2] == ["mkdir", "-p"] for each in before[start:])


def _complains_of(command: Command, output: str) -> bool:
    complaints = ("No such file", "no such file", "ermission denied", "s a directory", "ot a directory", "Read-only")
    return (command.program == "apply_patch" and "Success" not in output) or any(each in output for each in complaints)


def _edits_of(command: Command, folder: str) -> tuple[FileEdit, ...]:
    """Of a command that does nothing but write what it is given."""
    if command.program == "apply_patch":
        patch = command.input or "".join(command.words[1:2])
        return tuple(edit._replace(path=under(folder, edit.path)) for edit in edits_in_patch(patch))
    targets = programs.files_written_by(command)
    operators = {operator for operator, word in command.redirections if word in targets}
    appends = ">>" in operators or command.words[:2] == ["tee", "-a"]
    if command.program == "tee":
        targets += command.words[1 + appends :]
    if command.program not in ("cat", "tee") or len(targets) != 1 or targets[0].startswith("-"):
        return ()
    is_known = operators <= {">", ">>"} and (command.program == "tee" or len(command.words) == 1)
    return (FileEdit(under(folder, targets[0]), None, command.input if is_known else None, appends=appends),)


def _printed_by(pipeline: Sequence[Command], folder: str) -> _Printed | None:
    """None unless it is known to print just one range of one file, or one line."""
    first, *rest = pipeline
    if any(map(programs.files_written_by, pipeline)) or not all(map(_redirects_only_errors, pipeline)):
        return None
    words = first.words
    if first.program == "echo" and not rest:
        line = " ".join(words[1:])
        return None if "\n" in line or "\\" in line or line[:2] in ("-n", "-e") else _Printed(line=line)
    if len(words) < 2 or words[-1].startswith("-") or len(rest) > 1:
        return None
    is_numbered = words[:-1] in _NUMBERS_LINES
    if words[:-1] == ["cat"] or is_numbered:
        lines = _range_of(rest[0].words) if rest else WHOLE_FILE
    else:
        lines = None if rest else _range_of(words[:-1])
    return _Printed(Read(under(folder, words[-1]), lines), is_numbered) if lines else None


def _redirects_only_errors(command: Command) -> bool:
    return all(operator.startswith("2>") for operator, _ in command.redirections)


def _range_of(words: Sequence[str]) -> range | None:
    """The lines that `sed -n` or `head` lets through."""
    if words[:2] == ["sed", "-n"] and len(words) == 3 and (found := _RANGE.fullmatch(words[2])):
        return range(int(found[1]), WHOLE_FILE.stop if found[2] == "$" else int(found[2] or found[1]) + 1)
    if words[:1] == ["head"] and (found := _COUNT.fullmatch(" ".join(words[1:]) or "-10")):
        return range(1, int(found[1]) + 1)
    return None


def _passages(printed: Sequence[_Printed], output: str, *, is_whole: bool) -> Iterator[Passage]:
    text = unframed(output).replace("\r\n", "\n")
    lines = text.removesuffix("\n").split("\n") if text else []
    shares = _shares(printed, lines) if is_whole and not _COMPLAINT.search(text) else None
    if shares is None:
        for path, is_numbered in {(each.read.path, each.is_numbered): None for each in printed if each.read}:
            yield Passage(path, None, without_numbers(lines) if is_numbered else lines)
        return
    for (read, is_numbered, _), share in zip(printed, shares, strict=True):
        if read and read.lines and share:
            is_numbered = is_numbered and all(_NUMBER.match(line) or line.strip().isdigit() for line in share)
            body = [line.partition("\t")[2] for line in share] if is_numbered else share
            # Claude Code trims blank lines off the start of the output. A range that is short may have lost some.
            is_exact = is_numbered or read.lines.start == 1 or len(share) == len(read.lines)
            yield Passage(read.path, read.lines.start, body, read.lines == WHOLE_FILE, is_exact)


def _shares(printed: Sequence[_Printed], lines: list[str]) -> list[list[str]] | None:
    """The lines that each step printed. None unless there is only one way to share them out."""
    if any(each.read is None and each.line is None for each in printed):
        return None
    if len(printed) == 1 and printed[0].read and printed[0].read.lines:
        return [lines] if len(lines) <= len(printed[0].read.lines) else None
    shares, at = [], 0
    for each, following in zip(printed, [*printed[1:], None], strict=True):
        most = len(each.read.lines) if each.read and each.read.lines else 1
        marker = following.line if following else None
        if each.read and marker and lines.count(marker) == sum(other.line == marker for other in printed):
            count = lines[at:].index(marker) if marker in lines[at:] else most + 1
        elif following is None and len(printed) > 1 and printed[-2].line:
            count = len(lines) - at
        else:
            count = most
        share, at = lines[at : at + count], at + count
        if count > most or (each.line is not None and share != [each.line]):
            return None
        shares.append(share)
    return shares if at == len(lines) else None
