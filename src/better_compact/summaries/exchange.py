"""What passes between Better Compact and a side model.

A transport is called on a thread of its own, several at once, and may block. It makes one attempt: timeouts and
retries are not its concern. To abort a call that is no longer wanted, it waits inside
`with request.cancellation.calling(abort):`.

Over a bridge, send `request.as_dict()` and give the host's answer to `reply_from`.
"""

import math
import re
import threading
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import astuple, dataclass, field
from functools import cached_property
from hashlib import blake2b
from typing import TYPE_CHECKING, Any, Literal, Self, get_args

from better_compact.core.text import estimate_tokens, to_bytes
from better_compact.errors import BetterCompactError

if TYPE_CHECKING:
    pass

# Tells work on other threads that its result is no longer wanted.


class Cancelled(Exception):
    """The work stopped because it was told to."""


class Cancellation:
    """Safe to use from any thread."""

    def __init__(self) -> None:
        self._event = threading.Event()
        self._lock = threading.Lock()
        self._callbacks: list[Callable[[], object]] = []

    @property
    def cancelled(self) -> bool:
        return self._event.is_set()

    def cancel(self) -> None:
        with self._lock:
            self._event.set()
            callbacks, self._callbacks = self._callbacks, []
        for callback in callbacks:
            # One that fails, such as a write to a closed pipe, must not keep the rest from running.
            with suppress(Exception):
                callback()

    def wait(self, seconds: float | None = None) -> bool:
        """Sleep until cancelled, or for `seconds`. True if cancelled."""
        return self._event.wait(seconds)

    @contextmanager
    def calling(self, callback: Callable[[], object]) -> Iterator[None]:
        """Call `callback` if this is cancelled before the block ends, or has been already."""
        with self._lock:
            if not (already := self.cancelled):
                self._callbacks.append(callback)
        if already:
            callback()
        try:
            yield
        finally:
            with self._lock, suppress(ValueError):
                self._callbacks.remove(callback)


Effort = Literal["inherit", "low", "medium", "high", "max"]
EFFORTS: tuple[Effort, ...] = get_args(Effort)

_FINISHED = frozenset({"stop", "end_turn", "stop_sequence", "completed", "eos", "eos_token", "unknown"})
_WORTH_RETRYING = frozenset({408, 409, 429})
_TOO_LONG = re.compile(r"too long|context.{0,20}(length|size|window|limit)", re.IGNORECASE)
_ABOUT_EFFORT = re.compile(r"effort|output_config|reasoning|thinking", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class SummaryRequest:
    """One question, with no tools and no history."""

    system: str
    prompt: str
    max_tokens: int
    """For the whole reply, reasoning included."""
    effort: Effort = "inherit"
    """How hard to reason. "inherit" leaves it to the host or the model."""
    cancellation: Cancellation = field(default_factory=Cancellation, compare=False, repr=False)
    """Cancelled when the reply is no longer wanted, after a timeout too."""

    @cached_property
    def id(self) -> str:
        """A hash of the question, the same in every process."""
        return blake2b(to_bytes(f"{self.system}\0{self.prompt}"), digest_size=16).hexdigest()

    def as_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("id", "system", "prompt", "max_tokens", "effort")}


@dataclass(frozen=True)
class SummaryReply:
    text: str
    stop_reason: str = "stop"
    """As the provider spells it. Any but a natural end, such as "stop" or "end_turn", means cut off."""
    input_tokens: int | None = None
    """Estimated where not given, as is `output_tokens`."""
    output_tokens: int | None = None
    cost: float | None = None
    """In US dollars. Where it is not given, the price of `model` is looked up."""
    model: str | None = None

    @property
    def finished(self) -> bool:
        return self.stop_reason.lower() in _FINISHED


class SummaryError(BetterCompactError):
    """A side model did not answer. A transport raises it to say whether, and when, to try again."""

    def __init__(self, message: str, *, status: int | None = None, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.status = status
        """The HTTP status, if there was one."""
        self.retry_after = retry_after
        """Seconds."""

    @property
    def retryable(self) -> bool:
        passing = self.status is None or self.status >= 500 or self.status in _WORTH_RETRYING
        return passing and not self.too_long

    @property
    def too_long(self) -> bool:
        return self.status == 413 or self._refuses(_TOO_LONG)

    @property
    def refuses_effort(self) -> bool:
        return self._refuses(_ABOUT_EFFORT)

    def _refuses(self, subject: re.Pattern[str]) -> bool:
        # Servers share no error codes, and hosts pass on only the words.
        return self.status in (None, 400, 422) and subject.search(str(self)) is not None


Transport = Callable[[SummaryRequest], SummaryReply | str | Awaitable[SummaryReply | str]]


def reply_from(answer: Mapping[str, Any]) -> SummaryReply:
    """Read a host's answer, or raise the SummaryError that it describes.

    It is `{text, stop_reason?, input_tokens?, output_tokens?, cost?, model?}` or `{error, status?, retry_after?}`.
    """
    if answer.get("error"):
        status = _whole(answer.get("status"))
        raise SummaryError(str(answer["error"]), status=status, retry_after=_amount(answer.get("retry_after")))
    text, model = answer.get("text"), answer.get("model")
    return SummaryReply(
        text if isinstance(text, str) else "",
        str(answer.get("stop_reason") or "stop"),
        _whole(answer.get("input_tokens")),
        _whole(answer.get("output_tokens")),
        _amount(answer.get("cost")),
        model if isinstance(model, str) else None,
    )


def nearest_effort(wanted: Effort, offered: Collection[str]) -> Effort:
    """For a host that knows its model's levels: the highest of them up to `wanted`, else "inherit"."""
    return next((effort for effort in EFFORTS[EFFORTS.index(wanted) :: -1] if effort in offered), "inherit")


def _amount(value: object) -> float | None:
    return value if isinstance(value, int | float) and 0 <= value < math.inf else None


def _whole(value: object) -> int | None:
    amount = _amount(value)
    return None if amount is None else int(amount)


# What side-model calls have cost.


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


# A transport for a host that cannot be called, but can be handed requests and come back with the answers.
#
#     relay = Relay(answers)  # {} at first
#     outcome = Session(..., summarizer=Summarizer(relay)).rewrite(host)
#     if relay.unanswered: ...
#
# Hand `relay.unanswered` to the host, and run the same compaction again, in any process, with all answers so far.
# Every round's outcome is valid, so the host may stop at any. Input that is split or graded takes several.
# A request that the host fails on is answered with `{"error": ...}`, and is not asked again.


class Unanswered(Exception):
    """The work can go on when the host has answered."""


class Relay:
    def __init__(self, answers: Mapping[str, Mapping[str, Any]]) -> None:
        """`answers` are by the requests' ids, in the shape that `exchange.reply_from` reads."""
        self._answers = answers
        self._unanswered: dict[str, SummaryRequest] = {}

    def __call__(self, request: SummaryRequest) -> SummaryReply:
        if request.id not in self._answers:
            self._unanswered[request.id] = request
            raise Unanswered
        try:
            return reply_from(self._answers[request.id])
        except SummaryError as error:
            error.retry_after = None
            raise

    @property
    def unanswered(self) -> list[dict[str, Any]]:
        return [self._unanswered[id].as_dict() for id in sorted(self._unanswered)]

    @property
    def spending(self) -> Spending:
        """Over all rounds."""
        total = Spending()
        for answer in self._answers.values():
            with suppress(SummaryError):
                total += spending_on(reply_from(answer))
        return total
