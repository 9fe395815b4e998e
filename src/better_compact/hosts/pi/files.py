"""Session files of pi, versions 1 to 3, and of Oh My Pi."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from hashlib import blake2b
from itertools import takewhile
from typing import Any, NamedTuple

from better_compact.core.text import to_bytes
from better_compact.engine.outcome import Outcome
from better_compact.errors import InvalidInput
from better_compact.files.reading import Earlier, LinesFile
from better_compact.files.source import Source
from better_compact.formats import Message, Patches, without
from better_compact.hosts.pi.format import FORMAT, OURS, WROTE_IT, has_usage, with_size_after

Entry = dict[str, Any]
NEWEST_VERSION = 3
_FRAME = ("type", "id", "parentId")


# A session file's entries: a list in version 1, and from version 2 a tree whose last entry is the live leaf.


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


class PiFile(LinesFile):
    format = FORMAT
    field_types = dict.fromkeys(("id", "parentId", "firstKeptEntryId"), str | int | None)

    @classmethod
    def recognises(cls, source: Source) -> bool:
        return not source.is_document and header_of(source.entries) is not None

    @cached_property
    def live_lines(self) -> list[int]:
        return [shown.line for shown in self._shown]

    @cached_property
    def messages(self) -> list[Message]:
        return [shown.message for shown in self._shown]

    def recorded(self) -> list[Message]:
        return list(filter(None, (message_of(self.source.entries[at]) for at in self._path)))

    @property
    def session(self) -> str:
        return str(self._header["id"])

    @property
    def project(self) -> str | None:
        return cwd if isinstance(cwd := self._header.get("cwd"), str) else None

    @property
    def model(self) -> str | None:
        named = (message.get("model") for message in reversed(self.messages))
        return next((name for name in named if isinstance(name, str)), None)

    def compacted(self, outcome: Outcome, *, aggressive: bool) -> list[bytes]:
        changes: dict[int, list[Entry]] = {}
        for at, patch in self._with_true_size(outcome).items():
            changes |= self._changes_for(self._shown[at], patch)
        if self._version == 1:
            self._renumber(changes)
        else:
            self._relink(changes)
        return self.replaced(changes)

    def unwound(self, earlier: Earlier) -> list[bytes] | None:
        source = self.source
        if not earlier.is_intact or any("firstKeptEntryIndex" in source.entries[at] for at in earlier.added):
            return None
        added = [source.entries[at] for at in earlier.added]
        staying = {entry.get("id") for entry in (*source.with_lines(earlier.original).entries, *added)}
        parents = {entry["id"]: entry.get("parentId") for entry in source.entries if entry.get("id")}
        ours = parents.keys() - staying
        later = [bypassing(ours, entry, parents) for entry in added]
        lines = [
            source.lines[at] if new == source.entries[at] else source.line_of(new)
            for at, new in zip(earlier.added, later, strict=True)
        ]
        return source.followed_by(earlier.original, lines)

    def _with_true_size(self, outcome: Outcome) -> Patches:
        """Before the next prompt the host goes by the last reply's usage, and would summarize if that is high."""
        patches, report = dict(outcome.patches), outcome.report
        for at in reversed(range(len(self.messages))):
            patch = patches.get(at, [self.messages[at]])
            if any(map(has_usage, patch)):
                sizes = report.tokens_before, report.tokens_after
                return patches | {at: [with_size_after(each, *sizes) if has_usage(each) else each for each in patch]}
        return patches

    def _changes_for(self, shown: Shown, patch: list[Message]) -> dict[int, list[Entry]]:
        entries, changes = self.source.entries, dict[int, list[Entry]]()
        entry, pieces, stays = entries[shown.line], list[Entry](), False
        for message in patch:
            if _is_new(message, shown.message):
                pieces.append({"type": "message", "timestamp": entry.get("timestamp"), "message": message})
                continue
            stays = True
            if shown.edit is not None and message is not shown.message:
                changes[shown.edit] = [{**entries[shown.edit], "replacement": {"content": message["content"]}}]
            is_untouched = message is shown.message or shown.edit is not None
            pieces.append(entry if is_untouched else holding(entry, message))
        if not stays and self._version > 1:
            # Other branches, labels and compactions may name this entry, so its id stays in the tree.
            frame = {key: entry.get(key) for key in ("id", "parentId", "timestamp")}
            pieces.append({"type": "custom", "customType": "better-compact", **frame})
        return changes | {shown.line: pieces}

    def _relink(self, changes: dict[int, list[Entry]]) -> None:
        """Give our new entries ids, and thread the live branch through them."""
        entries, openers = self.source.entries, dict[object, object]()
        taken, parent = {str(entry.get("id")) for entry in entries}, entries[self._path[0]].get("parentId")
        for at in self._path:
            pieces = changes.get(at, [entries[at]])
            for n, piece in enumerate(pieces):
                if "id" not in piece and piece is not entries[at]:
                    piece = {**piece, "id": _new_id(str(entries[at].get("id")), taken)}
                if piece.get("parentId") != parent:
                    piece = {**piece, "parentId": parent}
                if piece.get("type") == "compaction" and (opener := openers.get(piece.get("firstKeptEntryId"))):
                    piece = {**piece, "firstKeptEntryId": opener}
                pieces[n], parent = piece, piece.get("id")
            if pieces[0].get("id") != entries[at].get("id"):
                openers[entries[at].get("id")] = pieces[0]["id"]
            if pieces[0] is not entries[at]:
                changes[at] = pieces

    def _renumber(self, changes: dict[int, list[Entry]]) -> None:
        """Version 1 names the start of a compaction's tail by its position."""
        entries = self.source.entries
        sizes = [len(changes.get(at, [entry])) for at, entry in enumerate(entries) if entry]
        for at in self._path:
            if (old := entries[at].get("firstKeptEntryIndex")) is not None and (new := sum(sizes[:old])) != old:
                changes[at] = [{**changes.get(at, [entries[at]])[-1], "firstKeptEntryIndex": new}]

    @cached_property
    def _header(self) -> Entry:
        return header_of(self.source.entries) or {}

    @cached_property
    def _version(self) -> int:
        version: int = self._header.get("version") or 1
        if version not in range(1, NEWEST_VERSION + 1):
            raise InvalidInput(
                f"{self.path} is a version {version!r:.20} session, and versions up to {NEWEST_VERSION} "
                "are known. Nothing was changed. Upgrade Better Compact."
            )
        if version == 1 and any("firstKeptEntryId" in entry for entry in self.source.entries):
            raise InvalidInput(
                f"{self.path} has the header of version 1 and the entries of a later one. Nothing was changed. "
                "Put `version` back in its first line."
            )
        return version

    @cached_property
    def _path(self) -> list[int]:
        return live_path(self.source.entries, self._version)

    @cached_property
    def _shown(self) -> list[Shown]:
        return list(context_of(self.source.entries, self._path))


def _is_new(message: Message, original: Message) -> bool:
    """A note beside an earlier note looks like a changed form of it. Either reading gives the same conversation."""
    is_mending = message["role"] == "toolResult" != original["role"]
    return is_mending or (OURS in message and message is not original)


def _new_id(seed: str, taken: set[str]) -> str:
    while seed in taken:
        seed = blake2b(to_bytes(seed), digest_size=4).hexdigest()
    taken.add(seed)
    return seed


FILE_TYPE = PiFile
