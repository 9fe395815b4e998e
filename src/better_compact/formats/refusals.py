"""What a provider's refusal asks for, in any of the wordings that are in use."""

import re
from collections.abc import Iterable
from functools import lru_cache, reduce
from operator import or_
from typing import NamedTuple

from better_compact.core.host_state import Overflow
from better_compact.core.patterns import regex
from better_compact.core.rules import Payload, Rule

_NUMBER = r"(\d{1,3}(?:,\d{3}){1,3}|\d{1,10})"
_LEAST_WINDOW = 1_000
_FEW_PICTURES = 20
"""Above this many, Anthropic accepts only small ones."""

REFUSAL_STATUSES = (400, 413, 422)


def _any_of(*wordings: str) -> re.Pattern[str]:
    """`#` stands for the number that is wanted."""
    return regex("|".join(wordings).replace("#", _NUMBER), re.IGNORECASE)


_TOO_LONG = _any_of(
    r"(?:prompt|input|conversation|messages?)(?: is| are)? too long",
    r"context (?:length|window|limit|size)|context_?(?:length|window)_?exceeded|exceed_context_size",
    r"maximum (?:number of tokens|(?:allowed )?(?:prompt|input) (?:length|tokens))",
    r"(?:prompt|input) exceeds max",
    r"(?:prompt|input) (?:token count|tokens|length)\b.{0,60}(?:exceed|longer than|should be|must be)",
    r"exceed(?:s|ed)\b.{0,30}token limit|token limit (?:exceeded|reached)|too many (?:input |prompt )?tokens",
    r"reduce the length of the (?:messages|prompt|input)",
    r"max_prompt_tokens_exceeded|maximum model length|`inputs` tokens \+",
    r"request too large for .{0,200}tokens per minute",
)
_NOT_ITS_SIZE = _any_of(
    r"rate.?limit (?:reached|exceeded)|throttl|too many requests|please wait",
    r"quota|\b(?:hourly|daily|weekly|monthly|per (?:hour|day|week|month))\b",
)
_STATED_WINDOW = _any_of(
    r"tokens > # maximum",
    r"context limit: \d+ \+ \d+ > #",
    r"with # maximum context",
    r"should be \[\d+, ?#\]",
    r"must be (?:<=|less than) #",
    # MiniMax's "limit (2013)" is an error code.
    r"(?:(?:context|input|prompt|model) (?:length|size|window|tokens)|tokens allowed|limit(?! \())"
    r"(?: is| of|:)? (?:only )?\(?#"
    r"(?![\d,]*\)?(?: tokens\)?)? (?:exceeds|is longer))",
    r"\bn_ctx\W{1,3}#",
)
_COUNTS_THE_REPLY = _any_of(
    r"max_(?:new_|completion_|output_)?tokens|(?:output|completion) tokens",
    r"in the (?:completion|output)|for the completion|\d \+ \d",
)

_MANY_PICTURES = _any_of(
    r"too (?:many|much) (?:images|media)|number of images|image count|images? (?:limit|per (?:request|prompt))",
    r"(?:at most|up to|maximum of|more than) \d+ image",
)
_MOST = _any_of(r"> #", r"(?:maximum|max|limit|at most|up to|more than)\D{0,40}#")
_MANY_PAGES = _any_of(r"maximum of # PDF pages")
_LARGE_PICTURE = _any_of(
    r"image (?:exceeds|dimensions? exceeds?|(?:file )?size exceeds|is too (?:large|big)|too large)"
)
_MANY_BYTES = _any_of(
    r"request_too_large|(?:entity|payload|body|request)(?: is)? too (?:large|big)",
    r"(?:body|payload|request)(?: size)? (?:exceeds|exceeded|is larger)|total image size",
)
_BYTES = regex(rf"{_NUMBER}(?:\.\d+)? ?(bytes|Ki?B|Mi?B)", re.IGNORECASE)
_STALE_THINKING = _any_of(r"signature.{0,20}thinking|thinking.{0,80}prefix")
_BROKEN_RULES = {
    Rule.ROLES_ALTERNATE: _any_of(r"unexpected role .{1,3}user.{1,3} after role .{1,3}tool|roles must alternate"),
    Rule.REASONING_STAYS_WITH_REPLY: _any_of(
        r"(?:reasoning_content|thinking).{0,60}must be passed back|missing .?reasoning_content"
    ),
}


class TooLong(NamedTuple):
    window: int | None = None
    """The limit in tokens, where the provider named it."""
    counts_reply: bool = False
    """Whether the room that the request asked for its reply comes out of that limit."""

    @property
    def overflow(self) -> Overflow:
        """For a driver that does not know how much room that was."""
        return Overflow(self.window, None if self.counts_reply else 0)


class TooManyBytes(NamedTuple):
    limit: int | None = None


class StaleThinking(NamedTuple):
    """It is bound to another prefix."""


Refusal = TooLong | TooManyBytes | Payload | StaleThinking | Rule
"""One that another request can answer."""


def refusal_in(status: int, body: bytes) -> Refusal | None:
    text = body.decode(errors="replace").replace("\\u003e", ">").replace("\\u003c", "<")
    if payload := _payload_in(text):
        return payload
    if _TOO_LONG.search(text) and not _NOT_ITS_SIZE.search(text):
        stated = (number for found in _STATED_WINDOW.finditer(text) if (number := _number(found)) >= _LEAST_WINDOW)
        return TooLong(next(stated, None), bool(_COUNTS_THE_REPLY.search(text)))
    if status == 413 or _MANY_BYTES.search(text):
        return TooManyBytes(_least_bytes(text))
    if _STALE_THINKING.search(text):
        return StaleThinking()
    return next((rule for rule, wording in _BROKEN_RULES.items() if wording.search(text)), None)


def rule_shown_by(refusal: Refusal | None) -> Rule:
    if isinstance(refusal, StaleThinking):
        return Rule.REASONING_BINDS_PREFIX
    return refusal if isinstance(refusal, Rule) else Rule.NONE


@lru_cache(maxsize=256)
def refusal_quoted_in(error: str) -> Refusal | None:
    """From the words that a host or a framework gives for a failed request."""
    return refusal_in(400, error.encode(errors="replace"))


def rules_shown_in(errors: Iterable[str]) -> Rule:
    return reduce(or_, map(rule_shown_by, map(refusal_quoted_in, errors)), Rule.NONE)


def limit_named_in(error: str | None) -> Overflow | None:
    refusal = refusal_quoted_in(error) if error else None
    return refusal.overflow if isinstance(refusal, TooLong) and refusal.window else None


def _payload_in(text: str) -> Payload | None:
    if found := _MANY_PAGES.search(text):
        return Payload("application/pdf", most=_number(found))
    if "many-image" in text:
        return Payload("image/", most=_FEW_PICTURES)
    if found := _MANY_PICTURES.search(text):
        stated = _MOST.search(text, max(found.start() - 30, 0))
        # With no number, any that is too high: fewer than are in view are kept.
        return Payload("" if "document" in text else "image/", most=_number(stated) if stated else 10**9)
    if _LARGE_PICTURE.search(text):
        # Pixels are not known here, so a limit on them takes every picture.
        return Payload("image/", largest=_least_bytes(text) or 0)
    return None


def _number(found: re.Match[str]) -> int:
    return int("".join(found.groups("")).replace(",", ""))


def _least_bytes(text: str) -> int | None:
    """Of the sizes that a refusal names, the least is the limit."""
    units = {"b": 1, "k": 1_000, "m": 1_000_000}
    sizes = (int(number.replace(",", "")) * units[unit[0].lower()] for number, unit in _BYTES.findall(text))
    return min(filter(None, sizes), default=None)


MAX_VALUES = 5_000_000
MAX_MESSAGES = 100_000
