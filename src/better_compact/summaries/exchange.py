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
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import blake2b
from typing import Any, Literal, get_args

from better_compact.core.text import to_bytes
from better_compact.errors import BetterCompactError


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
    """One question. It has no tools and no history, unless it has `patches`."""

    system: str
    prompt: str
    max_tokens: int
    """For the whole reply, reasoning included."""
    effort: Effort = "inherit"
    """How hard to reason. "inherit" leaves it to the host or the model."""
    patches: Mapping[int, list[dict[str, Any]]] | None = field(default=None, compare=False, repr=False)
    """They turn the session's messages into its last request, followed by `prompt`. That is sent as it was before."""
    key: str = ""
    """Tells a question that has `patches` from the same one at another point of the session."""
    cancellation: Cancellation = field(default_factory=Cancellation, compare=False, repr=False)
    """Cancelled when the reply is no longer wanted, after a timeout too."""

    @cached_property
    def id(self) -> str:
        """A hash of the question, the same in every process."""
        return self.key or blake2b(to_bytes(f"{self.system}\0{self.prompt}"), digest_size=16).hexdigest()

    def as_dict(self) -> dict[str, Any]:
        fields = {name: getattr(self, name) for name in ("id", "system", "prompt", "max_tokens", "effort")}
        return fields if self.patches is None else {**fields, "repeats": True}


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
    cached_tokens: int | None = None
    """Those of `input_tokens` that were read from the cache."""

    @property
    def finished(self) -> bool:
        return self.stop_reason.lower() in _FINISHED


class Rejected(Exception):
    """A reply cannot be used. The message completes "its reply ..."."""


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

    It is `{text, stop_reason?, input_tokens?, cached_tokens?, output_tokens?, cost?, model?}`, or
    `{error, status?, retry_after?}`.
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
        _whole(answer.get("cached_tokens")),
    )


def nearest_effort(wanted: Effort, offered: Collection[str]) -> Effort:
    """For a host that knows its model's levels: the highest of them up to `wanted`, else "inherit"."""
    return next((effort for effort in EFFORTS[EFFORTS.index(wanted) :: -1] if effort in offered), "inherit")


def _amount(value: object) -> float | None:
    return value if isinstance(value, int | float) and 0 <= value < math.inf else None


def _whole(value: object) -> int | None:
    amount = _amount(value)
    return None if amount is None else int(amount)
