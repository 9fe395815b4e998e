"""Proves which session a compacted history came from, and finds what it inherits from there.

Text proves nothing, since anybody can type, print or echo a ref or a record. There are two proofs:

- The host's own structure marks a note as ours, and that note names a transcript or has a receipt in one.
- The history opens exactly as one that a cut put out, from its first message to the model's first after the notice.

A history inherits only what its proven part leads to, and only from the transcript that the proof lies in.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from hashlib import blake2b
from typing import NamedTuple

from msgspec import structs

from better_compact.core import markup
from better_compact.core.history import History, Item, Kind
from better_compact.core.refs import PREFIX, WHOLE_REF, ref_of
from better_compact.core.text import to_bytes
from better_compact.store import EVERYWHERE, Scope, Store, key_of
from better_compact.store.lineage import locate, text_within

RECEIPT_OPENING = "Better Compact wrote "
KEEPS_HISTORY_RECEIPTS = f"{RECEIPT_OPENING}a receipt for each history that needs one"
"""Every cut archives this line. A transcript without it was cut only by releases that wrote no such receipts."""

_NAMES_A_TRANSCRIPT = re.compile(
    rf"^{re.escape(markup.RECORD_OPENING)}.* transcript: .*[/\\]([\w-]+-[0-9a-f]{{12}})\.txt", re.MULTILINE
)
_SAID = (Kind.PROMPT, Kind.SPEECH, Kind.CALL)


class _Link(NamedTuple):
    parents: Scope
    refs: set[str]


class _Opening(NamedTuple):
    """A history up to and including one of its items."""

    stop: int
    receipt: str


def receipt(kind: str, text: str) -> str:
    """It is archived for a "notice", a "record" or a "history" of ours, since messages have nowhere to mark one."""
    return f"{RECEIPT_OPENING}{kind} {_ref(text).removeprefix(PREFIX)}"


def history_receipts(output: History, notice: str) -> list[str]:
    """For the history that a cut puts out. It takes one more for each result in the tail that was shortened."""
    start = max(
        (index for index, item in enumerate(output.items) if is_note(item) and notice in item.part.text), default=0
    )
    receipts, openings = list[str](), [opening for opening in _openings(output) if opening.stop > start]
    for opening in openings:
        item = output.items[opening.stop - 1]
        is_first_of_the_model = item.step is not None and not receipts
        if is_first_of_the_model or (receipts and markup.stub_refs(item.body.text)):
            receipts.append(opening.receipt)
    return receipts or [opening.receipt for opening in openings[-1:]]


def names_a_transcript(notice: str) -> bool:
    return _NAMES_A_TRANSCRIPT.match(notice) is not None


def is_note(item: Item) -> bool:
    """Whether it looks like a note of ours, or holds one."""
    return item.step is None and markup.RECORD_OPENING in item.part.text


def marked_notes(history: History) -> dict[int, str]:
    """The texts that the host's structure says we wrote, by the index of their item."""
    texts = (item.part.text if item.part.is_ours else item.part.our_share for item in history.items)
    return {index: text for index, text in enumerate(texts) if text}


def inheritance(store: Store, session: str, history: History) -> dict[str, str]:
    """The refs that a history has a right to and its session lacks, each with a transcript that holds it."""
    notes = [item.part.text for item in history.items if is_note(item)] if store.keeps_content else []
    if not notes:
        return {}
    own = key_of(session)
    link = _link_by_marks(store, session, history) or _link_by_opening(store, history)
    if link is None or (link.parents is not EVERYWHERE and own in link.parents):
        return {}
    # The receipts let the heir know these notes for ours. They lead to nothing else.
    return locate(store, link.refs.union(*map(_receipts_of, notes)), link.parents, own)


def _link_by_marks(store: Store, session: str, history: History) -> _Link | None:
    notes, parents, stop = marked_notes(history), set[str](), 0
    if not notes:
        return None
    record = store.sessions.get(session)
    holders = store.archive.holders_of((ref for note in notes.values() for ref in _receipts_of(note)), as_lists=True)
    for index, note in notes.items():
        named = _transcript_named_in(note)
        # A notice with no ref and no path reads the same in every session.
        if named or WHOLE_REF.search(note.partition("\n")[0]):
            found = set(named).union(*(holders.get(ref, ()) for ref in _receipts_of(note)))
            is_settled = record is not None and record.is_whole and record.transcript in found
            if found and not is_settled:
                parents, stop = parents | found, index + 1
    if not parents:
        return None
    scope = EVERYWHERE if _has_one_of_version_1(store, parents) else parents
    refs = _refs_in(item for item in history.items[:stop] if not is_note(item))
    refs.update(*(WHOLE_REF.findall(note) for index, note in notes.items() if index < stop))
    return _Link(scope, refs.union(*(_proven_stub(store, scope, item) for item in history.items[stop:])))


def _transcript_named_in(note: str) -> list[str]:
    """A notice names it in its first line. Where a host has joined the conversation in one text, ours comes last."""
    names = _NAMES_A_TRANSCRIPT.findall(note)
    return names[:1] if names_a_transcript(note) else names[-1:]


def _has_one_of_version_1(store: Store, transcripts: Collection[str]) -> bool:
    """That version left a file's refs in the transcript of each name that the file had, and recorded none of them."""
    return any(record.transcript in transcripts and not record.is_whole for record in store.sessions.all())


def _link_by_opening(store: Store, history: History) -> _Link | None:
    openings = list(_openings(history))
    holders = store.archive.holders_of((_ref(opening.receipt) for opening in openings), as_lists=True)
    for stop, proof in reversed(openings):
        if parents := holders.get(_ref(proof)):
            return _Link(parents, _refs_in(history.items[:stop]) | holders.keys())
    return _link_without_receipts(store, history.items[: openings[0].stop]) if openings else None


def _link_without_receipts(store: Store, items: Sequence[Item]) -> _Link | None:
    """For what an earlier release put out: one transcript must account for every item up to the notice."""
    said = [item for item in items if item.kind in _SAID or is_note(item)]
    refs = _refs_in(said)
    if all(map(is_note, said)):
        return None
    holders = store.archive.holders_of([*refs, _ref(KEEPS_HISTORY_RECEIPTS)])
    later = holders.pop(_ref(KEEPS_HISTORY_RECEIPTS), set())
    for parent in sorted(set[str]().union(*holders.values()) - later):
        if all(_accounts_for(store, parent, item) for item in said):
            return _Link({parent}, refs)
    return None


def _accounts_for(store: Store, transcript: str, item: Item) -> bool:
    stubbed = markup.stub_refs(item.body.text)[:1] if item.kind is Kind.SPEECH else []
    refs = [item.ref, *stubbed, *(_receipts_of(item.part.text) if is_note(item) else ())]
    is_held = any(text_within(store, ref, [transcript]) is not None for ref in refs)
    return is_held or bool(_proven_stub(store, [transcript], item))


def _proven_stub(store: Store, scope: Scope, item: Item) -> set[str]:
    """The refs of a stubbed call and its result, if the scope holds the two together."""
    for ref in markup.stub_refs(item.body.text)[:1]:
        if item.result and (text := text_within(store, ref, scope)) is not None:
            whole = structs.replace(item, result=structs.replace(item.result, text=text))
            if text_within(store, whole.ref, scope) is not None:
                return {ref, whole.ref}
    return set()


def _openings(history: History) -> Iterator[_Opening]:
    """Those that reach a notice or beyond. Instructions, reminders and reasoning come and go, and do not count."""
    digest, is_past_a_notice = blake2b(digest_size=16), False
    for stop, item in enumerate(history.items, 1):
        is_notice = is_note(item) and markup.NOTICE_OPENING in item.part.text
        # Other notes, such as an offer, may be added after the cut has been made.
        is_record = is_note(item) and bool(markup.record_refs(item.part.text))
        if is_notice or is_record or (item.kind in _SAID and not is_note(item)):
            digest.update(f"{item.step is None} {item.ref}\n".encode())
            is_past_a_notice |= is_notice
            if is_past_a_notice:
                yield _Opening(stop, receipt("history", digest.hexdigest()))


def _refs_in(items: Iterable[Item]) -> set[str]:
    refs = set[str]()
    for item in items:
        refs.update(WHOLE_REF.findall(item.part.text) if is_note(item) else markup.stub_refs(item.body.text))
    return refs


def _receipts_of(note: str) -> list[str]:
    return [_ref(receipt(kind, note)) for kind in ("notice", "record")]


def _ref(text: str) -> str:
    return ref_of(to_bytes(text))
