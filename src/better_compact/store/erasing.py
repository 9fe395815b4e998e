"""Erases one session from any store: all of it, and nothing of another."""

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from better_compact.store import SessionRecord, Store, key_of
from better_compact.store.ids import is_branch_of
from better_compact.store.lineage import claim, locate, reach, refs_in_file, refs_of, register


class Relatives(NamedTuple):
    """Sessions that are not erased, and keep a copy of some of what is."""

    forks: list[str]
    parents: list[str]


def conversations_of(store: Store, session: str) -> list[str]:
    """The ids that erasing `session` covers. Its own is last, and is there even if nothing is stored under it."""
    recorded = {record.id for record in store.sessions.with_branches(session)}
    never_cut = {id for id in store.bookmarks.sessions_starting(session) if is_branch_of(session, id)}
    return [*sorted((recorded | never_cut) - {session}), session]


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
    for session in sessions:
        # It raises for an id whose key is another session's, before anything of that one is touched.
        store.sessions.get(session)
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
            needed = locate(store, _refs_needed_by(store, record), [record.transcript], key)
            record = claim(store, register(store, record), needed)
        if key not in doomed and doomed.intersection(record.parents):
            store.sessions.update(record, orphaned)
    for name in written_to - doomed:
        _keep_only(store, name, _refs_needed_by(store, records[name]) if name in records else set())
    store.discard(*sessions)
    return relatives


def _refs_needed_by(store: Store, record: SessionRecord) -> set[str]:
    """Version 1 had a fork write to its parent's transcript, and did not record whose each part was."""
    plans = filter(None, map(store.sessions.plan, record.plans))
    refs = {ref for plan in plans for ref in refs_of(plan)}
    return refs.union(*(refs_in_file(Path(file)) for file in record.files))


def _keep_only(store: Store, name: str, refs: set[str]) -> None:
    """At every moment, each of `refs` is in one transcript or the other."""
    spare, kept = f"{name}-spare", reach(store, refs, [name, f"{name}-spare"])
    store.archive.copy(name, spare, kept)
    store.archive.erase(name)
    store.summaries.erase(name)
    store.archive.copy(spare, name, kept)
    store.archive.erase(spare)
