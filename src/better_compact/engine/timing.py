"""Whether a cut is due, and whether the one that the ladder proposes is worth making."""

from functools import cached_property

from better_compact.core.ladder import Proposal
from better_compact.core.payback import Carried
from better_compact.core.plan import Plan
from better_compact.core.policy import Reason
from better_compact.core.rates import Prices
from better_compact.engine.planning import Planning
from better_compact.formats.prices import list_prices


class Timing:
    """For one request. Planning is dear, so a cut is tried only where an estimate says that it may pay."""

    def __init__(self, planning: Planning, previous: Plan | None, cache_ttl: float | None, staying: int) -> None:
        self.staying = staying
        """Of the Work since the last cut, what the last try would have kept."""
        self._planning, self._policy, self._previous, self._cache_ttl = planning, planning.policy, previous, cache_ttl
        self._tokens = planning.tokens(previous)

    def reason(self, *, is_cold: bool, is_new_model: bool) -> Reason | None:
        policy, plan, tokens = self._policy, self._previous, self._tokens
        if self._planning.lacks_a_pin(plan):
            return Reason.PIN
        if not policy.options.automatic:
            return None
        # Only a model's first request has no cache to break.
        if plan and is_new_model and policy.host.window < plan.window and tokens > policy.target():
            return Reason.MODEL_CHANGE
        if is_cold and (tokens > policy.target() or self._planning.summaries.has_news(plan)):
            return Reason.COLD_CACHE
        if tokens > policy.trigger:
            is_worth_a_try = tokens > policy.limit or not self.staying or self._would_pay(Reason.TRIGGER)
            return Reason.TRIGGER if is_worth_a_try else None
        reason = Reason.COLD_CACHE if is_cold else Reason.PAYS
        is_long = policy.drops_all_work and tokens > policy.least_gain(reason, tokens)
        return reason if is_long and self._would_pay(reason) else None

    def accepts(self, proposal: Proposal | None, reason: Reason) -> bool:
        after = self._planning.tokens(proposal.plan) if proposal else self._tokens
        has_news = reason is Reason.COLD_CACHE and self._planning.summaries.has_news(self._previous)
        is_needed = has_news or reason is Reason.PIN or self._planning.reasoning_is_stale
        is_accepted = proposal is not None and (is_needed or self._pays(reason, self._tokens - after))
        self.staying = 0 if is_accepted else max(round(self._carried.work) - (self._tokens - after), 1)
        return is_accepted

    def _would_pay(self, reason: Reason) -> bool:
        return self._pays(reason, round(self._carried.work) - self.staying)

    def _pays(self, reason: Reason, freed: int) -> bool:
        if not self._policy.pays(reason, self._tokens, self._tokens - freed):
            return False
        if reason is not Reason.PAYS:
            return True
        prices = list_prices(self._policy.host.model, self._cache_ttl) or Prices.usual(self._cache_ttl)
        return self._carried.pays(freed, prices)

    @cached_property
    def _carried(self) -> Carried:
        return Carried(self._planning.conversation.history, self._previous, self._policy, self._tokens)
