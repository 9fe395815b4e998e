"""What calls of a model have cost."""

from dataclasses import astuple, dataclass
from typing import Self

from better_compact.core.tokens import estimate_tokens
from better_compact.summaries.exchange import SummaryReply, SummaryRequest


@dataclass(frozen=True, kw_only=True)
class Spending:
    calls: int = 0
    """Replies received, used or not, gradings of relevance among them."""
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float = 0.0
    """In US dollars, for the calls whose price is known."""
    unpriced_calls: int = 0

    def __add__(self, other: Self) -> Self:
        sums = map(sum, zip(astuple(self), astuple(other), strict=True))
        return type(self)(**dict(zip(self.__dataclass_fields__, sums, strict=True)))

    def __str__(self) -> str:
        price = "price unknown" if self.unpriced_calls == self.calls > 0 else f"${self.cost:.4f}"
        if 0 < self.unpriced_calls < self.calls:
            price += f" and {self.unpriced_calls} at an unknown price"
        calls = f"{self.calls} call{'' if self.calls == 1 else 's'}"
        return f"{calls}, {self.input_tokens:,} tokens in, {self.output_tokens:,} out, {price}"


def spending_on(reply: "SummaryReply", request: "SummaryRequest | None" = None) -> Spending:
    sent = reply.input_tokens or (estimate_tokens(request.system + request.prompt) if request else 0)
    received = reply.output_tokens or estimate_tokens(reply.text)
    cost = _list_price(reply.model, sent, received) if reply.cost is None and reply.model else reply.cost
    unpriced = 1 if cost is None else 0
    return Spending(calls=1, input_tokens=sent, output_tokens=received, cost=cost or 0.0, unpriced_calls=unpriced)


def _list_price(model: str, sent: int, received: int) -> float | None:
    from genai_prices import Usage, calc_price

    try:
        return float(calc_price(Usage(input_tokens=sent, output_tokens=received), model.rpartition("/")[2]).total_price)
    except LookupError:
        return None
