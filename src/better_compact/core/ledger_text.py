"""The words in which every host shows a session at a glance, and its ledger. Times are seconds since the epoch."""

import re
from collections.abc import Sequence
from math import ceil

from better_compact.core.ledger import Account, Balance, Refetched
from better_compact.core.prices import Tier, Weights

REDRAW_SECONDS = 30
"""While the cache counts down."""
_CUTS_SHOWN = 5
_UNITS = (("d", 86_400), ("h", 3_600), ("min", 60))


def status_line(
    tokens: int,
    window: int | None,
    cache_left: float | None,
    price: Tier | None,
    balance: Balance | None,
    opening: str = "",
    weights: Weights | None = None,
) -> str:
    """As "context 84k/200k · cache 42 min · next $0.04 · saved $1.20". What is not known is left out.

    `balance` is None for a session with no cuts. The next message's cost is that of sending the context again.
    `opening` is for a host that has its own words for the context's size. `weights` are a subscriber's,
    who is shown no dollars.
    """
    facts = [opening or "context " + "/".join(map(_short, [tokens, window] if window else [tokens]))]
    is_cold = cache_left is not None and cache_left <= 0
    if cache_left is not None:
        facts.append("cache cold" if is_cold else f"cache {ceil(cache_left / 60)} min")
    if price and not weights:
        cached = 0 if is_cold else min(balance.fixed, tokens) if balance and balance.is_rewriting else tokens
        facts.append(f"next {money(cached * price.read + (tokens - cached) * price.write)}")
    if balance and weights:
        changes = balance.quota_changes(weights)
        facts += [f"quota {percent_range(changes)} (estimate)"] if changes else []
    elif balance:
        facts.append(f"saved {money(balance.saved)}" if price else f"saved {_short(balance.unsent)} tokens")
    return " · ".join(facts)


def ledger_lines(account: Account, now: float) -> list[str]:
    cuts = account.cuts
    if not cuts:
        return ["No cuts yet."]
    earlier = [f"- {len(cuts) - _CUTS_SHOWN:,} earlier"] if len(cuts) > _CUTS_SHOWN else []
    latest = (
        f"- {age(now - cut.at)} ago ({cut.reason}): {cut.before:,} to {cut.after:,} tokens"
        for cut in cuts[-_CUTS_SHOWN:]
    )
    balance = account.balance
    undone = len(cuts) - account.cuts_made
    count = f"{account.cuts_made:,}{f' ({undone:,} taken back)' if undone else ''}"
    return [f"Cuts: {count}. {saving(balance, account.weights)}", harm(balance.refetched), *earlier, *latest]


def harm(refetched: Refetched) -> str:
    if not refetched.calls:
        return "Fetched again after a cut: nothing."
    calls, requests = counted(refetched.calls, "call"), counted(refetched.requests, "extra request")
    return f"Fetched again after a cut: {calls}, {refetched.tokens:,} tokens and {requests}. That is charged too."


def saving(balance: Balance, weights: Weights | None) -> str:
    if weights and (changes := balance.quota_changes(weights)):
        return f"Quota used since the first cut, against the host alone: {percent_range(changes)}. That is an estimate."
    if balance.saved > 0 and not weights:
        return f"Saved so far: about {money(balance.saved)}, net of what the cuts cost."
    if balance.saved < 0 and not weights:
        return f"So far they have cost about {money(-balance.saved)} more than they saved."
    if balance.unsent:
        return f"So far {abs(balance.unsent):,} {'fewer' if balance.unsent > 0 else 'more'} tokens were sent."
    return "No request has followed them yet."


def memo_of(session: str) -> str:
    """Where, in the store's folder, a status line keeps what it has worked out."""
    return f"statusline/{re.sub(r'[^A-Za-z0-9-]', '_', session)[:100]}.json"


def money(dollars: float) -> str:
    return f"{'-' if round(dollars, 2) < 0 else ''}${abs(dollars):,.2f}"


def percent_range(changes: Sequence[float]) -> str:
    """As "-3% to -18%", with the worst first."""
    percents = sorted({round(change * 100) for change in changes}, reverse=True)
    return " to ".join(f"{percent:+}%" if percent else "0%" for percent in percents)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def age(seconds: float) -> str:
    sizes = (f"{seconds // length:.0f} {unit}" for unit, length in _UNITS if seconds >= length)
    return next(sizes, f"{max(seconds, 0):.0f} s")


def _short(tokens: int) -> str:
    if abs(tokens) >= 999_500:
        return f"{round(tokens / 1e6, 1):g}M"
    return f"{tokens / 1e3:.0f}k" if abs(tokens) >= 1_000 else str(tokens)
