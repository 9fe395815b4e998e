"""Which lines of a file a tool that reads has returned, and what they are."""

import re
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import takewhile
from typing import Any

from better_compact.core.actions import WHOLE_FILE, Action, Passage, Read, Verb
from better_compact.core.patterns import regex
from better_compact.formats.authorship import without_reminders
from better_compact.formats.tools.arguments import PATH_KEYS
from better_compact.formats.tools.output import EDGE, has_a_gap, is_cut_short, is_not_shown, unframed

_NUMBERED_LINE = regex(r"^ *(\d{1,9})(?:→|\t|: ?|\| ?)(.*)", re.MULTILINE)
_NUMBERED_TIGHTLY = regex(r"^ *(\d{1,9})(?:→|\t|:|\|)(.*)", re.MULTILINE)
_WITH_A_BAR = regex(r" *[1-9]\d*\|")
_HEADER = regex(r"<path>.*\n<type>.*\n<content>\n?|<file>\n|Here's the result of running `cat -n` on .*\n")
_READ_MORE = regex(r"\n+\[[^\n]*(?:[Uu]se offset|more lines)[^\n]*\]\s*\Z")
_REFUSED = ("Error:", "error:", "<tool_use_error>", '{"error"', '{"success": false')
_MAY_BE_AN_ERROR = regex(r"error|errno|exception|not found|no such|not exist|denied|cannot|unable|fail", re.I)
_USUAL_PAGE = 2_000


def read_action(subject: str, path: str, tool: str, arguments: Mapping[str, Any], output: str | None) -> Action:
    """`output` is None where the call failed."""
    read = None if output is None else _read(path, arguments, output)
    if output is None or read is None:
        # A file that cannot be read may be gone.
        failed_at = () if output and is_not_shown(output) else (path,)
        return Action(Verb.READ, subject, may_write=False, missed=failed_at)
    passages = partial(_passages, read, tool, arguments, output)
    return Action(Verb.READ, subject, reads=(read,), may_write=False, passages=passages)


def without_numbers(lines: list[str]) -> list[str]:
    """For output of an unknown shape, which only the disk can confirm."""
    return [found[2] if (found := _NUMBERED_TIGHTLY.match(line)) else line for line in lines]


def _is_ranged(arguments: Mapping[str, Any]) -> bool:
    return any(value is not None for key, value in arguments.items() if key not in (*PATH_KEYS, "command"))


def _read(path: str, arguments: Mapping[str, Any], output: str) -> Read | None:
    """The lines that came back. Only a read that asked for everything and was not cut covers the whole file."""
    is_only_a_remark = not without_reminders(output[: EDGE * 10]).strip() or output.startswith(_REFUSED)
    if is_only_a_remark or is_not_shown(output):
        return None
    if has_a_gap(output):
        return Read(path, None)
    ranged, cut, output = _is_ranged(arguments), is_cut_short(output), unframed(output)
    first = _NUMBERED_LINE.search(output, 0, EDGE)
    ends = (_NUMBERED_LINE.findall(output, max(0, len(output) - reach)) for reach in (EDGE, 10 * EDGE))
    last = first and next(filter(None, ends), None)
    offset = arguments.get("offset", 1)
    if first and last and (ranged or int(first[1]) <= 1):
        lines = range(int(first[1]), int(last[-1][0]) + 1)
    elif (
        isinstance(offset, int) and not (cut and not ranged) and (not ranged or arguments.keys() & {"offset", "limit"})
    ):
        # A note on how to read further takes the last two lines.
        lines = range(offset, offset + output.count("\n") + (-1 if cut else 1))
    else:
        return Read(path, None)
    whole = not ranged and not cut and lines.start <= 1 and len(lines) != _USUAL_PAGE
    return Read(path, WHOLE_FILE if whole else lines or None)


def _passages(read: Read, tool: str, arguments: Mapping[str, Any], output: str) -> Iterator[Passage]:
    inner = unframed(output)
    text, is_in_json = inner.replace("\r\n", "\n"), output.startswith("{") and inner != output
    header = found[0] if (found := _HEADER.match(text)) else ""
    lines = text[len(header) :].removesuffix("\n").split("\n")
    # Hermes writes `7|text`, so a space there is the file's own.
    numbering = _NUMBERED_TIGHTLY if _WITH_A_BAR.match(lines[0]) else _NUMBERED_LINE
    numbered = list(takewhile(bool, map(numbering.match, lines)))
    numbers = [int(found[1]) for found in numbered if found]
    first, after = numbers[0] if numbers else 1, lines[len(numbers) : len(numbers) + 1]
    is_numbered = bool(numbers) and numbers == list(range(first, first + len(numbers))) and read.lines is not None
    is_whole = read.lines == WHOLE_FILE
    if is_numbered and (first == 1 or _is_ranged(arguments)) and after in ([], [""], ["</content>"], ["</file>"]):
        # A file can number its own lines, so it takes a sign that the tool has done so.
        is_exact = tool == "Read" or is_in_json or bool(header) or lines[0].startswith((" ", "0"))
        body = [found[2] for found in numbered if found]
        yield Passage(read.path, max(first, 1), body, is_whole, is_exact and first > 0)
    elif read.lines is None or (tool == "Read" and numbers) or _is_mostly_numbered(lines) or header:
        yield from (Passage(read.path, None, each) for each in (lines, without_numbers(lines)))
    elif len(lines) > 2 or not _MAY_BE_AN_ERROR.search(text):
        yield _plain(read.path, arguments, text, is_whole=is_whole)
    else:
        yield Passage(read.path, None, lines)


def _is_mostly_numbered(lines: list[str]) -> bool:
    numbers = [int(found[1]) for line in lines if (found := _NUMBERED_LINE.match(line))]
    return len(numbers) > max(len(lines) // 2, 1) and numbers[-1] - numbers[0] == len(numbers) - 1


def _plain(path: str, arguments: Mapping[str, Any], text: str, *, is_whole: bool) -> Passage:
    """The file's text with no numbers, from the line that was asked for."""
    if text.rstrip().endswith("reminder>"):
        text = without_reminders(text).rstrip("\n")
    shown, offset = _READ_MORE.sub("", text), arguments.get("offset") or 1
    lines = shown.removesuffix("\n").split("\n")
    is_known = isinstance(offset, int) and offset > 0 and not (shown == text and is_cut_short(text[-EDGE:]))
    is_known &= not _is_ranged({key: value for key, value in arguments.items() if key not in ("offset", "limit")})
    return Passage(path, offset if is_known else None, lines, is_whole and is_known)
