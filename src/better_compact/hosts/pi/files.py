"""Session files of pi, versions 1 to 3, and of Oh My Pi."""

from functools import cached_property
from hashlib import blake2b

from better_compact.core.text import to_bytes
from better_compact.engine.outcome import Outcome
from better_compact.errors import InvalidInput
from better_compact.files.reading import Earlier, LinesFile
from better_compact.files.source import Source
from better_compact.formats import Message, Patches
from better_compact.hosts.pi.entries import (
    Entry,
    Shown,
    bypassing,
    context_of,
    header_of,
    holding,
    live_path,
    message_of,
)
from better_compact.hosts.pi.format import FORMAT, OURS
from better_compact.hosts.pi.replies import has_usage, with_size_after

NEWEST_VERSION = 3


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
