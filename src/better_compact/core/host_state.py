"""What a host tells a session before each decision."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from better_compact.core.calibration import Calibration
from better_compact.core.rules import Payload, Rule

SHELL_RECALL_HINT = "run `better-compact recall REF` or `better-compact search TEXT`"
TOOL_RECALL_HINT = "call the recall tool with a ref or a query"
SERVICE_RECALL_HINT = f"{TOOL_RECALL_HINT}, if you have that tool"
"""A service's files and commands are not its agents'."""


class CacheUse(NamedTuple):
    """A request, or a refresh of the cache."""

    started: float
    is_this_model: bool = True
    failed: bool = False
    """The provider refused it or broke off. One that the person aborted did reach the cache."""


class Overflow(NamedTuple):
    """The provider's refusal of a request as too long."""

    window: int | None = None
    """Its limit, if it named one."""
    reply_tokens: int | None = 0
    """What the reply takes of that limit. None where it takes some, and we do not know how much."""


@dataclass(frozen=True, kw_only=True)
class HostState:
    """What a host knows at one moment. It decides nothing. Times are seconds since the epoch."""

    window: int
    model: str | None = None
    now: float = 0
    overhead: int = 0
    """Estimated tokens of the system prompt and tool definitions, where they are not among the messages."""
    threshold: int | None = None
    """Where the host would start its own compaction."""
    relies_on_us: bool = False
    """Whether the host will not compact by itself, so that the trigger holds even where cuts are not automatic."""
    usage: int | None = None
    """The provider's whole input count, cached tokens too, for the last request that the session prepared."""
    tokens: int | None = None
    """The host's own count of the context, which lets us rule out a cut without reading the history."""
    calibration: Calibration | None = None
    """From the usage that the host has recorded, for a session that has measured nothing itself."""
    has_cache: bool = True
    """False where it is known that every request pays the full input price."""
    cache_ttl: float | None = None
    cache_expiry: float | None = None
    """From a host that keeps that time itself. `math.inf` where it cannot tell."""
    cache_uses: Sequence[CacheUse] | None = None
    """In the order they happened, from a host that sees uses of the cache which the session does not."""
    why_no_note: str = "this host cannot repeat its last request from the cache"
    """Empty for a host that can, and so gives `prepare` the session's own model."""
    subscription: bool = False
    """Whether a Claude subscription pays for the requests."""
    chatgpt_plan: bool = False
    """Whether one of those does. It weighs cached tokens as the list prices do, but is not paid in dollars."""
    speed: str = ""
    """The service tier that the request asks for, such as "fast" or "priority"."""
    overflow: Overflow | None = None
    """A refusal that tells of the window. One that names no limit must be of the last request."""
    learned_rules: Rule = Rule.NONE
    """Those that the provider's refusals have shown, where the model's name did not."""
    payload: Payload | None = None
    """The limit that the provider refused this request for. It goes with `Reason.PAYLOAD`."""
    recall_hint: str = f"{TOOL_RECALL_HINT} if you have one, else {SHELL_RECALL_HINT}"
    """How the model recalls a ref, as the end of "To get any of it back, ..."."""
