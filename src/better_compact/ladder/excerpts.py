"""The few lines of a tool's output that are worth keeping when the rest goes."""

import re
from collections.abc import Iterable

from better_compact.history.text import one_line

_LINE_PREFIX = r"(?: *\d+(?:→|\t|:))?"
_DEFINITION = re.compile(
    rf"\n{_LINE_PREFIX}[ \t]{{0,4}}(?:(?:export|default|pub|async|public|private|static|abstract) ){{0,3}}"
    r"(?:def|class|func|function|fn|type|interface|struct|enum|trait|module) (?:\([^)\n]{0,80}\) )?(\w{1,80})"
)
_TROUBLE = re.compile(r"FAIL|ERROR|Error|error|panic|fatal|Exception|✗|✕|denied|not found|undefined|cannot ")
_FAILING_TEST = re.compile(r"^\s{0,8}(?:--- FAIL:|FAILED|FAIL:?|not ok \d+|[✗✕●]) (.{1,200})", re.MULTILINE)
_HIT_FILE = re.compile(r"^([\w./@+-]{1,200}\.\w{1,8})(?::|$)", re.MULTILINE)
_SCANNED = 20_000
_LINE_WIDTH = 160


def defined_names(source: str) -> list[str]:
    return list(dict.fromkeys(_DEFINITION.findall(f"\n{source}")))


def failing_tests(log: str) -> list[str]:
    return list(dict.fromkeys(one_line(name, 80) for name in _FAILING_TEST.findall(log[-_SCANNED:])))


def files_hit(output: str) -> list[str]:
    return list(dict.fromkeys(_HIT_FILE.findall(output[:_SCANNED])))


def last_lines(text: str, count: int) -> list[str]:
    lines = [line for line in text[-_SCANNED // 10 :].split("\n") if line.strip()]
    return [one_line(line, _LINE_WIDTH) for line in lines[-count:]]


def failure_lines(text: str, count: int) -> list[str]:
    """Why it failed: the last lines that sound like trouble, then the last lines of all."""
    lines = list(dict.fromkeys(line for line in text[-_SCANNED:].split("\n") if line.strip()))
    troubled = [at for at, line in enumerate(lines) if _TROUBLE.search(line)]
    ends = range(len(lines))[-count:]
    wanted = dict.fromkeys([*troubled[-1:], *ends[-1:], *troubled[:1], *reversed(ends)])
    return [one_line(lines[at], _LINE_WIDTH) for at in sorted(list(wanted)[:count])]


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


def base_name(path: str) -> str:
    return path.rpartition("/")[2].rpartition("\\")[2]
