"""The rule of `auto`: cut once carrying the removable part since the last cut has cost as much as the cut would.

That is the rule for renting or buying. Nobody knows how long a session will go on, and it never pays more than twice
what foresight would. It is worked out from the history alone, so it holds across restarts, forks and rewrites.
"""

from better_compact.core.history import NOTICE_TOPIC, History, Kind
from better_compact.core.plan import Plan
from better_compact.core.policy import Policy
from better_compact.core.rates import Prices

_WORK = (Kind.CALL, Kind.RESULT, Kind.REASONING, Kind.EVENT)


class Carried:
    """The Work that has come since the last cut, and the requests that carried it. Sizes are the provider's."""

    def __init__(self, history: History, plan: Plan | None, policy: Policy, tokens: int) -> None:
        """`tokens` is the size of the next request."""
        calibration, items = policy.calibration, history.items
        start = plan.tail if plan else _last_notice(history)
        self._tokens = tokens
        self._requests: list[tuple[float, float]] = []
        """Before each reply: all that had come since the cut, and the Work among it."""
        self._grown = self.work = 0.0
        for index in range(start, len(items)):
            item = items[index]
            if item.step == index:
                self._requests.append((self._grown, self.work))
            size = item.tokens * calibration.scale + (calibration.thought if item.kind is Kind.REASONING else 0)
            self._grown += size
            self.work += size if item.kind in _WORK else 0
        opening = next((at for at, item in enumerate(items) if item.kind is not Kind.SYSTEM), 0)
        self._cached = calibration.real(policy.host.overhead + sum(item.tokens for item in items[:opening]))

    def pays(self, freed: float, prices: Prices) -> bool:
        """For a cut that would free this much now, and so much less for each earlier request as has come since."""
        after = round(self._tokens - freed)
        tier = prices.at(after)
        cost = max(after - self._cached, 0) * (tier.write - tier.read)
        for grown, work in reversed([*self._requests, (self._grown, self.work)]):
            if (removable := freed - (self.work - work)) <= 0:
                break
            size = round(self._tokens - self._grown + grown)
            cost -= size * prices.at(size).read - (size - removable) * prices.at(round(size - removable)).read
        return cost <= 0


def _last_notice(history: History) -> int:
    """In a rewritten history it stands before what was the raw tail."""
    newest_first = range(len(history.items) - 1, -1, -1)
    return next((at for at in newest_first if history.items[at].part.name == NOTICE_TOPIC), 0)
