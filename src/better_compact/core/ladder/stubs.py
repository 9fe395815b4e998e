"""What stands in for removed content. A stub is the result of the native call, never the assistant's words."""

import re
from collections.abc import Iterable

from better_compact.core.history import Item, Kind, Verb
from better_compact.core.plan import Edit
from better_compact.core.text import one_line, without_cut_ref
from better_compact.core.tokens import block_tokens, estimate_tokens

STUB_LINE = re.compile(r"^\[archived: [^\n]{0,300}; recall (bc:\d{18})\]$", re.MULTILINE)
_LONGEST_DETAILS = 800
BULKY_ARGUMENT = 60
_BARE_ARGUMENT = 12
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
_SCANNED = 20_000
_LINE_WIDTH = 160


def stub(index: int, item: Item, *, remark: str = "", bare: bool = False, omitted: tuple[str, ...] = ()) -> Edit:
    """Replace the item's output and leave out its bulky arguments. A `bare` stub says as little as it can.

    `omitted` are the arguments that an earlier edit left out, and that must not return.
    """
    omitted = tuple(key for key in item.part.arguments if key in omitted or _is_bulky(item, key, bare))
    ref = item.ref if omitted else item.body.ref
    lines = [_heading(item, ref, remark, omitted, bare)]
    if omitted and item.action.subject and not _shows_subject(item, omitted):
        lines.append(f"Call: {one_line(item.action.subject, 40 if bare else 100)}")
    if item.failed:
        lines += _failure_details(item, bare)
    elif not (bare or remark):
        lines += _details(item)
    return edit_of(index, item, ref, "\n".join(lines), omitted)


def leave_out(index: int, item: Item, omitted: tuple[str, ...]) -> Edit:
    """Leave out some arguments and keep the result as it is."""
    text = f"{item.body.content}\n[archived: {', '.join(omitted)}; recall {item.ref}]"
    return edit_of(index, item, item.ref, text, omitted, partial=True)


def without_spent(index: int, item: Item) -> Edit:
    """Keep what an edit wrote, and archive what it replaced and the host's confirmation."""
    spent = item.action.spent
    text = f"[archived: ok, left out {', '.join(spent)}; recall {item.ref}]"
    return edit_of(index, item, item.ref, text, spent, partial=True)


def cut_middle(index: int, item: Item, tokens: int, omitted: tuple[str, ...] = ()) -> Edit:
    """Keep the opening and the end of the item's text, in about `tokens`."""
    text, ref = item.body.text, item.ref if omitted else item.body.ref
    left_out = f" with {', '.join(omitted)}" if omitted else ""
    keep = min(len(text), len(text) * tokens // max(item.body.tokens, 1)) // 2
    while True:
        head, end = text[:keep], text[len(text) - keep :]
        head, end = head.rpartition("\n")[0] or without_cut_ref(head), end.partition("\n")[2] or end
        gone = len(text) - len(head) - len(end)
        shortened = f"{head}\n[archived: {gone:,} characters from the middle{left_out}; recall {ref}]\n{end}"
        # The ends can be denser than the whole.
        if keep < 40 or estimate_tokens(shortened) <= tokens + 40:
            return edit_of(index, item, ref, shortened, omitted, partial=True)
        keep = keep * 3 // 4


def edit_of(index: int, item: Item, ref: str, text: str, omitted: tuple[str, ...], *, partial: bool = False) -> Edit:
    call = item.part.tokens - sum(item.part.argument_tokens[key] for key in omitted) if item.result else 0
    return Edit(index, ref, text, omitted, call + block_tokens(text), partial)


def is_stub(item: Item) -> bool:
    """A file can hold the stubs of an earlier compaction. A stub of one would put its content two recalls away."""
    heading = STUB_LINE.match(item.body.text)
    return heading is not None and len(item.body.text) <= heading.end() + _LONGEST_DETAILS and not bulky_arguments(item)


def bulky_arguments(item: Item) -> tuple[str, ...]:
    return tuple(key for key in item.part.arguments if _is_bulky(item, key, bare=False))


def _is_bulky(item: Item, key: str, bare: bool) -> bool:
    tokens = item.part.argument_tokens[key]
    names_file = item.action.verb in (Verb.READ, Verb.EDIT) and item.part.arguments[key] == item.action.subject
    return tokens > (_BARE_ARGUMENT if bare and not names_file else BULKY_ARGUMENT)


def _shows_subject(item: Item, omitted: tuple[str, ...]) -> bool:
    return any(value == item.action.subject for key, value in item.part.arguments.items() if key not in omitted)


def _heading(item: Item, ref: str, remark: str, omitted: tuple[str, ...], bare: bool) -> str:
    body = item.body
    facts = [remark] if remark else ["failed" if item.failed else "ok"] if item.result else []
    count = body.text.count("\n") + 1
    if body.attachments:
        facts.append(listed((attachment.media_type for attachment in body.attachments), 40))
    else:
        facts.append(f"{count} lines" if count > 1 else f"{len(body.text)} chars")
    if omitted and not bare:
        facts.append(f"left out {listed(omitted, 60)}")
    return f"[archived: {', '.join(facts)}; recall {ref}]"


def _failure_details(item: Item, bare: bool) -> list[str]:
    text = item.body.text
    tests = [] if bare else failing_tests(text)
    return ([f"Failing: {listed(tests, 200)}"] if tests else []) + failure_lines(text, 1 if bare else 3)


def _details(item: Item) -> list[str]:
    text, verb = item.body.text, item.action.verb
    width = min(400, max(len(text) // _DETAIL_SHARE, 60))
    if item.kind is not Kind.CALL:
        return [one_line(text, min(width, 200))] if text else []
    if verb is Verb.EDIT:
        names = defined_names(item.part.content)
        return [f"Defines: {listed(names, 160)}"] if names else []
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
