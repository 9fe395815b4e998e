"""A side model, and the terms on which it is used."""

import math

from better_compact.errors import InvalidInput
from better_compact.summaries.caller import Caller, Patience
from better_compact.summaries.exchange import EFFORTS, Effort, Transport
from better_compact.summaries.relay import Relay

LEAST_WINDOW = 2_000


class Summarizer:
    """Make one and keep it: it remembers failures and refused levels of effort. Sessions and threads may share it."""

    def __init__(
        self,
        transport: Transport,
        *,
        effort: Effort = "inherit",
        window: int | None = None,
        timeout: float = 180,
        attempts: int = 3,
        pause: float = 300,
    ) -> None:
        """`window` is the side model's, in tokens. `timeout` is for each of the `attempts` at a call, in seconds.

        After three failed calls in a row, none is made for `pause` seconds.
        """
        if not callable(transport):
            raise InvalidInput(f"A side model must be a callable that takes a SummaryRequest, not {transport!r}.")
        if effort not in EFFORTS:
            raise InvalidInput(f"Unknown summary effort {effort!r}. Use one of: {', '.join(EFFORTS)}.")
        if window is not None and not (isinstance(window, int) and window >= LEAST_WINDOW):
            raise InvalidInput(f"A side model's window must be at least {LEAST_WINDOW:,} tokens, not {window!r}.")
        numbers = all(isinstance(number, int | float) for number in (timeout, attempts, pause))
        if not (numbers and 0 < timeout <= 86_400 and attempts >= 1 and 0 <= pause < math.inf):
            raise InvalidInput("timeout must be above 0 and at most 86400, attempts 1 or more, and pause 0 or more.")
        self.transport = transport
        self.effort = effort
        self.window = window
        # A relay's answers are given already, and asking again or waiting would not change them.
        patience = Patience(timeout, 1, 0) if isinstance(transport, Relay) else Patience(timeout, attempts, pause)
        self.caller = Caller(transport, effort, patience)


def as_summarizer(side_model: Summarizer | Transport | None) -> Summarizer | None:
    return side_model if side_model is None or isinstance(side_model, Summarizer) else Summarizer(side_model)
