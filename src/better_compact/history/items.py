"""Items, steps and the history that they form."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from hashlib import blake2b
from typing import NamedTuple

from better_compact.history.actions import Action
from better_compact.history.lazy import lazy
from better_compact.history.parts import Kind, Part
from better_compact.history.text import ref_of, to_bytes

Interpreter = Callable[[Part, Part | None], Action]
"""Says what a call, with its result if any, did."""


class Place(NamedTuple):
    """A native message, and one of the parts that its format found in it."""

    message: int
    part: int


@dataclass(frozen=True, eq=False)
class Item:
    """One block of the conversation. A tool call and its result are one item."""

    part: Part
    place: Place
    step: int | None
    """The index of the first item of the model reply that this belongs to. None on the user's side."""
    interpret: Interpreter
    result: Part | None = None
    result_place: Place | None = None

    @lazy
    def kind(self) -> Kind:
        return self.part.kind

    @property
    def failed(self) -> bool:
        return self.result is not None and self.result.failed

    @property
    def body(self) -> Part:
        """The part whose text a stub replaces."""
        return self.result or self.part

    @lazy
    def action(self) -> Action:
        return self.interpret(self.part, self.result) if self.kind is Kind.CALL else Action()

    @lazy
    def tokens(self) -> int:
        return self.part.tokens + (self.result.tokens if self.result else 0)

    @property
    def content(self) -> str:
        """The whole item as plain text. It always ends with the content of `body`."""
        if self.result is None:
            return self.part.content
        return f"{self.part.content}\n--- {'error' if self.failed else 'result'} ---\n{self.result.content}"

    @lazy
    def ref(self) -> str:
        return ref_of(to_bytes(self.content)) if self.result else self.part.ref

    @lazy
    def fingerprint(self) -> bytes:
        """Content and position within a step, but no id or cache marker."""
        return f"{self.kind} {self.step} {self.ref}\n".encode()


class Flaws(NamedTuple):
    """What would make a provider refuse the history as it stands."""

    blanks: tuple[Place, ...] = ()
    orphans: tuple[int, ...] = ()
    """Items that are results whose call is gone."""
    unanswered: tuple[int, ...] = ()
    """Calls that the conversation went past without a result."""
    displaced: tuple[int, ...] = ()
    """Calls whose result does not directly follow their step."""
    repeated: tuple[int, ...] = ()
    """Calls whose id was used before."""


@dataclass(frozen=True, eq=False)
class History:
    items: tuple[Item, ...]
    flaws: Flaws
    tokens: int
    known_digests: dict[int, str]
    """By length. A history that has only grown takes them over, so that a replay need not hash it again."""

    @lazy
    def steps(self) -> dict[int, list[int]]:
        """The items of each model reply, in order, under the index of the first."""
        steps: dict[int, list[int]] = {}
        for index, item in enumerate(self.items):
            if item.step is not None:
                steps.setdefault(item.step, []).append(index)
        return steps

    def digest(self, stop: int) -> str:
        """The content hash of the first `stop` items."""
        if stop not in self.known_digests:
            fingerprints = b"".join([item.fingerprint for item in self.items[:stop]])
            self.known_digests[stop] = blake2b(fingerprints, digest_size=16).hexdigest()
        return self.known_digests[stop]

    def digests(self) -> Iterator[str]:
        """The content hash of every prefix, shortest first."""
        running = blake2b(digest_size=16)
        for item in self.items:
            running.update(item.fingerprint)
            yield running.hexdigest()
