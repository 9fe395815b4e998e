"""What the provider still holds of a session: its prompt cache, and the prefix that its reasoning is bound to."""

import math
from dataclasses import dataclass

from better_compact.core.cache import Check, while_idle
from better_compact.core.history import History, Kind
from better_compact.core.plan import Plan
from better_compact.core.policy import HostState, Options, Policy, Reason
from better_compact.core.text import ref_of
from better_compact.formats.models import usual_cache_ttl
from better_compact.store import LastRequest


@dataclass(frozen=True)
class PromptCache:
    options: Options
    host: HostState
    last: LastRequest | None

    @property
    def lifetime(self) -> float | None:
        """The host's word, else the person's, else the provider's usual one."""
        stated = self.options.cache_ttl if self.host.cache_ttl is None else self.host.cache_ttl
        return usual_cache_ttl(self.host.model) if stated is None else stated

    @property
    def expiry(self) -> float | None:
        """None where the lifetime is not known, or nothing has been sent."""
        if self.host.cache_expiry is not None:
            return None if self.host.cache_expiry == math.inf else self.host.cache_expiry
        return self.last.at + self.lifetime if self.last and self.lifetime is not None else None

    @property
    def has_expired(self) -> bool:
        return self.expiry is not None and self.host.now > self.expiry

    @property
    def is_for_another_model(self) -> bool:
        return self.last is not None and self.last.model != (self.host.model or "")

    @property
    def invites_a_cut(self) -> bool:
        """Whether to cut before a message is sent, because that is free."""
        return self._cuts_when_cold and self.expiry is not None and self.host.now >= self.expiry

    def while_idle(self, *, busy: bool) -> Check:
        """For a session that has run since it was opened. One that was opened cold waits for a message."""
        return while_idle(self.expiry if self._cuts_when_cold else None, now=self.host.now, busy=busy)

    def why_reasoning_is_stale(
        self, policy: Policy, instructions: list[str], plan: Plan | None, *, plan_was_lost: bool
    ) -> Reason | None:
        """A plan still fits once a system message has changed, but the reasoning that is bound to it does not."""
        if not policy.binds_reasoning:
            return None
        count, digest = self.last.instructions if self.last else (0, "")
        differ = plan and 0 < count <= len(instructions) and summed_up(instructions[:count]) != (count, digest)
        if plan_was_lost or differ:
            return Reason.HISTORY_CHANGE
        return Reason.MODEL_CHANGE if plan and not plan.voids_reasoning and self.is_for_another_model else None

    @property
    def _cuts_when_cold(self) -> bool:
        return self.options.automatic and self.options.cuts_when_cold


def instructions_in(history: History, policy: Policy) -> list[str]:
    """The refs of the system messages, where reasoning is bound to them."""
    return [item.ref for item in history.items if item.kind is Kind.SYSTEM] if policy.binds_reasoning else []


def summed_up(instructions: list[str]) -> tuple[int, str]:
    return len(instructions), ref_of("".join(instructions).encode())
