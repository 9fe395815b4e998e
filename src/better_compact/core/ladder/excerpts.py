"""The few lines of a tool's output that are worth keeping when the rest goes. Each is exact, and a gap is marked."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

from better_compact.core.actions import Verb
from better_compact.core.history import Item
from better_compact.core.patterns import regex
from better_compact.core.text import one_line
from better_compact.core.tokens import estimate_tokens

GAP = "[…]"

_SCANNED = 20_000
_SCANNED_FOR_EVIDENCE = 200_000
_LINE_WIDTH, _EVIDENCE_WIDTH = 160, 300

_LINE_NUMBER = r" *\d+(?:→|\t|:)"
_DEFINITION = regex(
    rf"\n(?:{_LINE_NUMBER})?[ \t]{{0,4}}(?:(?:export|default|pub|async|public|private|static|abstract) ){{0,3}}"
    r"(?:def|class|func|function|fn|type|interface|struct|enum|trait|module) (?:\([^)\n]{0,80}\) )?(\w{1,80})"
)
"""A pattern that opens with a line break is found many times faster than one that opens with `^`."""
_HIT_FILE = regex(r"^([\w./@+-]{1,200}\.\w{1,8})(?::|$)", re.MULTILINE)

_COMMIT = regex(r"\n(?: [ +] (?=[0-9a-f]{7,40}\.\.\.?[0-9a-f]{7,40} )|(?=\[[^\]\n]{1,200} [0-9a-f]{7,40}\] ))(.*)")
_LOGGED = regex(r"\n([0-9a-f]{7,40} .{1,200})")
_URL_OR_ID = regex(
    r"""https?://[^\s"'<>)\]\\]{4,300}|(?<![\w/\\-])[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}(?![\w/\\])"""
    r"""|"?\b(?:\w*(?:ID|Id|_id)|p?id|identifier)"?(?:: ?|[= ](?=\d))"?[\w.-]{3,79}\w"?"""
)
_MAKES = regex(r"(?<![a-z])(?:creat|publish|deploy|upload|submit|push|release|save|comment|post|start|launch)")
_MOST_MADE = 6

_COLOUR = regex(r"\x1b\[[0-9;]*[A-Za-z]")
_FAILING_TEST = regex(r"^\s{0,8}(?:--- FAIL:|FAILED|FAIL:?|not ok \d+|\(fail\)|[✗✘✕×●❌]) +(.{1,200})", re.MULTILINE)
_DID_NOT_FAIL = regex(
    r"\s*(?:[✓✔√○↓»]|ok\b|(?:--- )?(?:PASS|SKIP)|=== (?:RUN|PAUSE|CONT)|\((?:pass|skip|todo)\)|- +\d+ +\S)"
    r"|.*\b(?:PASSED|SKIPPED|XFAIL)\b|.* \.\.\. (?:ok|ignored|skipped)\b"
)
"""The name of a test that passed or was skipped can hold any word."""
_ERROR = regex(
    r"^\W{0,8}(?:error|fatal|panic|E  |not ok|\d+\) )|\b(?:FAIL(?:ED|URE)?|ERROR)\b|(?:Error|Exception)(?::|$| in )"
    r"|\berror(?::|\[| [A-Z]+\d)|panicked|[✗✘✕×●❌]|\(fail\)|\w:\d+(?::\d+)?: "
)
_TROUBLE = regex(r"[Ee]rror|[Ff]ail|denied|not found|undefined|cannot |[Ee]xpected|timed out")
_ENDS_BADLY = regex(
    r"\W{0,4}(?:error|fatal|ERROR|panic)[:\[ ]|[\w.]*(?:Error|Exception): |.*\b[1-9]\d* (?:failed|errors?)\b"
    r"|(?:\w+: )?\S+\.\w+:\d+:\d+: |make.*\*\*\*"
)
_LINES_AFTER_AN_ERROR = 3

_DIGITS = regex(r"\d+")
_NUMBER = r"\d{1,15}(?:,\d{3}){0,5}(?:\.\d{1,20})?(?:e[+-]?\d{1,3})?"
_UNIT = r" ?(?:%|[x×]|[nµμum]?s|secs?|seconds|min|[kKMGT]i?B|bytes|[kKM]|[qrtf]ps|\w{1,8}/(?:s|sec|op))"
_FIGURE = regex(
    rf"(?<![\w.:/@-])-?(?:{_NUMBER}{_UNIT}|\d{{1,15}}\.\d{{1,20}}|\d{{1,3}}(?:,\d{{3}}){{1,5}}|\d{{1,9}}/\d{{1,9}})"
    r"(?![\w/]|\.\w)"
)
_CELL_BORDER = regex(r"\s*[|│┃\t]\s*| {2,}|(?<=\S)[,;](?=\S)")
_BORDER_SIGN = regex(r"[|│┃\t,;]")
_NUMERIC_CELL = regex(rf"[*`]*[$€£~+±-]?{_NUMBER}(?:{_UNIT})?(?: ?± ?{_NUMBER}(?:{_UNIT})?)?[*`]*")
_COUNT = regex(r"(?<![\w.:/-])\d{2,15}(?![\w:/-])")
_READ_PREFIX = regex(rf"^{_LINE_NUMBER}", re.MULTILINE)
_JSON_OPENING = regex(r'(?:\[\s*)?\{\s*"')
_JSON_FIGURE = regex(r'": ?"?-?\d+\.\d+["\s,}]|(?:ms|sec|seconds|bytes|count|total|value|pct|percent)": ?\d')
_LEAST_JSON_FIGURES = 3
_SHORT_RESULT = 400
_MOST_ALIKE = 12
"""More lines of prose than this that differ only in their numbers report progress, and no result."""
_MOST_ROWS = 150


class Measurements(NamedTuple):
    text: str
    is_table: bool


def printed_by(item: Item) -> str:
    """The result, without the host's frame around it and the text that the host injected."""
    text = item.body.text if item.action.printed is None else item.action.printed
    return without(text, item.action.injected).strip("\n").rstrip()


def without(text: str, pieces: Sequence[str]) -> str:
    for piece in pieces:
        text = text.replace(piece, "")
    return text.rstrip() if pieces else text


def things_made(item: Item) -> list[str]:
    """Commits, and the few URLs and ids that an act answered with."""
    if not item.action.is_act:
        return []
    text = _ends(printed_by(item), _SCANNED)
    commits = [line[:300] for line in _COMMIT.findall(f"\n{text}")[:8]]
    if not commits and "git commit" in item.action.command:
        # A quiet commit is mostly followed by the newest lines of the log.
        commits = _LOGGED.findall(f"\n{text}")[:_MOST_MADE]
    may_name = len(text) < 1_000 or _MAKES.search(f"{item.part.name} {item.action.subject[:300]}".lower())
    if item.failed or not may_name:
        return commits
    names = [name for name in dict.fromkeys(_URL_OR_ID.findall(text)) if name not in item.part.content]
    # Many of them are a listing, which can be had again.
    return commits + (names if len(names) <= _MOST_MADE else [])


def defined_names(source: str) -> list[str]:
    return list(dict.fromkeys(_DEFINITION.findall(f"\n{source}")))


def files_hit(output: str) -> list[str]:
    return list(dict.fromkeys(_HIT_FILE.findall(output[:_SCANNED])))


def failing_tests(log: str) -> list[str]:
    names = _FAILING_TEST.findall(_COLOUR.sub("", _ends(log, _SCANNED)))
    return list(dict.fromkeys(one_line(name, 100) for name in names))


def last_lines(text: str, count: int) -> list[str]:
    end = text[-_SCANNED // 10 :]
    # The last few mostly say something, and the rest need not be read.
    lines = _lines("\n".join(end.rsplit("\n", count + 2)[1:]))
    return [one_line(line, _LINE_WIDTH) for line in (lines if len(lines) >= count else _lines(end))[-count:]]


def ends_in_an_error(text: str) -> bool:
    return any(map(_ENDS_BADLY.match, last_lines(text, 3)))


def failure_lines(text: str, count: int) -> list[str]:
    """At most `count` lines that say why a call failed, in their order."""
    lines = [line for line in dict.fromkeys(_lines(_ends(text, _SCANNED))) if not _DID_NOT_FAIL.match(line)]
    errors = _errors_in(lines)
    wanted = dict.fromkeys([*errors[:1], *range(len(lines))[-1:], *errors[1:count], *reversed(range(len(lines)))])
    return [one_line(lines[at], _LINE_WIDTH) for at in sorted(list(wanted)[:count])]


def failure_summary(text: str, *, bare: bool) -> list[str]:
    tests = [] if bare else failing_tests(text)
    lines = [line for line in failure_lines(text, 1 if bare else 3) if not (tests and _FAILING_TEST.match(line))]
    return [f"Failing: {listed(tests, 200)}", *lines] if tests else lines


def failure_report(text: str, tokens: int) -> str:
    """Enough of a failure to mend it: what failed, each error with the lines after it, and how the run ended."""
    if len(text) < tokens * 6 and estimate_tokens(text) <= tokens:
        return _COLOUR.sub("", text)
    lines = _lines(_ends(text, _SCANNED_FOR_EVIDENCE))
    # Of lines that differ only in their numbers, the first stands for the rest.
    firsts = {_shape(line): at for at, line in reversed(list(enumerate(lines))) if not _DID_NOT_FAIL.match(line)}
    telling = sorted(firsts.values())
    errors = [at for at in _errors_in(lines) if not _DID_NOT_FAIL.match(lines[at])]
    ending = [at for at in range(len(lines))[-3:] if not _DID_NOT_FAIL.match(lines[at])]

    def by_worth() -> Iterator[int]:
        yield from (*errors[:2], *ending[-1:], *errors[-1:])
        known = set(telling)
        for error in errors:
            yield error
            yield from (at for at in range(error + 1, error + 1 + _LINES_AFTER_AN_ERROR) if at in known)
        yield from ending
        yield from sorted(telling, key=lambda at: abs(at - (errors[0] if errors else len(lines))))

    return _excerpt(lines, by_worth(), tokens)


def measurements(item: Item, tokens: int) -> Measurements | None:
    """The tables and figures in a result, with the line that heads each table."""
    text = _ends(printed_by(item), _SCANNED_FOR_EVIDENCE)
    lines = _lines(_READ_PREFIX.sub("", text) if item.action.verb is Verb.READ else text)
    if len(text) > _SHORT_RESULT and _JSON_OPENING.match(text) and (measured := _measured_in_json(lines, tokens)):
        return measured
    numbered = [at for at, line in enumerate(lines) if _DIGITS.search(line, 0, _EVIDENCE_WIDTH)]
    is_test = item.action.verb is Verb.TEST
    # Every test run says how long it took, and that is no result.
    numbered = [at for at in numbered if not (is_test and _only_times_a_test(lines[at]))]
    rows = {at for at in numbered if _is_row(lines[at])}
    rows = {at for at in rows if rows & {at - 2, at - 1, at + 1, at + 2}} if len(rows) <= _MOST_ROWS else set()
    shapes = {at: _shape(lines[at]) for at in numbered}
    alike = Counter(shapes.values())
    prose = [at for at, shape in shapes.items() if at not in rows and alike[shape] <= _MOST_ALIKE]
    figures = [at for at in prose if _FIGURE.search(lines[at], 0, _EVIDENCE_WIDTH)]
    if len(text) <= _SHORT_RESULT:
        has_counts = not is_test and any(_COUNT.search(lines[at]) for at in prose)
        return Measurements("\n".join(lines), bool(rows)) if rows or figures or has_counts else None
    if not (rows or figures):
        return None
    headings = [above for at in sorted(rows) for above in (at - 1, at - 2) if above >= 0 and above not in rows]
    labelled = (at for figure in reversed(figures) for at in (*_label_of(lines, figure), figure))
    return Measurements(_excerpt(lines, chain(headings[:2], sorted(rows), headings, labelled), tokens), bool(rows))


def _measured_in_json(lines: Sequence[str], tokens: int) -> Measurements | None:
    """A value means nothing without the keys around it, so no line is picked out. Only the indentation goes."""
    text = " ".join(map(str.strip, lines[: tokens * 2]))[: tokens * 8]
    if len(_JSON_FIGURE.findall(text)) < _LEAST_JSON_FIGURES:
        return None
    size = estimate_tokens(text)
    is_whole = size <= tokens and len(lines) <= tokens * 2 and len(text) < tokens * 8
    return Measurements(text if is_whole else f"{text[: len(text) * tokens // max(size, 1)]}{GAP}", False)


def _label_of(lines: Sequence[str], at: int) -> list[int]:
    """An indented figure belongs to the nearest line above it that is indented less."""
    indent = len(lines[at]) - len(lines[at].lstrip())
    above = range(at - 1, max(at - _MOST_ALIKE, -1), -1) if indent else ()
    return list(islice((each for each in above if lines[each][:indent].strip()), 1))


def listed(names: Iterable[str], width: int) -> str:
    """As many names as fit `width` characters, and how many more there are."""
    names = list(names)
    shown: list[str] = []
    for name in names:
        width -= len(name) + 2
        if width < 0:
            break
        shown.append(name)
    more = len(names) - len(shown)
    return ", ".join([*shown, f"+{more} more"] if more else shown)


def _errors_in(lines: Sequence[str]) -> list[int]:
    for pattern in (_ERROR, _TROUBLE):
        if found := [at for at, line in enumerate(lines) if pattern.search(line, 0, _EVIDENCE_WIDTH)]:
            return found
    return []


def _is_row(line: str) -> bool:
    # Most lines have no border, and this tells so many times faster.
    if "  " not in line and not _BORDER_SIGN.search(line, 0, _EVIDENCE_WIDTH):
        return False
    cells = list(filter(None, _CELL_BORDER.split(line[:_EVIDENCE_WIDTH].strip())))
    # A number in the first column may only count the lines.
    return any(map(_NUMERIC_CELL.fullmatch, cells[1:]))


def _only_times_a_test(line: str) -> bool:
    figures = _FIGURE.findall(line, 0, _EVIDENCE_WIDTH)
    is_verdict = bool(_DID_NOT_FAIL.match(line) or _ERROR.search(line, 0, _EVIDENCE_WIDTH))
    if is_verdict or line.endswith("%]"):
        return "cover" not in line
    return len(figures) == 1 and figures[0].endswith("s") and not _is_row(line)


def _excerpt(lines: Sequence[str], by_worth: Iterable[int], tokens: int) -> str:
    """The worthiest lines that fit in `tokens`, in their order."""
    chosen: dict[int, str] = {}
    for at in by_worth:
        if at not in chosen:
            line = lines[at] if len(lines[at]) <= _EVIDENCE_WIDTH else one_line(lines[at], _EVIDENCE_WIDTH)
            tokens -= estimate_tokens(line) + 2
            if tokens < 0 and chosen:
                break
            chosen[at] = line
    shown, last = [], -1
    for at in sorted(chosen):
        shown += [chosen[at]] if at == last + 1 else [GAP, chosen[at]]
        last = at
    return "\n".join(shown if last == len(lines) - 1 else [*shown, GAP])


def _lines(text: str) -> list[str]:
    """Those that say something, as a terminal would leave them."""
    lines = (line.rstrip().rpartition("\r")[2] for line in _COLOUR.sub("", text).split("\n"))
    return [line for line in lines if line]


def _shape(line: str) -> str:
    return _DIGITS.sub("0", line[:_EVIDENCE_WIDTH])


def _ends(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most // 2]}\n{GAP}\n{text[-most // 2 :]}"
