"""Follows refs from one to the next within a scope, and copies what they lead to into a session's own transcript."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

from better_compact.core import markup
from better_compact.core.history import History
from better_compact.core.plan import Plan
from better_compact.core.refs import LENGTH, PREFIX, WHOLE_REF, listed_in
from better_compact.errors import BetterCompactError, StoreError
from better_compact.store import Scope, SessionRecord, Store, key_of
from better_compact.store.disk import zstd

_REF_BYTES = re.compile(WHOLE_REF.pattern.encode())
_CHUNK = 1 << 22


def refs_of(plan: Plan) -> list[str]:
    refs = (*(edit.ref for edit in plan.edits), *(fold.ref for fold in plan.folds), plan.removed_ref)
    return list(filter(None, refs))


def refs_shown_in(history: History) -> set[str]:
    """Those that an earlier compaction seems to have left in a history. It goes by their look, and grants nothing."""
    notes = [item.part.text for item in history.items if item.step is None and markup.RECORD_OPENING in item.part.text]
    if not notes:
        return set()
    return set[str]().union(
        *map(WHOLE_REF.findall, notes), *(markup.stub_refs(item.body.text) for item in history.items)
    )


def refs_in_file(path: Path) -> set[str]:
    """All that looks like one, whatever the file's type. Empty if there is no such file."""
    refs, overlap = set[bytes](), b""
    try:
        if path.is_file():
            with zstd.open(path) if path.suffix == ".zst" else path.open("rb") as file:
                while chunk := file.read(_CHUNK):
                    refs.update(_REF_BYTES.findall(overlap + chunk))
                    overlap = chunk[-LENGTH:]
    except (OSError, EOFError, zstd.ZstdError) as error:
        raise StoreError(
            f"Cannot read {path} to see whether it needs an archive ({error}). Nothing was removed. "
            "Make it readable, or move it away."
        ) from error
    return {ref.decode() for ref in refs}


def refs_within(text: str) -> list[str]:
    """Those that archived text leads on to."""
    if PREFIX not in text:
        return []
    if text.startswith(markup.RECORD_OPENING):
        return WHOLE_REF.findall(text)
    listed = list(listed_in(text)) if text.startswith(PREFIX) else []
    return [*listed, *markup.stub_refs(text), *markup.attachment_refs(text)]


def text_within(store: Store, ref: str, scope: Scope) -> str | None:
    """None for a picture, and for what cannot be had from the scope."""
    try:
        content = store.archive.fetch(ref, scope)
    except BetterCompactError:
        return None
    return content if isinstance(content, str) else None


def reach(store: Store, refs: Iterable[str], scope: Scope) -> set[str]:
    """These refs and all that they lead to through the scope, dead ones too."""
    found = set(refs)
    waiting = list(found)
    while waiting:
        more = set(refs_within(text_within(store, waiting.pop(), scope) or "")) - found
        found |= more
        waiting += more
    return found


def locate(store: Store, refs: Iterable[str], scope: Scope, own: str) -> dict[str, str]:
    """All that these refs lead to in the scope and that `own` lacks, each with a transcript that holds it."""
    missing = {}
    for ref, names in store.archive.holders_of(reach(store, refs, scope)).items():
        if own not in names and (allowed := names if scope is None else names.intersection(scope)):
            missing[ref] = allowed
    located: dict[str, str] = {}
    while missing:
        # A parent has them all, so it is taken before a relative that has a few.
        counts = Counter(name for names in missing.values() for name in names)
        source = max(sorted(counts), key=counts.__getitem__)
        located |= {ref: source for ref, names in missing.items() if source in names}
        missing = {ref: names for ref, names in missing.items() if source not in names}
    return located


def register(store: Store, first: SessionRecord) -> SessionRecord:
    """Store the session's record, and part it from a transcript that version 1 had it share."""
    own, stored = key_of(first.id), store.sessions.get(first.id)
    if stored and stored.transcript == own and first.source in ("", *stored.files):
        return stored
    if stored and stored.transcript != own:
        plans = filter(None, map(store.sessions.plan, stored.plans))
        refs = [ref for plan in plans for ref in refs_of(plan)]
        store.archive.copy(stored.transcript, own, reach(store, refs, [stored.transcript]))

    def settled(record: SessionRecord) -> SessionRecord:
        shared = {*record.shared, record.transcript} - {own}
        parents = tuple(sorted({*record.parents, *shared}))
        record = record.held_by(first.source) if first.source else record
        return record._replace(transcript=own, parents=parents, shared=tuple(sorted(shared)))

    return store.sessions.update(first, settled)


def claim(store: Store, record: SessionRecord, located: Mapping[str, str]) -> SessionRecord:
    """Copy what `locate` found into a registered session's transcript, and record where it came from."""
    sources = set(located.values())
    if not sources.issubset(record.parents):
        record = store.sessions.update(record, lambda r: r._replace(parents=tuple(sorted({*r.parents, *sources}))))
    for source in sorted(sources):
        store.archive.copy(source, record.transcript, {ref for ref, name in located.items() if name == source})
    return record


def take_over_old_default(store: Store, session: str, project: str) -> None:
    """Version 2 had one session in each folder for both the id "default" and no id. The first of them used gets it."""
    old = store.sessions.get(f"default:{project}")
    if not (old and old.is_trunk_guessed):
        return
    if old.pins:
        first = SessionRecord(session, key_of(session), project)
        store.sessions.update(first, lambda r: r._replace(pins=tuple(dict.fromkeys((*old.pins, *r.pins)))))
    store.sessions.update(old, lambda r: r._replace(trunk=session, is_trunk_guessed=False))
