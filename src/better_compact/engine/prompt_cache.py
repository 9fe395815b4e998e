"""What the provider still holds of a session: its prompt cache, and the prefix that its reasoning is bound to."""

import math
from dataclasses import dataclass

from better_compact.core.history import History, Kind
from better_compact.core.host_state import HostState
from better_compact.core.options import Options
from better_compact.core.plan import Plan
from better_compact.core.policy import Policy, Reason
from better_compact.core.prices import SHORT_TTL, Prices
from better_compact.core.refs import ref_of
from better_compact.core.rules import Rule
from better_compact.formats.authorship import signer_of
from better_compact.formats.model_table import list_prices
from better_compact.formats.models import family_of, rules_of, usual_cache_ttl
from better_compact.store import LastRequest


@dataclass(frozen=True)
class PromptCache:
    options: Options
    host: HostState
    last: LastRequest | None

    @property
    def lifetime(self) -> float | None:
        """The host's word, else the person's, else the provider's usual one."""
        if not self.host.has_cache:
            return None
        stated = self.options.cache_ttl if self.host.cache_ttl is None else self.host.cache_ttl
        return usual_cache_ttl(self.host.model) if stated is None else stated

    @property
    def list_prices(self) -> Prices | None:
        """What the session's requests pay. None where the model's prices are not known."""
        prices = list_prices(self.host.model, self.lifetime, self.host.speed)
        return prices and self._as_paid(prices)

    @property
    def prices(self) -> Prices:
        """The same, or else the usual proportions."""
        return self.list_prices or self._as_paid(Prices.usual(self.lifetime))

    def _as_paid(self, prices: Prices) -> Prices:
        return prices if self.host.has_cache else prices.without_a_cache()

    @property
    def expiry(self) -> float | None:
        """None where the lifetime is not known, or nothing has been sent."""
        if self.host.cache_expiry is not None:
            return None if self.host.cache_expiry == math.inf else self.host.cache_expiry
        uses, lifetime = self.host.cache_uses, self.lifetime
        if uses is None:
            return self.last.at + lifetime if self.last and lifetime is not None else None
        if not (uses and lifetime):
            return None
        # The last use counts and not the latest, since older ones bear later times after the clock is set back.
        starts = [use.started for use in uses if use.is_this_model and not use.failed]
        # A model that is new to a session under way has nothing cached.
        return starts[-1] + lifetime if starts else 0.0

    @property
    def has_expired(self) -> bool:
        return self.expiry is not None and self.host.now > self.expiry

    @property
    def is_warm(self) -> bool:
        """Where the lifetime is not known, only as long as the shortest that providers have."""
        if self.is_for_another_model:
            return False
        if self.expiry is not None:
            return not self.has_expired
        return self.last is not None and self.host.now - self.last.at <= (self.lifetime or SHORT_TTL)

    @property
    def is_for_another_model(self) -> bool:
        return self.last is not None and self.last.model != (self.host.model or "")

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
        if plan is None or plan.voids_reasoning:
            return None
        if self.is_for_another_model:
            return Reason.MODEL_CHANGE
        return Reason.HISTORY_CHANGE if Rule.REASONING_BINDS_PREFIX in policy.host.learned_rules else None


def rules_of_the_signer(history: History, model: str | None) -> Rule:
    """Behind a gateway's name for it, only its signatures show that a model is Claude."""
    if family_of(model):
        return Rule.NONE
    signatures = (history.items[at].part.signature for at in reversed(history.thoughts))
    return rules_of(signer_of(next(signatures, "")))


def instructions_in(history: History, policy: Policy) -> list[str]:
    """The refs of the system messages, where reasoning is bound to them."""
    return [item.ref for item in history.items if item.kind is Kind.SYSTEM] if policy.binds_reasoning else []


def summed_up(instructions: list[str]) -> tuple[int, str]:
    return len(instructions), ref_of("".join(instructions).encode())
