"""Picks up where earlier cuts left off: their output in a history, and their plans in the store."""

from collections.abc import Callable, Iterable
from copy import copy
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from better_compact.core.history import NOTICE_TOPIC, RECORD_OPENING, History, Item, Kind, Part
from better_compact.core.ladder.stages import listing_line
from better_compact.core.ladder.stubs import STUB_LINE
from better_compact.core.plan import Plan
from better_compact.core.text import REF, ref_of, to_bytes
from better_compact.errors import BetterCompactError, InvalidInput
from better_compact.formats import Format
from better_compact.store import SessionRecord, Store, key_of
from better_compact.store.lineage import claim, receipt, refs_held_by, refs_of, register

# Knows our own output when a history holds it: a file that was compacted, or messages that a framework stored.
#
# A list of messages has nowhere to mark a record, and its wording proves nothing, since a person can paste it. So the
# archive holds a receipt for the exact text of each. A stub is ours if the archive holds its call with its result.


def receipts(plan: Plan) -> list[str]:
    return [receipt("notice", plan.notice), *(receipt("record", fold.text) for fold in plan.folds)]


def knowing_own_notes(format: Format, store: Store) -> Format:
    def recognized(part: Part) -> Part:
        if part.kind is Kind.PROMPT and part.text.startswith(RECORD_OPENING):
            for name, kind, topic in (("record", Kind.RECORD, ""), ("notice", Kind.REMINDER, NOTICE_TOPIC)):
                proof = receipt(name, part.text)
                if _archived(store, ref_of(to_bytes(proof))) == proof:
                    return structs.replace(part, kind=kind, name=topic, hashed_as=Kind.PROMPT)
        return part

    return with_parts(format, recognized)


def with_parts(format: Format, adjust: Callable[[Part], Part]) -> Format:
    """The same format, but for what `adjust` makes of each part that it finds."""
    adjusted = copy(format)
    adjusted.parts = lambda message: list(map(adjust, format.parts(message)))  # type: ignore[method-assign]
    return adjusted


class _WholeCall(Item, frozen=True):
    """Its result's text holds the call too."""

    @property
    def content(self) -> str:
        return self.body.text


class Originals:
    """Gives an item as it was before it became a stub, so that no ref ever leads to a stub. Else the item itself."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._known: dict[Item, Item] = {}

    def __call__(self, item: Item) -> Item:
        if item not in self._known:
            self._known[item] = self._restored(item) or item
        return self._known[item]

    def _restored(self, item: Item) -> Item | None:
        refs = STUB_LINE.findall(item.body.text) if "[archived: " in item.body.text else ()
        if len(refs) != 1 or (text := _archived(self._store, refs[0])) is None:
            return None
        if item.result is None:
            is_bare = item.kind is not Kind.PROMPT and STUB_LINE.fullmatch(item.part.text.partition("\n")[0])
            was_stubbed = is_bare and item.part.tokens < 150
            return structs.replace(item, part=structs.replace(item.part, text=text)) if was_stubbed else None
        original = structs.replace(item, result=structs.replace(item.result, text=text))
        if _archived(self._store, original.ref) is not None:
            return original
        # The first release left arguments out of a call, and its stub names the whole of it.
        if "left out " in item.body.text.partition("\n")[0] and text.startswith(f"{item.part.name}\n"):
            return _WholeCall(item.part, item.place, item.step, item.interpret, original.result, item.result_place)
        return None


def _archived(store: Store, ref: str) -> str | None:
    try:
        content = store.archive.fetch(ref)
    except BetterCompactError:
        return None
    return content if isinstance(content, str) else None


# Finds the stored plan that fits a history, across restarts, forks and wound-back conversations.


def _quotes_only(plan: Plan, history: History) -> bool:
    """A notice can quote what its own session pinned, which this one may never have seen."""
    refs = set(REF.findall(plan.notice)).difference(refs_of(plan))
    if refs:
        refs.difference_update(ref for item in history.items for ref in (item.ref, item.body.ref))
    return all(any(ref in item.content for item in history.items) for ref in refs)


def list_archived(store: Store, session: str, history: History) -> str:
    """The ref of a list of a history that is archived whole. A fork that holds it inherits all of that."""
    items = map(Originals(store), (item for item in history.items if item.kind is not Kind.SYSTEM and item.content))
    listing = "\n".join(dict.fromkeys(map(listing_line, items)))
    store.archive.add(key_of(session), (), [listing])
    return ref_of(to_bytes(listing))


class StoredPlans:
    def __init__(self, store: Store, session: str, format: str, project: str | None, source: str) -> None:
        self._store = store
        self._format = format
        self._loaded: dict[str, Plan | None] = {}
        self.record = self._blank = SessionRecord(session, key_of(session), project or str(Path.cwd()), source)
        self.plan: Plan | None = None
        """The plan in force."""
        self._length: int | None = None
        """Of the history at the last request."""
        self._transcript_stamp = ""

    def refresh(self, history: History, window: int) -> bool:
        """Settle on a plan for `history`. True if the one that was in force no longer fits."""
        is_first, is_rewritten = self._length is None, len(history.items) < (self._length or 0)
        if is_first and self._store.sessions.get(self.record.id) is None:
            self._inherit(history, window)
        if is_first or is_rewritten:
            self.adopt(history)
        self._length = len(history.items)
        stored = self._store.sessions.get(self.record.id)
        # Another process may have planned since.
        self.record = stored or self._blank
        if self._loaded and self._transcript_stamp != self._store.archive.stamp(self.record.transcript):
            self._loaded = {}
        self._loaded = {
            name: self._loaded[name] if name in self._loaded else self._load(name) for name in self.record.plans
        }
        active = self._loaded.get(self.record.active)
        if active and active.fits(history):
            self.plan = active
            return False
        fitting = {name: plan for name, plan in self._loaded.items() if plan and plan.fits(history)}
        name = max(fitting, key=lambda name: fitting[name].stop, default="")
        self.plan = fitting.get(name)
        if name == self.record.active:
            return False
        self.update(lambda record: record._replace(active=name))
        return True

    def pin(self, name: str, *, keep: bool) -> tuple[str, ...]:
        if not (name := name.strip()):
            raise InvalidInput("Name what to pin: a ref, or a file.")
        if keep and name.startswith("bc:"):
            self._store.archive.fetch(name)
        elif not keep and name not in (self._store.sessions.get(self.record.id) or self.record).pins:
            raise InvalidInput(f"{name!r} is not pinned.")
        added = [name] if keep else []
        self.update(lambda record: record._replace(pins=(*(pin for pin in record.pins if pin != name), *added)))
        return self.record.pins

    def peek(self, history: History) -> Plan | None:
        """The plan that the next request would replay, found without changing anything."""
        sessions = self._store.sessions
        if record := sessions.get(self.record.id):
            plans = [plan for name in (record.active, *record.plans) if name and (plan := sessions.plan(name))]
        else:
            plans = sorted(sessions.plans_for(history.digests()), key=lambda plan: (-plan.stop, -plan.tokens_saved))
        return next((plan for plan in plans if plan.fits(history)), None)

    def adopt(self, history: History) -> None:
        """Bring into the session's own transcript what it holds refs to. Most have none, and nothing is written."""
        refs, stored = refs_held_by(self._store, history), self._store.sessions.get(self.record.id)
        if refs or (stored and not stored.is_whole):
            self._own(history, refs)

    def register(self, history: History) -> None:
        """Must have returned before anything is archived, so that a write that fails leaves nothing unowned."""
        self._own(history, refs_held_by(self._store, history))

    def update(self, change: Callable[[SessionRecord], SessionRecord], plan: Plan | None = None) -> None:
        self.record = self._store.sessions.update(self._blank, change, plan)

    def keep(self, plan: Plan) -> None:
        self.update(lambda record: record, plan)
        self._loaded[self.record.active] = self.plan = plan
        self._transcript_stamp = self._store.archive.stamp(self.record.transcript)

    def _inherit(self, history: History, window: int) -> None:
        if self._store.sessions.last_request(self.record.id):
            return
        plans = self._store.sessions.plans_for(history.digests())
        fitting = [
            plan for plan in plans if plan.window == window and plan.fits(history) and _quotes_only(plan, history)
        ]
        parents = max(fitting, key=lambda plan: (plan.stop, plan.tokens_saved), default=None)
        if parents and self._is_usable(parents, parents.transcript_name):
            self.update(lambda record: record._replace(parents=(parents.transcript_name,)))
            self._archive_under(parents, history)
            # The notice stays as it is, for the cache's sake, though it may name the parent's transcript.
            self.keep(replace(parents, transcript=self._store.archive.location(self.record.transcript)))

    def _own(self, history: History, refs: Iterable[str]) -> None:
        was_shared = (self._store.sessions.get(self.record.id) or self._blank).transcript != key_of(self.record.id)
        self.record = register(self._store, self._blank)
        if was_shared and (plan := self.peek(history)):
            self._archive_under(plan, history)
        self.record = claim(self._store, self.record, refs)
        if not self.record.is_whole:
            self.update(lambda record: record._replace(is_whole=True))

    def _archive_under(self, plan: Plan, history: History) -> None:
        """From the session's own history, but for the lists that the plan names."""
        items = (item for item in history.items[: plan.stop] if item.kind is not Kind.SYSTEM)
        self._store.archive.add(self.record.transcript, map(Originals(self._store), items), receipts(plan))
        self.record = claim(self._store, self.record, refs_of(plan))

    def _load(self, name: str) -> Plan | None:
        self._transcript_stamp = self._store.archive.stamp(self.record.transcript)
        plan = self._store.sessions.plan(name)
        return plan if plan and self._is_usable(plan, self.record.transcript) else None

    def _is_usable(self, plan: Plan, transcript: str) -> bool:
        """A plan whose archive has been erased or damaged would hand out dead refs."""
        return plan.format == self._format and self._store.archive.holds_all(transcript, refs_of(plan))
