"""What stands in for removed content. A stub is the result of the native call, never the assistant's words."""

import re

from better_compact.history.actions import Verb
from better_compact.history.items import Item
from better_compact.history.parts import Kind
from better_compact.history.text import one_line, without_cut_ref
from better_compact.history.tokens import block_tokens, estimate_tokens
from better_compact.ladder import excerpts
from better_compact.plan.model import Edit

STUB_LINE = re.compile(r"^\[archived: [^\n]{0,300}; recall (bc:\d{18})\]$", re.MULTILINE)
_LONGEST_DETAILS = 800
BULKY_ARGUMENT = 60
_BARE_ARGUMENT = 12
_DETAIL_SHARE = 12
"""A stub's details take at most this fraction of what it replaces."""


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
        facts.append(excerpts.listed((attachment.media_type for attachment in body.attachments), 40))
    else:
        facts.append(f"{count} lines" if count > 1 else f"{len(body.text)} chars")
    if omitted and not bare:
        facts.append(f"left out {excerpts.listed(omitted, 60)}")
    return f"[archived: {', '.join(facts)}; recall {ref}]"


def _failure_details(item: Item, bare: bool) -> list[str]:
    text = item.body.text
    tests = [] if bare else excerpts.failing_tests(text)
    return ([f"Failing: {excerpts.listed(tests, 200)}"] if tests else []) + excerpts.failure_lines(
        text, 1 if bare else 3
    )


def _details(item: Item) -> list[str]:
    text, verb = item.body.text, item.action.verb
    width = min(400, max(len(text) // _DETAIL_SHARE, 60))
    if item.kind is not Kind.CALL:
        return [one_line(text, min(width, 200))] if text else []
    if verb is Verb.EDIT:
        names = excerpts.defined_names(item.part.content)
        return [f"Defines: {excerpts.listed(names, 160)}"] if names else []
    if verb is Verb.READ:
        names = excerpts.defined_names(text)
        return [f"Outline: {excerpts.listed(names, width)}"] if names else []
    if verb is Verb.SEARCH:
        files = excerpts.files_hit(text)
        return [f"Files: {excerpts.listed(files, width)}"] if files else []
    if tests := excerpts.failing_tests(text):
        return [f"Failing: {excerpts.listed(tests, 200)}", *excerpts.last_lines(text, 1)]
    if verb in (Verb.RUN, Verb.TEST):
        return excerpts.last_lines(text, 1 if width < 200 else 2)
    return [one_line(text, min(width, 200))] if text.strip() else []
