"""Getting archived content back: whole, in part, or by searching. Every host's recall tool is built on this."""

import os
from pathlib import Path
from typing import Any

from better_compact.core.history import Attachment
from better_compact.core.text import REF
from better_compact.errors import BetterCompactError, InvalidInput
from better_compact.store import BRANCH_MARK, Hit, Query, Store

PAGE_CHARACTERS = 16_000
PAGE_HITS = 10

TOOL_NAME = "recall"
TOOL_DESCRIPTION = (
    "Get back content that was archived from this conversation. Give `ref` (bc: and digits) for the exact text, "
    "optionally with a line range, or `query` to search the archive by words or an exact string."
)
TOOL_PARAMETERS: dict[str, Any] = {
    "type": "object",
    "properties": {
        "ref": {"type": "string", "description": "A ref from a stub or an archive record"},
        "query": {"type": "string", "description": "Words or an exact string. With `ref`, shows its matching lines"},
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


def search_archive(
    store: Store, query: str, *, project: str | None = None, session: str | None = None, limit: int = 10
) -> list[Hit]:
    """Search everything, or only one session's transcript and those of a project's sessions, where either is given."""
    if project is None and session is None:
        return store.archive.search(Query(query), None, limit)
    transcripts = {
        r.transcript
        for r in store.sessions.all()
        if session in (r.id, r.id.rpartition(BRANCH_MARK)[0] or r.id) or (project and _same_project(r.project, project))
    }
    return store.archive.search(Query(query), transcripts, limit)


def answer_tool_call(
    store: Store, arguments: dict[str, Any], *, project: str | None = None, session: str | None = None
) -> tuple[str, list[Attachment]]:
    """One page of text for the model, with the pictures that it mentions. A mistake is answered, not raised."""
    try:
        return run_tool_call(store, arguments, project=project, session=session)
    except BetterCompactError as error:
        return str(error), []


def run_tool_call(
    store: Store, arguments: dict[str, Any], *, project: str | None = None, session: str | None = None
) -> tuple[str, list[Attachment]]:
    """The same, for a host that flags mistakes: they are raised."""
    ref, query = str(arguments.get("ref") or "").strip(), str(arguments.get("query") or "")
    start, end, page = (_whole_number(arguments, key) for key in ("start_line", "end_line", "page"))
    if not ref:
        return _page_of_hits(store, query, page or 1, project, session), []
    content = store.archive.fetch(ref)
    if isinstance(content, Attachment):
        return f"[{content.media_type} {ref}]", _pictures([content])
    text = line_range(content, start, end)
    if query:
        numbered = enumerate(text.split("\n"), start or 1)
        text = "\n".join(f"{n}: {line}" for n, line in numbered if query.lower() in line.lower()) or "No line matches."
    text = _page(text, page or 1)
    return text or "(empty)", _pictures(attachments_in(store, text))


def attachments_in(store: Store, text: str) -> list[Attachment]:
    """The attachments that stood where `text` has their marks."""
    found = []
    for line in text.split("\n"):
        if line.startswith("[") and line.endswith("]") and (ref := REF.fullmatch(line[:-1].rpartition(" ")[2])):
            try:
                content = store.archive.fetch(ref[0])
            except BetterCompactError:
                continue
            if isinstance(content, Attachment):
                found.append(content)
    return found


def format_hit(hit: Hit) -> str:
    return f"{hit.ref} line {hit.line} ({hit.source})\n  {hit.snippet}"


def _page_of_hits(store: Store, query: str, page: int, project: str | None, session: str | None) -> str:
    hits = search_archive(store, query, project=project, session=session, limit=max(page, 1) * PAGE_HITS + 1)
    if not hits:
        return f"Nothing archived matches {query!r}."
    if page < 1 or not (shown := hits[(page - 1) * PAGE_HITS : page * PAGE_HITS]):
        raise InvalidInput(f"There is no page {page} of matches. Start from page 1.")
    more = f"\n[More matches on page {page + 1}.]" if len(hits) > page * PAGE_HITS else ""
    return "\n".join(map(format_hit, shown)) + more


def _pictures(attachments: list[Attachment]) -> list[Attachment]:
    return [attachment for attachment in attachments if attachment.media_type.startswith("image/")]


def _page(text: str, page: int) -> str:
    pages = max(1, -(-len(text) // PAGE_CHARACTERS))
    if not 1 <= page <= pages:
        raise InvalidInput(f"There is no page {page}. The answer has {pages}.")
    shown = text[(page - 1) * PAGE_CHARACTERS : page * PAGE_CHARACTERS]
    return shown if page == pages else f"{shown}\n[Page {page} of {pages}. Ask for page {page + 1}, or a line range.]"


def _whole_number(arguments: dict[str, Any], key: str) -> int | None:
    """Hosts that make every argument required lead models to send 0 or "" for none."""
    try:
        return int(arguments.get(key) or 0) or None
    except (TypeError, ValueError, OverflowError):
        raise InvalidInput(f"{key} must be a whole number.") from None


def _same_project(recorded: str, folder: str) -> bool:
    return Path(os.path.realpath(folder)).is_relative_to(os.path.realpath(recorded))
