"""What a request must obey beyond its format's shape. Rules that concern single parts are flags on `Part`."""

from enum import Flag, auto
from typing import NamedTuple


class Rule(Flag):
    NONE = 0

    UNIQUE_CALL_IDS = auto()
    """A call id appears once in a request, and not just once in a reply."""
    RESULTS_FOLLOW_CALLS = auto()
    """Nothing stands between a reply and its results."""
    CALLS_ARE_ANSWERED = auto()
    """Each call that the conversation has gone past has a result."""

    REASONING_BINDS_PREFIX = auto()
    """Reasoning is refused once anything before it has changed. So it can always leave alone, in any dialect."""
    REASONING_STAYS_WITH_REPLY = auto()
    """Each reply that is sent needs its reasoning, even one with no call."""
    ROLES_ALTERNATE = auto()
    """No user message follows a tool's result, or another user message."""


PAIRED_CALLS = Rule.RESULTS_FOLLOW_CALLS | Rule.CALLS_ARE_ANSWERED


class Payload(NamedTuple):
    """A limit on pictures and documents that a request has broken. Bytes are of base64."""

    media: str = ""
    """How the media types start that it concerns."""
    most: int | None = None
    """Pictures, or pages."""
    largest: int | None = None
    """The bytes of any one."""
    surplus: int = 0
    """Bytes that must go."""
    margin: int = 0
    """Bytes that should go beyond those."""
