"""What stands in for removed content. A stub is the result of a whole native call, never the assistant's words."""

import re
from collections.abc import Iterable, Sequence

from better_compact.core.history import Item, Kind, Verb
from better_compact.core.ladder.draft import name_of
from better_compact.core.plan import Edit
from better_compact.core.text import block_tokens, estimate_tokens, one_line, without_cut_ref

STUB_LINE = re.compile(r"^\[archived: [^\n]{0,300}; recall (bc:\d{18})\]$", re.MULTILINE)
_DETAIL_SHARE = 12
"""A stub's details take at most this fraction of what it replaces."""

_LINE_PREFIX = r"(?: *\d+(?:→|\t|:))?"
_DEFINITION = re.compile(
    rf"\n{_LINE_PREFIX}[ \t]{{0,4}}(?:(?:export|default|pub|async|public|private|static|abstract) ){{0,3}}"
    r"(?:def|class|func|function|fn|type|interface|struct|enum|trait|module) (?:\([^)\n]{0,80}\) )?(\w{1,80})"
)
_TROUBLE = re.compile(r"FAIL|ERROR|Error|error|panic|fatal|Exception|✗|✕|denied|not found|undefined|cannot ")
_FAILING_TEST = re.compile(r"^\s{0,8}(?:--- FAIL:|FAILED|FAIL:?|not ok \d+|[✗✕●]) (.{1,200})", re.MULTILINE)
_HIT_FILE = re.compile(r"^([\w./@+-]{1,200}\.\w{1,8})(?::|$)", re.MULTILINE)
_COMMIT = re.compile(r"\n(?:   (?=[0-9a-f]{7,40}\.\.[0-9a-f]{7,40} )|(?=\[[^\]\n]{1,200} [0-9a-f]{7,40}\] ))(.*)")
"""A pattern that opens with a line break is found many times faster than one that opens with `^`."""
_URL_OR_ID = re.compile(
    r"""https?://[^\s"'<>)\]\\]{4,300}|\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b"""
    r"""|"?\b(?:\w*(?:ID|Id|_id)|id|identifier)"?: ?"?[\w.-]{4,80}"?"""
)
_MAKES = re.compile(r"(?<![a-z])(?:creat|publish|deploy|upload|submit|push|release|save|comment|post|start|launch)")
_MOST_MADE = 6
_SCANNED = 20_000
_LINE_WIDTH = 160


def stub(index: int, item: Item, riders: Sequence[str] = (), *, remark: str = "", bare: bool = False) -> Edit:
    """Replace the item's output. A `bare` stub says as little as it can."""
    lines, text = [_heading(item, remark)], own_output(item)
    if item.failed:
        lines += failure_details(text, bare)
    elif not (bare or remark):
        lines += _details(item, text)
    lines += [line for line in things_made(item) if line not in lines]
    return edit_of(index, item, "\n".join([*lines, *riders]))


def cut_middle(index: int, item: Item, tokens: int, riders: Sequence[str] = ()) -> Edit:
    """Keep the opening and the end of the item's text, in about `tokens`."""
    return edit_of(index, item, "\n".join([ends_of(own_output(item), tokens, item.body.ref), *riders]), partial=True)


def ends_of(text: str, tokens: int, ref: str) -> str:
    """The text if it fits. Else its opening and its end, around its ref."""
    if (size := estimate_tokens(text)) <= tokens:
        return text
    keep = len(text) * tokens // size // 2
    while True:
        head, end = text[:keep], text[len(text) - keep :]
        head, end = head.rpartition("\n")[0] or without_cut_ref(head), end.partition("\n")[2] or end
        gone = len(text) - len(head) - len(end)
        shortened = f"{head}\n[archived: {gone:,} characters from the middle; recall {ref}]\n{end}"
        # The ends can be denser than the whole.
        if keep < 40 or estimate_tokens(shortened) <= tokens + 40:
            return shortened
        keep = keep * 3 // 4


def edit_of(index: int, item: Item, text: str, *, partial: bool = False) -> Edit:
    return Edit(index, item.body.ref, text, (), (item.part.tokens if item.result else 0) + block_tokens(text), partial)


def own_output(item: Item) -> str:
    text = item.body.text
    for rider in item.action.riders:
        text = text.replace(rider, "")
    return text.rstrip() if item.action.riders else text


def _heading(item: Item, remark: str) -> str:
    """No output proves that a call succeeded, so a stub never says so."""
    body, name = item.body, "" if item.result else name_of(item)
    facts = list(filter(None, [remark or ("failed" if item.failed else ""), name]))
    count = body.text.count("\n") + 1
    if body.attachments:
        facts.append(listed((attachment.media_type for attachment in body.attachments), 40))
    else:
        facts.append(f"{count} lines" if count > 1 else f"{len(body.text)} chars")
    return f"[archived: {', '.join(facts)}; recall {body.ref}]"


def failure_details(text: str, bare: bool = False) -> list[str]:
    tests = [] if bare else failing_tests(text)
    return ([f"Failing: {listed(tests, 200)}"] if tests else []) + failure_lines(text, 1 if bare else 3)


def _details(item: Item, text: str) -> list[str]:
    verb = item.action.verb
    width = min(400, max(len(text) // _DETAIL_SHARE, 60))
    if item.kind is not Kind.CALL:
        return [one_line(text, min(width, 200))] if text else []
    if verb is Verb.EDIT:
        return []
    if verb is Verb.READ:
        names = defined_names(text)
        return [f"Outline: {listed(names, width)}"] if names else []
    if verb is Verb.SEARCH:
        files = files_hit(text)
        return [f"Files: {listed(files, width)}"] if files else []
    if tests := failing_tests(text):
        return [f"Failing: {listed(tests, 200)}", *last_lines(text, 1)]
    if verb in (Verb.RUN, Verb.TEST):
        return last_lines(text, 1 if width < 200 else 2)
    return [one_line(text, min(width, 200))] if text.strip() else []


# The few lines of a tool's output that are worth keeping when the rest goes.


def things_made(item: Item) -> list[str]:
    """Commits, and the few URLs and ids that a command or a service answered with. They are exact."""
    if item.result is None or item.failed or item.action.verb not in (Verb.RUN, Verb.TEST, Verb.OTHER):
        return []
    text = own_output(item)
    text = text if len(text) <= _SCANNED else f"{text[: _SCANNED // 2]}\n{text[-_SCANNED // 2 :]}"
    commits = [line[:300] for line in _COMMIT.findall(f"\n{text}")[:8]]
    may_name = len(text) < 1_000 or _MAKES.search(_what(item))
    names = list(dict.fromkeys(_URL_OR_ID.findall(text))) if may_name else []
    # Many of them are a listing, which can be had again.
    return commits + (names if len(names) <= _MOST_MADE else [])


def _what(call: Item) -> str:
    return f"{call.part.name} {call.action.subject[:300]}".lower()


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
