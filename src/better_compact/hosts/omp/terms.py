"""Oh My Pi's own threshold and cache lifetime, worked out as it does."""

from urllib.parse import urlsplit

from better_compact.history.tokens import overhead_tokens
from better_compact.hosts.bridge.protocol import Request
from better_compact.hosts.pi_family.situation import HostTerms, Model

_USUAL_RESERVE = 16_384
_RESERVE_SHARE = 0.15
_SHORT, _LONG = 300, 3_600
_KEEP_ALIVES = 3 * (_SHORT - 15)
"""No event reports these refreshes, so all three are taken to have happened."""


def terms_of(request: Request, model: Model) -> HostTerms:
    threshold = _threshold(request.maybe("compaction", dict) or {}, model.window) if model.window else None
    overhead = overhead_tokens(*(request.maybe("fixed", list) or ()))
    return HostTerms(threshold, _lifetime(request) if model.provider == "anthropic" else None, overhead)


def _threshold(settings: dict[str, float], window: int) -> int | None:
    if not settings.get("enabled", True):
        return None
    if (tokens := settings.get("thresholdTokens") or 0) > 0:
        return int(min(tokens, window))
    if (percent := settings.get("thresholdPercent") or 0) > 0:
        return int(window * min(percent, 99) / 100)
    share, chosen = int(window * _RESERVE_SHARE), settings.get("reserveTokens")
    reserve = max(share, _USUAL_RESERVE if chosen is None else chosen)
    is_impossible = reserve >= (window - share if chosen is None else window)
    return int(window - (share if is_impossible else reserve))


def _lifetime(request: Request) -> float | None:
    retention = request.maybe("retention", str)
    if retention == "none":
        return None
    if retention == "long" or (retention != "short" and request.maybe("oauth", bool)):
        return _LONG
    server = request.maybe("server", str)
    is_direct = not server or urlsplit(server).hostname == "api.anthropic.com"
    return _SHORT + _KEEP_ALIVES if is_direct else _SHORT
