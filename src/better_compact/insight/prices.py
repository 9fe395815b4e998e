"""What a series of requests costs, at a model's list prices for input."""

from collections.abc import Iterable
from datetime import UTC, datetime
from decimal import Decimal

from genai_prices.types import TieredPrices

from better_compact.engine.models import model_info
from better_compact.insight.replay import Sent

_HOUR = 3_600


def input_bill(requests: Iterable[Sent], model: str | None, cache_ttl: float) -> float | None:
    """US dollars. None for a model with no known price."""
    info = model_info(model) if model else None
    prices = info.get_prices(datetime.now(UTC)) if info else None
    if prices is None or prices.input_mtok is None:
        return None
    long_write = prices.cache_write_1h_mtok if cache_ttl >= _HOUR else None
    write = long_write or prices.cache_write_mtok or prices.input_mtok
    read = prices.cache_read_mtok or prices.input_mtok
    costs = (
        sent.cached * _rate(read, sent.tokens) + (sent.tokens - sent.cached) * _rate(write, sent.tokens)
        for sent in requests
    )
    return sum(costs) / 1e6


def _rate(price: Decimal | TieredPrices, request_tokens: int) -> float:
    """A long request pays its tier's rate on every token."""
    if isinstance(price, TieredPrices):
        price = next((tier.price for tier in reversed(price.tiers) if request_tokens > tier.start), price.base)
    return float(price)
