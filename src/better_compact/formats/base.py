"""What a format must know about its native messages."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from better_compact.formats import tools
from better_compact.history.actions import Action
from better_compact.history.parts import Part
from better_compact.plan.layout import Answer, Change, Note

Message = dict[str, Any]
Patches = dict[int, list[Message]]
"""For each message that changes, the messages that stand in its place."""


class Format(ABC):
    name: ClassVar[str]
    joins_replies: ClassVar[bool] = False
    """Whether neighbouring assistant messages are one model reply."""
    unique_call_ids: ClassVar[bool] = False
    """Whether a call id may appear only once in a request, and not just once in a reply."""
    repairs: ClassVar[bool] = False
    """Whether we must mend a malformed history. Hosts mend their own."""

    @abstractmethod
    def parts(self, message: Message) -> Sequence[Part]:
        """What the model sees of one message, in order. Bookkeeping has no parts."""

    @abstractmethod
    def rewrite(self, message: Message, changes: Sequence[tuple[Part, Change]]) -> Message:
        """A changed copy. Never asked to remove every part: such a message is left out whole."""

    @abstractmethod
    def note(self, note: Note, beside: Message) -> Message:
        """A user-role message of ours, to stand next to `beside`."""

    def answer(self, answer: Answer, call: Message) -> Message:
        """A result for an unanswered call in the message `call`. Only formats that repair need it."""
        raise NotImplementedError

    def interpret(self, call: Part, result: Part | None) -> Action:
        return tools.interpret(call, result)

    def finish(self, messages: Sequence[Message], patches: Patches) -> None:  # noqa: B027
        """Adjust the patches as a whole, for what no single message can settle."""


def without(arguments: Mapping[str, Any], omit: Sequence[str]) -> dict[str, Any]:
    return {key: value for key, value in arguments.items() if key not in omit}
