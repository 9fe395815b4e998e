"""When to compact a session that sits idle: once its prompt cache has expired, a cut costs nothing.

Times are seconds on the wall clock, which the caller reads.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

GRACE = 60.0
"""Providers promise a least lifetime, so a cache may outlast it a little."""
RECHECK = 30.0
"""The longest wait. Timers stand still while a machine sleeps, and the clock may be set meanwhile."""


class CacheUse(NamedTuple):
    """A request, or a refresh of the cache."""

    started: float
    model: str
    failed: bool = False
    """The provider refused it or broke off. One that the person aborted did reach the cache."""


class Check(NamedTuple):
    compact: bool = False
    wait: float | None = None
    """Seconds until the next check. None where there is nothing to wait for."""


def cache_expiry(uses: Iterable[CacheUse], model: str, lifetime: float | None) -> float | None:
    """None where the lifetime is not known or `model` has not been used. `uses` are in the order they happened."""
    # The last and not the latest: after the clock is set back, older uses bear later times.
    starts = [use.started for use in uses if use.model == model and not use.failed]
    return starts[-1] + lifetime if starts and lifetime else None


def expiry_before_message(uses: Sequence[CacheUse], model: str, lifetime: float | None) -> float | None:
    """As `cache_expiry`, but a model that is new to a session under way has nothing cached."""
    return (cache_expiry(uses, model, lifetime) or 0.0) if uses and lifetime else None


def while_idle(expiry: float | None, *, now: float, busy: bool) -> Check:
    """For a session that has run since it was opened. One that was opened cold waits for a message."""
    if expiry is None:
        return Check()
    if now < expiry + GRACE:
        return Check(wait=min(expiry + GRACE - now, RECHECK))
    return Check(wait=RECHECK) if busy else Check(compact=True)
