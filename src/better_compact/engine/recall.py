"""Getting archived content back: whole, in part, or by searching. Every host's recall tool is built on this."""

import os
import re
import time
from collections.abc import Mapping
from functools import cache
from typing import Any

from better_compact.core.history import Attachment
from better_compact.core.refs import REF
from better_compact.errors import BetterCompactError, InvalidInput, UnknownRef
from better_compact.store import EVERYWHERE, Hit, Hits, Query, Scope, Store
from better_compact.store.projects import is_same_folder, is_within

PAGE_CHARACTERS = 16_000
PAGE_HITS = 10
_MOST_REFS = 50
_LONG_LINE, _AROUND_A_MATCH = 2_000, 200

TOOL_NAME = "recall"
TOOL_DESCRIPTION = (
    "Get back content that was archived from this conversation. Give `ref` (bc: and digits) for the exact text, "
    "optionally with a line range, or `query` to search the archive by a question, words or an exact string."
)
FILTER_PARAMETERS = {
    "file": {"type": "string", "description": "Search only calls that name this file or folder"},
    "tool": {"type": "string", "description": "Search only calls of this tool"},
}
TOOL_PARAMETERS: dict[str, Any] = {
    "type": "object",
    "properties": {
        "ref": {"type": "string", "description": "A ref from a stub, a record or a match, or several with spaces"},
        "query": {"type": "string", "description": "Words or an exact string. With `ref`, shows its matching lines"},
        **FILTER_PARAMETERS,
        "start_line": {"type": "integer", "description": "First line of `ref` to show, counting from 1"},
        "end_line": {"type": "integer", "description": "Last line of `ref` to show"},
        "page": {"type": "integer", "description": "Which page of a long answer, counting from 1"},
    },
}


def line_range(text: str, start: int | None, end: int | None) -> str:
    """Lines `start` to `end`, both included and counted from 1."""
    if start is None and end is None:
        return text
    lines = text.split("\n")
    start = 1 if start is None else start
    if not 1 <= start <= len(lines) or (end is not None and end < start):
        raise InvalidInput(f"That line range is empty. The text has lines 1 to {len(lines)}.")
    return "\n".join(lines[start - 1 : end])


def scope_of(store: Store, *, project: str | None = None, session: str | None = None, or_above: bool = False) -> Scope:
    """What a session has seen, and what a project's sessions have. With neither, everything.

    With `or_above`, the sessions of the folders above `project` count too, as for a person who stands in a subfolder.
    """
    if project is None:
        return EVERYWHERE if session is None else store.scope(session)
    is_here = cache(lambda recorded: (is_within if or_above else is_same_folder)(project, recorded))
    transcripts = {record.transcript for record in store.sessions.all() if is_here(record.project)}
    return transcripts if session is None else transcripts | store.scope(session)


def search_archive(
    store: Store,
    text: str,
    *,
    project: str | None = None,
    session: str | None = None,
    limit: int = 10,
    file: str | os.PathLike[str] | None = None,
    tool: str | None = None,
    by_person: bool = False,
) -> Hits:
    if not (isinstance(text, str) and isinstance(tool, str | None) and isinstance(file, str | os.PathLike | None)):
        raise InvalidInput("Give the text to search for, and any file or tool to keep to, as strings.")
    query = Query(text, os.fspath(file or ""), tool or "", sees_conversation=session is not None and not by_person)
    return store.archive.search(query, scope_of(store, project=project, session=session, or_above=True), limit)


def answer_tool_call(store: Store, arguments: Mapping[str, Any], *, session: str) -> tuple[str, list[Attachment]]:
    """One page of text for the model, with the pictures that it mentions. A mistake is answered, not raised."""
    try:
        return run_tool_call(store, arguments, store.scope(session))
    except BetterCompactError as error:
        return str(error), []


def run_tool_call(store: Store, arguments: Mapping[str, Any], scope: Scope) -> tuple[str, list[Attachment]]:
    """The same, for a host that flags mistakes: they are raised."""
    words, file, tool = (str(arguments.get(key) or "") for key in ("query", "file", "tool"))
    query = Query(words, file, tool, sees_conversation=True)
    start, end, page = (_whole_number(arguments, key) for key in ("start_line", "end_line", "page"))
    refs = refs_asked_for(arguments)
    if not refs:
        return _page_of_hits(store, query, scope, page or 1), []
    if len(refs) > _MOST_REFS:
        raise InvalidInput(f"That is {len(refs)} refs. Ask for at most {_MOST_REFS} at a time.")

    def recalled(ref: str) -> str:
        content = store.archive.fetch(ref, scope)
        if isinstance(content, Attachment):
            return f"[{content.media_type} {ref}]"
        text = line_range(content, start, end)
        return (
            (_matching_lines(text, query.text, start or 1) or "No line matches.") if query.text else text or "(empty)"
        )

    def one_of_several(ref: str) -> str:
        try:
            return f"{heading(ref)}\n{recalled(ref)}"
        except (UnknownRef, InvalidInput) as error:
            return f"{heading(ref)}\n{error}"

    text = _page(recalled(refs[0]) if len(refs) == 1 else "\n\n".join(map(one_of_several, refs)), page or 1)
    return text, _pictures(attachments_in(store, text, scope))


def _matching_lines(text: str, query: str, first: int) -> str:
    """A whole result can be one line of JSON, so of a long line only what is around each match is shown."""
    pattern, shown = re.compile(re.escape(query), re.IGNORECASE), []
    for number, line in enumerate(text.split("\n"), first):
        found, around = pattern.search(line), len(line) if len(line) <= _LONG_LINE else _AROUND_A_MATCH
        while found:
            start, stop = max(found.start() - around, 0), found.end() + around
            shown.append(f"{number}: {'…' * (start > 0)}{line[start:stop]}{'…' * (stop < len(line))}")
            found = pattern.search(line, max(found.end(), stop - len(query) + 1))
    return "\n".join(shown)


def refs_asked_for(arguments: Mapping[str, Any]) -> list[str]:
    """Models give several as a list, or in one string with whatever comes to mind between them."""
    asked = " ".join(str(arguments.get(key) or "") for key in ("ref", "refs")).strip()
    return list(dict.fromkeys(REF.findall(asked))) or ([asked] if asked else [])


def heading(ref: str) -> str:
    return f"=== {ref} ==="


def attachments_in(store: Store, text: str, scope: Scope) -> list[Attachment]:
    """The attachments that stood where `text` has their marks."""
    found = []
    for line in text.split("\n"):
        if line.startswith("[") and line.endswith("]") and (ref := REF.fullmatch(line[:-1].rpartition(" ")[2])):
            try:
                content = store.archive.fetch(ref[0], scope)
            except BetterCompactError:
                continue
            if isinstance(content, Attachment):
                found.append(content)
    return found


def format_hit(hit: Hit) -> str:
    lines = "".join(f"\n  {number}: {text}" for number, text in hit.lines)
    return f"{hit.ref} line {hit.line} ({origin_of(hit)}){lines}"


def origin_of(hit: Hit) -> str:
    when = "" if hit.time is None else time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(hit.time))
    return ", ".join(filter(None, (f"turn {hit.turn}" if hit.turn else "", when, hit.source)))


def tally(hits: Hits, query: Query, shown: int) -> str:
    total = f"{'at least ' if hits.capped else ''}{hits.total:,} match{'' if hits.total == 1 else 'es'}"
    count = f"{shown} of {total}." if shown < hits.total else f"{total.capitalize()}."
    if query.text.strip() and not any(hit.exact for hit in hits):
        return f"{count} No exact match: these have only some of the words, or have them in another order."
    return count


def nothing_matches(query: Query) -> str:
    filters = (query.tool and f" in calls of {query.tool!r}", query.file and f" for the file {query.file!r}")
    return f"Nothing archived matches{query.text and f' {query.text!r}'}{''.join(filters)}"


def _page_of_hits(store: Store, query: Query, scope: Scope, page: int) -> str:
    hits = store.archive.search(query, scope, max(page, 1) * PAGE_HITS)
    if not hits:
        return f"{nothing_matches(query)}."
    if page < 1 or not (shown := hits[(page - 1) * PAGE_HITS :]):
        raise InvalidInput(f"There is no page {page} of matches. Start from page 1.")
    more = f" More are on page {page + 1}." if hits.total > len(hits) else ""
    return "\n".join([*map(format_hit, shown), f"[{tally(hits, query, len(shown))}{more}]"])


def _pictures(attachments: list[Attachment]) -> list[Attachment]:
    return [attachment for attachment in attachments if attachment.media_type.startswith("image/")]


def _page(text: str, page: int) -> str:
    pages = max(1, -(-len(text) // PAGE_CHARACTERS))
    if not 1 <= page <= pages:
        raise InvalidInput(f"There is no page {page}. The answer has {pages}.")
    shown = text[(page - 1) * PAGE_CHARACTERS : page * PAGE_CHARACTERS]
    return shown if page == pages else f"{shown}\n[Page {page} of {pages}. Ask for page {page + 1}, or a line range.]"


def _whole_number(arguments: Mapping[str, Any], key: str) -> int | None:
    """Hosts that make every argument required lead models to send 0 or "" for none."""
    try:
        return int(arguments.get(key) or 0) or None
    except (TypeError, ValueError, OverflowError):
        raise InvalidInput(f"{key} must be a whole number.") from None
