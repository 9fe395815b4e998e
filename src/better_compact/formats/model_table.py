"""Windows and list prices, from the genai-prices table or a model's nearest relative in it. It is slow to import."""

from datetime import UTC, datetime
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

from better_compact.core.patterns import regex
from better_compact.core.prices import LONG_TTL, Prices, Tier
from better_compact.errors import InvalidInput
from better_compact.formats.models import LONG_CONTEXT_SUFFIX, ModelName, family_of, parsed_name

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo

UNKNOWN_WINDOW = 10**9
"""Stands in for a window that a host does not tell. No request reaches its trigger."""
_GPT_5_WINDOW, _GPT_5_INPUT_LIMIT = 400_000, 272_000
_SIZE = regex(r"\d+b\b")
_MAKERS = ("anthropic", "deepseek", "google", "minimax", "mistral", "moonshotai", "openai", "x-ai", "zhipuai")
_NOT_FOR_AGENTS = frozenset({"audio", "embedding", "image", "live", "ocr", "oss", "realtime", "transcribe", "tts"})


def load_table() -> None:
    """For a server, so that no request waits for it."""
    _table()


def model_info(model: str) -> "ModelInfo | None":
    """The table's entry for the model, else for its nearest relative."""
    return _listed(model) or _relative(model)


def is_assumed(model: str | None) -> bool:
    """Whether the model's window or prices are those of a relative, because the table lacks its own."""
    if not model:
        return False
    listed = _listed(model)
    return not (listed and listed.context_window) and _relative(model) is not None


def known_window(model: str | None) -> int | None:
    """The most that a request may hold. For some models that is less than the context window."""
    if not model:
        return None
    if model.endswith(LONG_CONTEXT_SUFFIX):
        return 1_000_000
    listed = _listed(model)
    info = listed if listed and listed.context_window else _relative(model)
    return input_limit(model, info.context_window) if info and info.context_window else None


def input_limit(model: str | None, window: int) -> int:
    """What a request may take of a context window. GPT-5's keeps 128,000 tokens for the reply, used or not."""
    return _GPT_5_INPUT_LIMIT if window == _GPT_5_WINDOW and family_of(model) == "gpt" else window


def window_of(model: str | None) -> int:
    window = known_window(model)
    if not window:
        unknown = f"The context window of model {model!r} is not known" if model else "No model or window was given"
        raise InvalidInput(f"{unknown}. Give the window in tokens, as window=200_000 or --window 200000.")
    return window


@lru_cache(maxsize=1_024)
def _listed(model: str) -> "ModelInfo | None":
    from genai_prices.data_snapshot import get_snapshot

    name = parsed_name(model)
    if name.is_self_hosted:
        return None
    # Some gateways spell Claude's versions with a dot.
    for spelling in (name.bare, name.bare.replace(".", "-")):
        try:
            info = get_snapshot().find_provider_model(spelling, None, None, None)[1]
        except LookupError:
            continue
        # The table matches by prefix, and so takes a later version, or another size, for the one that it knows.
        if _SIZE.findall(name.bare) not in ([], _SIZE.findall(info.id.lower())):
            continue
        version = parsed_name(info.id).version
        if not (name.version and version and name.version > version and _relative(model) not in (None, info)):
            return info
    return None


@lru_cache(maxsize=1_024)
def _relative(model: str) -> "ModelInfo | None":
    """Of the same line if there is one, and then the newest that is not newer."""
    name = parsed_name(model)
    version = name.version
    if version is None or name.line & _NOT_FOR_AGENTS or name.is_self_hosted or _SIZE.search(name.bare):
        return None

    def likeness(entry: "tuple[ModelName, ModelInfo]") -> tuple[object, ...]:
        other, its_version = entry[0], entry[0].version or (0, 0)
        is_older = its_version <= version
        nearness = its_version if is_older else tuple(-number for number in its_version)
        same_line = len(other.line & name.line) if version[0] - its_version[0] <= 2 else 0
        return is_older, same_line, nearness, -len(other.line - name.line)

    relatives = [entry for entry in _table() if entry[0].family == name.family]
    return max(relatives, key=likeness)[1] if relatives else None


@cache
def _table() -> "list[tuple[ModelName, ModelInfo]]":
    """The makers' own models for agents, where their window is known."""
    from genai_prices.data_snapshot import get_snapshot

    return [
        (name, info)
        for provider in get_snapshot().providers
        for info in provider.models
        if provider.id in _MAKERS and provider.model_match and provider.model_match.is_match(info.id.lower())
        if info.context_window
        if (name := parsed_name(info.id)).version and not name.line & _NOT_FOR_AGENTS
    ]


@lru_cache(maxsize=256)
def list_prices(model: str | None, cache_ttl: float | None, speed: str = "") -> Prices | None:
    """For a cache of that lifetime, and a `speed` such as "fast", "priority" or "flex". None where they are unknown."""
    info = model_info(model) if model else None
    if info is None:
        return None
    # Some hosts and gateways offer fast mode as a model of its own.
    speed = speed or ("fast" if "fast" in parsed_name(model or "").line else "")
    listed = info.get_prices(datetime.now(UTC), {"speed": speed, "service_tier": speed} if speed else None)
    if not listed.input_mtok:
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
