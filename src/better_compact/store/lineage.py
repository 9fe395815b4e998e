"""Whose a ref is: what a fork, a copy or a renamed file inherits, and what goes when a session is erased."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from better_compact.core.history import NOTICE_TOPIC, RECORD_OPENING, History, Item, Kind
from better_compact.core.plan import Plan
from better_compact.core.text import ref_of, to_bytes
from better_compact.errors import BetterCompactError, StoreError
from better_compact.store import SessionRecord, Store, key_of
from better_compact.store.disk import zstd

RECEIPT_OPENING = "Better Compact wrote "

_REF = re.compile(r"bc:[0-9]{18}")
_STUBBED = re.compile(r"^\[archived[^\n]{0,400}?(bc:[0-9]{18})\]$", re.MULTILINE)
_LISTED = re.compile(r"^bc:[0-9]{18}", re.MULTILINE)
_ATTACHED = re.compile(r"^\[[\w.+/-]{1,200} (bc:[0-9]{18})\]$", re.MULTILINE)
_REF_BYTES = re.compile(_REF.pattern.encode())
_REF_LENGTH = 21
_CHUNK = 1 << 22


# Which refs are a session's. One that was only typed, or asked for and refused, is not.


def refs_of(plan: Plan) -> list[str]:
    refs = (*(edit.ref for edit in plan.edits), *(fold.ref for fold in plan.folds), plan.removed_ref)
    return list(filter(None, refs))


def refs_held_by(store: Store, history: History) -> set[str]:
    """Those that an earlier compaction left in a history. With no note that is provably ours, there has been none."""
    notes, receipts = list[Item](), set[str]()
    for note in _notes_in(history):
        found = {ref for ref in _receipts_of(note.part.text) if _text_of(store, ref)}
        if found or _is_marked_as_ours(note):
            notes.append(note)
            receipts |= found
    refs = _refs_under(notes, history)
    # A notice with no refs reads the same in every session, and shows no descent.
    return refs | receipts if refs else refs


def refs_shown_in(history: History) -> set[str]:
    """The same by their look alone, for when the proof may have been lost with the archive. It grants nothing."""
    return _refs_under(_notes_in(history), history)


def refs_in_file(path: Path) -> set[str]:
    """All that looks like one, whatever the file's type. Empty if there is no such file."""
    refs, overlap = set[bytes](), b""
    try:
        if path.is_file():
            with zstd.open(path) if path.suffix == ".zst" else path.open("rb") as file:
                while chunk := file.read(_CHUNK):
                    refs.update(_REF_BYTES.findall(overlap + chunk))
                    overlap = chunk[-_REF_LENGTH:]
    except (OSError, EOFError, zstd.ZstdError) as error:
        raise StoreError(
            f"Cannot read {path} to see whether it needs an archive ({error}). Nothing was removed. "
            "Make it readable, or move it away."
        ) from error
    return {ref.decode() for ref in refs}


def _notes_in(history: History) -> list[Item]:
    return [item for item in history.items if item.step is None and RECORD_OPENING in item.part.text]


def _refs_under(notes: list[Item], history: History) -> set[str]:
    refs = {ref for note in notes for ref in _REF.findall(note.part.text)}
    texts = (item.body.text for item in history.items if notes and "[archived" in item.body.text)
    return refs.union(*map(_STUBBED.findall, texts))


def receipt(kind: str, text: str) -> str:
    """Archived for a "notice" or "record" that goes into a list of messages, which has nowhere to mark it as ours."""
    return f"{RECEIPT_OPENING}{kind} {ref_of(to_bytes(text)).removeprefix('bc:')}"


def _receipts_of(text: str) -> Iterator[str]:
    return (ref_of(to_bytes(receipt(kind, text))) for kind in ("notice", "record"))


def _is_marked_as_ours(item: Item) -> bool:
    return item.kind in (Kind.RECORD, Kind.EVENT) or (item.kind is Kind.REMINDER and item.part.name == NOTICE_TOPIC)


def refs_within(text: str) -> list[str]:
    """Those that archived text leads on to."""
    if "bc:" not in text:
        return []
    if text.startswith(RECORD_OPENING):
        return _REF.findall(text)
    listed = _LISTED.findall(text) if text.startswith("bc:") else []
    return [*listed, *_STUBBED.findall(text), *_ATTACHED.findall(text)]


def _text_of(store: Store, ref: str) -> str:
    try:
        content = store.archive.fetch(ref)
    except BetterCompactError:
        return ""
    return content if isinstance(content, str) else ""


def reach(store: Store, refs: Iterable[str]) -> set[str]:
    """These refs and all that they lead to, dead ones too."""
    found = set(refs)
    waiting = list(found)
    while waiting:
        more = set(refs_within(_text_of(store, waiting.pop()))) - found
        found |= more
        waiting += more
    return found


# Makes them its own.


def register(store: Store, first: SessionRecord) -> SessionRecord:
    """Store the session's record, and part it from a transcript that version 1 had it share."""
    own, stored = key_of(first.id), store.sessions.get(first.id)
    if stored and stored.transcript == own and (stored.source or not first.source):
        return stored
    if stored and stored.transcript != own:
        plans = filter(None, map(store.sessions.plan, stored.plans))
        store.archive.copy(stored.transcript, own, reach(store, (ref for plan in plans for ref in refs_of(plan))))

    def settled(record: SessionRecord) -> SessionRecord:
        shared = {*record.shared, record.transcript} - {own}
        parents = tuple(sorted({*record.parents, *shared}))
        source = record.source or first.source
        return record._replace(transcript=own, source=source, parents=parents, shared=tuple(sorted(shared)))

    return store.sessions.update(first, settled)


def claim(store: Store, record: SessionRecord, refs: Iterable[str]) -> SessionRecord:
    """Copy into a registered session's transcript what these refs lead to, as far as the archive still has it."""
    refs = set(refs)
    if not refs or (record.is_whole and store.archive.holds_all(record.transcript, refs)):
        return record
    holders = store.archive.holders_of(reach(store, refs))
    missing = {ref: names for ref, names in holders.items() if record.transcript not in names}
    copies: dict[str, set[str]] = {}
    while missing:
        # Strangers have a ref or two in common by chance, and a parent has them all.
        counts = Counter(name for names in missing.values() for name in names)
        source = max(sorted(counts), key=lambda name: (counts[name], name in record.parents))
        copies[source] = {ref for ref, names in missing.items() if source in names}
        missing = {ref: names for ref, names in missing.items() if source not in names}
    if copies:
        record = store.sessions.update(record, lambda r: r._replace(parents=tuple(sorted({*r.parents, *copies}))))
    for source, wanted in copies.items():
        store.archive.copy(source, record.transcript, wanted)
    return record


# Erases one session from any store: all of it, and nothing of another.


class Relatives(NamedTuple):
    """Sessions that are not erased, and keep a copy of some of what is."""

    forks: list[str]
    parents: list[str]


def conversations_of(store: Store, session: str) -> list[str]:
    """The ids that erasing `session` covers. Its own is last, and is there even if nothing is stored under it."""
    return [*(record.id for record in store.sessions.with_branches(session) if record.id != session), session]


def relatives_of(store: Store, sessions: Collection[str]) -> Relatives:
    records = {key_of(record.id): record for record in store.sessions.with_relatives(sessions)}
    doomed = set(map(key_of, sessions))
    parents = {key: {*record.parents, record.transcript} - {key} for key, record in records.items()}
    below, above = set(doomed), set(doomed)
    while more := {key for key in parents.keys() - below if parents[key] & below}:
        below |= more
    while more := {parent for key in above for parent in parents.get(key, ())} - above:
        above |= more
    forks, ancestors = ([records[key].id for key in sorted(keys - doomed) if key in records] for keys in (below, above))
    return Relatives(forks, ancestors)


def erase(store: Store, sessions: Collection[str]) -> Relatives:
    """By exact ids. Safe to repeat, and a run that was cut short is finished by the next."""
    relatives, doomed = relatives_of(store, sessions), set(map(key_of, sessions))
    records = {key_of(record.id): record for record in store.sessions.with_relatives(sessions)}
    going = [record for key, record in records.items() if key in doomed]
    written_to = doomed.union(*({record.transcript, *record.shared} for record in going))
    grandparents = {parent for record in going for parent in record.parents}

    def orphaned(record: SessionRecord) -> SessionRecord:
        parents = tuple(sorted({*record.parents, *grandparents} - {key_of(record.id)}))
        return record._replace(parents=parents, shared=tuple(name for name in record.shared if name not in doomed))

    for key, record in records.items():
        if key not in doomed and record.transcript != key and record.transcript in written_to:
            record = claim(store, register(store, record), _refs_needed_by(store, record))
        if key not in doomed and doomed.intersection(record.parents):
            store.sessions.update(record, orphaned)
    for name in written_to - doomed:
        _keep_only(store, name, _refs_needed_by(store, records[name]) if name in records else set())
    for session in sessions:
        store.discard(session)
    return relatives


# Version 1 had a fork write to its parent's transcript, and did not record whose each part was.


def _refs_needed_by(store: Store, record: SessionRecord) -> set[str]:
    plans = filter(None, map(store.sessions.plan, record.plans))
    refs = {ref for plan in plans for ref in refs_of(plan)}
    return refs.union(*(refs_in_file(Path(file)) for file in record.files))


def _keep_only(store: Store, name: str, refs: set[str]) -> None:
    """At every moment, each of `refs` is in one transcript or the other."""
    spare, kept = f"{name}-spare", reach(store, refs)
    store.archive.copy(name, spare, kept)
    store.archive.erase(name)
    store.summaries.erase(name)
    store.archive.copy(spare, name, kept)
    store.archive.erase(spare)
