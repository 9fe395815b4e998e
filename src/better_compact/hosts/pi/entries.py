"""A session file's entries: a list in version 1, and from version 2 a tree whose last entry is the live leaf."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from better_compact.formats import Message, without
from better_compact.hosts.pi.format import OURS, WROTE_IT

Entry = dict[str, Any]
_FRAME = ("type", "id", "parentId")


class Shown(NamedTuple):
    """A message that the host would send, and the lines that it comes from."""

    message: Message
    line: int
    edit: int | None = None
    """The line of the `context_edit` that gives its content."""


def header_of(entries: Sequence[Entry]) -> Entry | None:
    """Oh My Pi puts a title before it."""
    first = next((entry for entry in entries if entry and entry.get("type") != "title"), {})
    return first if first.get("type") == "session" and "id" in first else None


def live_path(entries: Sequence[Entry], version: int) -> list[int]:
    lines = [at for at, entry in enumerate(entries) if entry and entry.get("type") not in ("session", "title")]
    if version == 1:
        return lines
    by_id = {entries[at]["id"]: at for at in lines if entries[at].get("id")}
    path, at = dict[int, None](), lines[-1] if lines else None
    while at is not None and at not in path:
        path[at] = None
        at = by_id.get(entries[at].get("parentId"))
    return list(reversed(path))


def first_kept(entries: Sequence[Entry], path: Sequence[int], compaction: int) -> int:
    """The line at which a compaction's tail starts. Its own, if it keeps nothing."""
    entry, earlier = entries[compaction], path[: path.index(compaction)]
    if "firstKeptEntryIndex" in entry:
        named = [at for at, each in enumerate(entries) if each][entry["firstKeptEntryIndex"] :][:1]
        return next((at for at in named if at in earlier), compaction)
    return next((at for at in earlier if entries[at].get("id", "") == entry.get("firstKeptEntryId")), compaction)


def context_of(entries: Sequence[Entry], path: Sequence[int]) -> Iterator[Shown]:
    boundary = next((at for at in reversed(path) if entries[at].get("type") in ("compaction", "reset_boundary")), None)
    kept = list(path)
    if boundary is not None:
        entry, stop = entries[boundary], path.index(boundary)
        tail = path[path.index(first_kept(entries, path, boundary)) : stop]
        kept = [*(at for at in tail if not _is_system(entries[at])), *path[stop + 1 :]]
        if entry["type"] == "compaction":
            opening = [*filter(None, [entry.get("systemMessage")]), summary_of(entry)]
            yield from (Shown(message, boundary) for message in opening)
    edits = {entries[at]["targetId"]: at for at in kept if entries[at].get("type") == "context_edit"}
    for at in kept:
        message, edit = message_of(entries[at]), edits.get(entries[at].get("id"))
        if message and edit is None:
            yield Shown(message, at)
        elif message and edit is not None and (replacement := entries[edit]["replacement"]):
            yield Shown({**message, "content": replacement["content"]}, at, edit)


def message_of(entry: Entry) -> Message | None:
    match entry.get("type"):
        case "message":
            message: Message = entry["message"]
            return message
        case "custom_message":
            return {**without(entry, _FRAME), "role": "custom"}
        case "branch_summary" if entry.get("summary"):
            return {**without(entry, _FRAME), "role": "branchSummary"}
    return None


def summary_of(compaction: Entry) -> Message:
    message = {"role": "compactionSummary", "summary": compaction["summary"], "timestamp": compaction.get("timestamp")}
    if isinstance(details := compaction.get("details"), dict) and OURS in details:
        message[WROTE_IT] = True
    text = snapcompact_text(compaction)
    return {**message, "blocks": [{"type": "text", "text": text}]} if text else message


def snapcompact_text(compaction: Entry) -> str:
    """Oh My Pi's snapcompact keeps its content here and not in the summary. It may show the model pictures of it."""
    archive = (compaction.get("preserveData") or {}).get("snapcompact") or {}
    return str(archive.get("text") or "\n".join(filter(None, [archive.get("textHead"), archive.get("textTail")])))


def holding(entry: Entry, message: Message) -> Entry:
    """The entry, with a changed form of its own message."""
    match entry["type"]:
        case "message":
            return {**entry, "message": message}
        case "custom_message":
            return {**entry, "content": message["content"]}
    preserved = {"preserveData": without(entry["preserveData"], ["snapcompact"])} if snapcompact_text(entry) else {}
    return {**entry, "summary": message["summary"], **preserved}


def bypassing(gone: Collection[str], entry: Entry, parents: Mapping[str, str | None]) -> Entry:
    """The entry, naming the nearest entries that stay in the place of those that are gone."""
    changed = dict(entry)
    for key in ("parentId", "fromId"):
        if entry.get(key) in gone:
            changed[key] = next((name for name in _ancestors(entry[key], parents) if name not in gone), None)
    if entry.get("firstKeptEntryId") in gone:
        tail = takewhile(lambda name: name != entry["firstKeptEntryId"], _ancestors(entry["id"], parents))
        changed["firstKeptEntryId"] = [name for name in tail if name not in gone][-1]
    return changed


def _ancestors(start: str, parents: Mapping[str, str | None]) -> Iterator[str]:
    """From `start` itself to the root. A damaged file can hold a cycle."""
    name: str | None = start
    for _ in parents:
        if name is None:
            return
        yield name
        name = parents.get(name)


def _is_system(entry: Entry) -> bool:
    return entry.get("type") == "message" and entry["message"]["role"] == "system"
