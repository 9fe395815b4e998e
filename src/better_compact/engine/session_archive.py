"""The archive as one session sees it. The engine reads archived content through nothing else."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from copy import copy

from msgspec import structs

from better_compact.core import markup
from better_compact.core.history import History, Item, Kind, Part
from better_compact.core.ladder.folding import listing_line
from better_compact.core.plan import Plan
from better_compact.core.refs import ref_of
from better_compact.core.text import to_bytes
from better_compact.errors import StoreError
from better_compact.formats import Format, apply_patches
from better_compact.formats.conversation import Conversation
from better_compact.store import SessionRecord, Store, descent, key_of
from better_compact.store.descent import receipt
from better_compact.store.lineage import claim, text_within


class _WholeCall(Item, frozen=True):
    """Its result's text holds the call too."""

    @property
    def content(self) -> str:
        return self.body.text


class Originals:
    """Gives an item as it was before it became a stub, so that no ref ever leads to a stub. Else the item itself."""

    def __init__(self, text: Callable[[str], str | None], has_call: Callable[[str, str], bool] | None = None) -> None:
        """`text` reads a ref of the item's own session. `has_call` takes the refs of a call and of its result."""
        self._text = text
        self._has_call = has_call or (lambda call, _: text(call) is not None)
        self._known: dict[Item, Item] = {}

    def __call__(self, item: Item) -> Item:
        if markup.STUB_OPENING not in item.body.text:
            return item
        if item not in self._known:
            self._known[item] = self._restored(item) or item
        return self._known[item]

    def _restored(self, item: Item) -> Item | None:
        # Look-alikes before our line are escaped, so the first is ours.
        refs = markup.stub_refs(item.body.text)
        if not refs or (text := self._text(refs[0])) is None:
            return None
        if item.result is None:
            is_bare = item.kind is not Kind.PROMPT and markup.starts_with_stub(item.part.text)
            was_stubbed = is_bare and item.part.tokens < 150
            return structs.replace(item, part=structs.replace(item.part, text=text)) if was_stubbed else None
        original = structs.replace(item, result=structs.replace(item.result, text=text))
        if self._has_call(original.ref, refs[0]):
            return original
        # The first release left arguments out of a call, and its stub names the whole of it.
        if "left out " in item.body.text.partition("\n")[0] and text.startswith(f"{item.part.name}\n"):
            return _WholeCall(item.part, item.place, item.step, item.interpret, original.result, item.result_place)
        return None


class SessionArchive:
    """The session's own transcript, and what its history has been proven to inherit until that is copied in."""

    def __init__(self, store: Store, session: str, conversation: Conversation) -> None:
        self.transcript = key_of(session)
        self.conversation = conversation
        self._store, self._session, self._plain_format = store, session, conversation.format
        self._inherited: dict[str, str] = {}
        """Each ref, with the transcript that holds it."""
        self._may_have_new_notes = True
        self._recognizes_notes = False
        self.original = Originals(self.text, self._has_call)

    def recognize_own_notes(self) -> None:
        """Know our records where a caller hands them back among its messages.

        Their wording proves nothing, since a person can paste it. The archive holds a receipt for the text of each.
        """
        self.conversation.format = with_parts(self.conversation.format, self._recognized)
        self._recognizes_notes = True
        if self.conversation.messages:
            self._reread_notes()

    def catch_up(self) -> None:
        """Before the history is planned for. It writes nothing, and tries again later if the store is away."""
        if self._may_have_new_notes:
            with suppress(StoreError):
                if self.trace(self.conversation.history):
                    self._reread_notes()
                self._may_have_new_notes = False

    def trace(self, history: History) -> bool:
        """Find what the history inherits, and say whether there is anything."""
        self._inherited = descent.inheritance(self._store, self._session, history)
        self.original = Originals(self.text, self._has_call)
        return bool(self._inherited)

    def take_inheritance(self, record: SessionRecord, history: History) -> SessionRecord:
        """Copy what was traced into the transcript of a session that is registered."""
        if self._inherited:
            record = claim(self._store, record, self._inherited)
            # Some notes have no receipt, and a fork of this session must find it once the parent is erased.
            marked = (receipt("record", note) for note in descent.marked_notes(history).values())
            self._store.archive.add(self.transcript, (), marked)
            self._inherited = {}
        return record

    def text(self, ref: str) -> str | None:
        """None for a ref that is not the session's, or is a picture's."""
        return text_within(self._store, ref, [self._inherited.get(ref, self.transcript)])

    def _has_call(self, call: str, result: str) -> bool:
        """A result brings its call when it is copied in, so a cut must already name that call by its own ref."""
        return text_within(self._store, call, [self._inherited.get(result, self.transcript)]) is not None

    def originals(self, items: Iterable[Item]) -> list[Item]:
        """Instructions are never archived."""
        return [self.original(item) for item in items if item.kind is not Kind.SYSTEM]

    def receipts(self, plan: Plan) -> list[str]:
        """What must be archived with a plan, so that its output is known for ours and can prove where it came from."""
        if not self._store.keeps_content:
            return []
        conversation = self.conversation
        receipts = [receipt("notice", plan.notice), *(receipt("record", fold.text) for fold in plan.folds)]
        # A host's format marks the notice as ours, and reading a large file's output back would take time.
        if conversation.format.is_wire or not descent.names_a_transcript(plan.notice):
            output = apply_patches(conversation.messages, conversation.patches(plan))
            receipts += descent.history_receipts(Conversation(self._plain_format, output).history, plan.notice)
        return [*receipts, descent.KEEPS_HISTORY_RECEIPTS]

    def _reread_notes(self) -> None:
        if self._recognizes_notes:
            items = self.conversation.history.items
            notes = (
                item for item in items if item.kind is Kind.PROMPT and self._recognized(item.part) is not item.part
            )
            self.conversation.reread({item.place.message for item in notes})

    def _recognized(self, part: Part) -> Part:
        if part.kind is Kind.RESULT or markup.RECORD_OPENING not in part.text:
            return part
        self._may_have_new_notes = True
        if part.kind is Kind.PROMPT and part.text.startswith(markup.RECORD_OPENING):
            for name, kind, topic in (("record", Kind.RECORD, ""), ("notice", Kind.REMINDER, markup.NOTICE_TOPIC)):
                proof = receipt(name, part.text)
                if self.text(ref_of(to_bytes(proof))) == proof:
                    return structs.replace(part, kind=kind, name=topic)
        return part


def with_parts(format: Format, adjust: Callable[[Part], Part]) -> Format:
    """The same format, but for what `adjust` makes of each part that it finds."""
    adjusted = copy(format)
    adjusted.parts = lambda message: list(map(adjust, format.parts(message)))  # type: ignore[method-assign]
    return adjusted


def list_archived(store: Store, session: str, conversation: Conversation) -> str:
    """The ref of a list of a history that is archived whole. A fork that holds it inherits all of that."""
    archive = SessionArchive(store, session, conversation)
    items = archive.originals(item for item in conversation.history.items if item.content)
    listing = "\n".join(dict.fromkeys(map(listing_line, items)))
    store.archive.add(archive.transcript, (), [listing])
    return ref_of(to_bytes(listing))
