"""A side model, and the terms on which it is used."""

from better_compact.errors import InvalidInput
from better_compact.summaries.caller import Caller, Patience
from better_compact.summaries.exchange import EFFORTS, Effort, Transport

LEAST_WINDOW = 2_000


class Summarizer:
    """Make one and keep it: it remembers failures and refused levels of effort. Sessions and threads may share it."""

    def __init__(
        self,
        transport: Transport,
        *,
        effort: Effort = "inherit",
        window: int | None = None,
        relevance_threshold: float | None = None,
        patience: Patience = Patience(),  # noqa: B008
    ) -> None:
        """`window` is the side model's, if not the conversation's. A threshold turns relevance filtering on."""
        if not callable(transport):
            raise InvalidInput(f"A side model must be a callable that takes a SummaryRequest, not {transport!r}.")
        if effort not in EFFORTS:
            raise InvalidInput(f"Unknown summary effort {effort!r}. Use one of: {', '.join(EFFORTS)}.")
        if window is not None and not (isinstance(window, int) and window >= LEAST_WINDOW):
            raise InvalidInput(f"A side model's window must be at least {LEAST_WINDOW:,} tokens, not {window!r}.")
        if not (relevance_threshold is None or is_fraction(relevance_threshold)):
            raise InvalidInput(f"The relevance threshold must be from 0 to 1, not {relevance_threshold!r}.")
        self.transport = transport
        self.window = window
        self.relevance_threshold = relevance_threshold
        self.caller = Caller(transport, effort, patience)


def is_fraction(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value <= 1
