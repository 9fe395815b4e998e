"""The providers' shapes of messages, what tools mean, and facts about models. A host's own shape lies in its folder."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, ClassVar

from better_compact.core.actions import Action
from better_compact.core.history import Part
from better_compact.core.layout import Answer, Change, Note
from better_compact.core.rules import Rule
from better_compact.formats import tools

Message = dict[str, Any]
Patches = dict[int, list[Message]]
"""For each message that changes, the messages that stand in its place."""


class Format(ABC):
    name: ClassVar[str]
    joins_replies: ClassVar[bool] = False
    """Whether neighbouring assistant messages are one model reply."""
    rules: ClassVar[Rule] = Rule.NONE
    """Those that its shape lets a history break. Blank blocks and results with no call are mended in any format."""
    is_wire: ClassVar[bool] = False
    """Whether it goes to the provider as it is. Then its messages have no ids, and no room for a mark of ours."""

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
        """A result for an unanswered call in the message `call`. For `Rule.CALLS_ARE_ANSWERED`."""
        raise NotImplementedError

    def join(self, messages: Sequence[Message]) -> Message:
        """One message for several of the same role. For a format that `is_wire`."""
        raise NotImplementedError

    def interpret(self, call: Part, result: Part | None) -> Action:
        return tools.interpret(call, result)

    def time_of(self, message: Message) -> float | None:
        """When it was written, in seconds since the epoch, if it says."""
        return seconds_of(message.get("timestamp"))

    def finish(self, messages: Sequence[Message], patches: Patches) -> None:  # noqa: B027
        """Adjust the patches as a whole, for what no single message can settle."""


def without(fields: Mapping[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if key not in keys}


def seconds_of(stamp: object) -> float | None:
    """From an ISO date, or from seconds or milliseconds since the epoch."""
    if isinstance(stamp, str):
        try:
            moment = datetime.fromisoformat(stamp)
        except ValueError:
            return None
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    if isinstance(stamp, int | float) and 0 < stamp < 1e14:
        return stamp / 1000 if stamp > 1e11 else stamp
    return None


def apply_patches(messages: Sequence[Any], patches: Patches) -> list[Any]:
    """The outgoing messages. Those with no patch are the very objects given."""
    outgoing: list[Any] = []
    for at, message in enumerate(messages):
        outgoing += patches.get(at, (message,))
    return outgoing
