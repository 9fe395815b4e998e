"""Native messages together with the history that they form, and the patches that lay a plan over them."""

from collections.abc import Collection, Mapping, Sequence
from itertools import compress, count
from operator import is_not
from typing import Any

from better_compact.core.assembly import Assembler
from better_compact.core.history import Item, Part
from better_compact.core.layout import REMOVE, Answer, Extra, Joined, Layout, Note, lay_out
from better_compact.core.plan import Plan
from better_compact.core.role_order import alternate_roles, lead_replies
from better_compact.core.rules import Rule
from better_compact.errors import InvalidInput
from better_compact.formats import Format, Message, Patches
from better_compact.formats.models import rules_of

MAX_NESTING = 100
_SCALARS = frozenset({str, int, float, bool, type(None)})


class Conversation:
    """Follows a growing list of messages, and reads each one once."""

    def __init__(self, format: Format, messages: Sequence[Message] = ()) -> None:
        """Takes `messages` as they are, so the caller must not change them afterwards."""
        self.format = format
        self._rules = format.rules
        self.messages: list[Message] = []
        self._parts: list[Sequence[Part]] = []
        self._sent_at: list[float] = []
        self._offers: tuple[Plan | None, Mapping[int, str]] = None, {}
        self._assembler = self._new_assembler()
        self._layout: tuple[Plan | None, Layout] | None = None
        self._patches: Patches | None = None
        self.reuses_patches = False
        """For a caller that never changes patches: it gets the same object for as long as they hold."""
        self.history = self._assembler.history()
        self.update(messages, owned=True)

    def update(self, messages: Sequence[Any], *, owned: bool = False) -> None:
        """Catch up with the whole history. Unless `owned`, keep copies, so that an edit in place is noticed."""
        known = self.messages
        changed = [at for at in compress(count(), map(is_not, messages, known)) if messages[at] != known[at]]
        # A format may adjust a patch to the message that follows it.
        if self._patches and min([*changed, len(known)]) <= max(self._patches) + 1:
            self._patches = None
        fresh = {
            at: read_message(self.format, at, messages[at], owned=owned)
            for at in [*changed, *range(len(known), len(messages))]
        }
        rebuild = len(messages) < len(known) or any(
            _identity(fresh[at][1]) != _identity(self._parts[at]) for at in changed
        )

        del known[len(messages) :], self._parts[len(messages) :]
        assembled = 0 if rebuild else len(known)
        for at, (message, parts) in fresh.items():
            known[at : at + 1] = [message]
            self._parts[at : at + 1] = [parts]
        if rebuild:
            self._assembler = self._new_assembler()
        for parts in self._parts[assembled:]:
            self._assembler.add(parts)
        if rebuild:
            self._layout, self._offers = None, (None, {})
        self._take_history()

    def address(self, model: str | None, learned: Rule = Rule.NONE) -> None:
        """Follow the rules of the model that the next request goes to, and those `learned` from its refusals."""
        rules = (self.format.rules | rules_of(model) if model else self._rules) | learned
        if rules != self._rules:
            self._rules = rules
            self._reassemble()

    def reread(self, indexes: Collection[int]) -> None:
        """For messages that have not changed, where the format has learned more of them."""
        for at in indexes:
            self._parts[at] = self.format.parts(self.messages[at])
        if indexes:
            self._reassemble()

    def note_request(self, now: float) -> None:
        """Messages that do not say when they were written are dated by the first request that carries them."""
        del self._sent_at[len(self.messages) :]
        self._sent_at += [now] * (len(self.messages) - len(self._sent_at))

    def time_of(self, item: Item) -> float | None:
        at = item.place.message
        return self.format.time_of(self.messages[at]) or (self._sent_at[at] if at < len(self._sent_at) else None)

    def _reassemble(self) -> None:
        self._assembler, self._layout = self._new_assembler(), None
        for parts in self._parts:
            self._assembler.add(parts)
        self._take_history()

    def _take_history(self) -> None:
        flaws, self.history = self.history.flaws, self._assembler.history()
        if flaws != self.history.flaws or (self._layout and self._layout[1].hangs_on_the_end):
            self._layout = None

    def offer(self, plan: Plan | None, offers: Mapping[int, str]) -> None:
        """Notes that follow these messages, for as long as `plan` is the one applied."""
        if offers != self.offers(plan):
            self._offers, self._layout = (plan, offers), None

    def offers(self, plan: Plan | None) -> Mapping[int, str]:
        return self._offers[1] if plan is self._offers[0] else {}

    def patches(self, plan: Plan | None) -> Patches:
        """What to change so that the messages follow `plan` and form a valid request."""
        if self._layout is None or self._layout[0] is not plan:
            self._layout, self._patches = (plan, self._lay_out(plan)), None
        if self._patches is None:
            self._patches = self._patches_for(self._layout[1])
        if self.reuses_patches:
            return self._patches
        return {
            at: [each if each is self.messages[at] else _copy_of(each) for each in patch] if patch else []
            for at, patch in self._patches.items()
        }

    def _patches_for(self, layout: Layout) -> Patches:
        patches: Patches = {}
        for at, changes in layout.changes.items():
            parts = self._parts[at]
            if len(changes) == len(parts) and all(change.remove for change in changes.values()):
                patches[at] = []
            else:
                patches[at] = [self.format.rewrite(self.messages[at], [(parts[n], c) for n, c in changes.items()])]
        taken = {at: patches.get(at, [self.messages[at]])[0] for at in layout.taken}
        patches.update((at, []) for at in taken)
        for at in layout.before.keys() | layout.after.keys():
            before, after = (
                [self._inserted(extra, at, taken) for extra in side.get(at, ())]
                for side in (layout.before, layout.after)
            )
            if before or after:
                patches[at] = [*before, *patches.get(at, [self.messages[at]]), *after]
        if patches:
            self.format.finish(self.messages, patches)
        return patches

    def repeated(self, plan: Plan | None, stop: int, question: str) -> Patches:
        """What to change so that the request which held the messages before `stop` goes out again, with a question."""
        # A message that must lead a reply cannot be followed by the question.
        while stop > 1 and any(part.leads_reply for part in self._parts[stop - 1]):
            stop -= 1
        patches = {**self.patches(plan), **{at: [] for at in range(stop, len(self.messages))}}
        # The cache markers of the newer messages go back to where the last request had them.
        self.format.finish(self.messages, patches)
        patches[stop] = [self.format.note(Note(question), self.messages[stop])]
        return patches

    @property
    def takes_a_question(self) -> bool:
        """Whether a user's message may follow the end of a request."""
        return Rule.ROLES_ALTERNATE not in self._rules

    def _lay_out(self, plan: Plan | None) -> Layout:
        history = self.history
        layout = lay_out(history, plan)
        for at, text in self.offers(plan).items():
            layout.after[at].append(Note(text))
        if plan or any(history.flaws):
            if Rule.ROLES_ALTERNATE in self._rules:
                alternate_roles(layout, history, can_join=self.format.is_wire)
            if any(item.part.leads_reply for item in history.items):
                lead_replies(layout, history)
        return layout

    def _inserted(self, extra: Extra, beside: int, taken: Mapping[int, Message]) -> Message:
        if isinstance(extra, Note):
            return self.format.note(extra, self.messages[beside])
        if isinstance(extra, Answer):
            return self.format.answer(extra, self.messages[extra.call.message])
        if isinstance(extra, Joined):
            pieces = (self._inserted(p, beside, taken) if isinstance(p, Note) else taken[p] for p in extra.pieces)
            return self.format.join(list(pieces))
        at, kept = extra.place
        changes = [(part, extra.change if n == kept else REMOVE) for n, part in enumerate(self._parts[at])]
        return self.format.rewrite(self.messages[at], changes)

    def _new_assembler(self) -> Assembler:
        return Assembler(self.format.interpret, self._rules, joins_replies=self.format.joins_replies)


def read_message(format: Format, at: int, message: Any, *, owned: bool) -> tuple[Message, Sequence[Part]]:
    """The message, copied unless `owned`, and its parts. Raises InvalidInput."""
    try:
        message = message if owned else _plain_copy(message, MAX_NESTING)
        return message, format.parts(message)
    except RecursionError:
        raise InvalidInput(f"Message {at} nests deeper than {MAX_NESTING} levels. Flatten it.") from None
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise InvalidInput(
            f"Message {at} is not in the {format.name} format ({cause}). Correct it, or name another format."
        ) from error


def _identity(parts: Sequence[Part]) -> list[tuple[object, ...]]:
    return [(part.kind, part.content, part.call_id, part.failed, part.pinned, part.typed) for part in parts]


def _copy_of(value: Any) -> Any:
    if type(value) is dict:
        return {key: inner if type(inner) is str else _copy_of(inner) for key, inner in value.items()}
    return list(map(_copy_of, value)) if type(value) is list else value


def _plain_copy(value: Any, depth: int) -> Any:
    """Copy the containers and share the strings, which then compare equal at no cost."""
    if depth < 0:
        raise RecursionError
    if isinstance(value, dict):
        return {k: v if type(v) in _SCALARS else _plain_copy(v, depth - 1) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [_plain_copy(inner, depth - 1) for inner in value]
    if hasattr(value, "model_dump"):
        # Plain loops on the official SDKs append the reply objects themselves.
        return value.model_dump(mode="json", by_alias=True, exclude_unset=True)
    return value
