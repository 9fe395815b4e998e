"""What stands in for removed content. A stub is the result of a whole native call, never the assistant's words."""

from collections.abc import Sequence

from better_compact.core import markup
from better_compact.core.actions import Verb
from better_compact.core.history import Item, Kind
from better_compact.core.ladder import excerpts
from better_compact.core.ladder.ranking import name_of
from better_compact.core.plan import Edit
from better_compact.core.text import one_line
from better_compact.core.tokens import block_tokens

_DETAIL_SHARE = 12
"""A stub's details take at most this fraction of what it replaces."""


def stub(index: int, item: Item, injected: Sequence[str] = (), *, remark: str = "", bare: bool = False) -> Edit:
    """Replace the item's output. A `bare` stub says as little as it can."""
    lines, text = list[str](), excerpts.printed_by(item)
    if item.failed:
        lines += excerpts.failure_summary(text, bare=bare)
    elif not (bare or remark):
        lines += _details(item, text)
    lines += [line for line in excerpts.things_made(item) if line not in lines]
    return edit_of(index, item, "\n".join([markup.stub(_described(item, remark), item.body.ref, lines), *injected]))


def cut_middle(index: int, item: Item, tokens: int, injected: Sequence[str] = ()) -> Edit:
    """Keep the opening and the end of the item's text, in about `tokens`."""
    ends = markup.shortened(excerpts.without(item.body.text, injected), tokens, item.body.ref)
    return edit_of(index, item, "\n".join([ends, *injected]), partial=True)


def edit_of(index: int, item: Item, text: str, *, partial: bool = False) -> Edit:
    return Edit(index, item.body.ref, text, (item.part.tokens if item.result else 0) + block_tokens(text), partial)


def _described(item: Item, remark: str) -> str:
    """No output proves that a call succeeded, so a stub never says so."""
    body, name = item.body, "" if item.result else name_of(item)
    facts = list(filter(None, [remark or ("failed" if item.failed else ""), name]))
    if (process := item.action.process) and process.is_running and not process.is_polled:
        facts.append(f"left running with the id {process.id}")
    count = body.text.count("\n") + 1
    if body.attachments:
        facts.append(excerpts.listed((attachment.media_type for attachment in body.attachments), 40))
    else:
        facts.append(f"{count} lines" if count > 1 else f"{len(body.text)} chars")
    return ", ".join(facts)


def _details(item: Item, text: str) -> list[str]:
    verb = item.action.verb
    width = min(400, max(len(text) // _DETAIL_SHARE, 60))
    if item.kind is not Kind.CALL:
        return [one_line(text, min(width, 200))] if text else []
    if verb is Verb.EDIT:
        return []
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
