"""What a model's tokens cost, at list prices."""

from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

from better_compact.core.rates import LONG_TTL, Prices, Tier
from better_compact.formats.models import model_info


@lru_cache(maxsize=256)
def list_prices(model: str | None, cache_ttl: float | None) -> Prices | None:
    """For a cache of that lifetime. None for a model whose prices are not known."""
    info = model_info(model) if model else None
    listed = info.get_prices(datetime.now(UTC)) if info else None
    if listed is None or not listed.input_mtok:
        return None
    long_write = listed.cache_write_1h_mtok if (cache_ttl or 0) >= LONG_TTL else None
    rates = (
        listed.input_mtok,
        listed.cache_read_mtok or listed.input_mtok,
        long_write or listed.cache_write_mtok or listed.input_mtok,
        listed.output_mtok or 0,
    )
    starts = sorted({0, *(tier.start for rate in rates for tier in getattr(rate, "tiers", ()))})
    return Prices(tuple(Tier(start, *(_above(start, rate) / 1e6 for rate in rates)) for start in starts))


def _above(start: int, rate: Any) -> float:
    reached = [tier.price for tier in getattr(rate, "tiers", ()) if tier.start <= start]
    return float(reached[-1] if reached else getattr(rate, "base", rate))
