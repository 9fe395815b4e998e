"""Facts about models. Windows and prices come from the genai-prices table, which is slow to import."""

import re
from functools import cache
from typing import TYPE_CHECKING

from better_compact.errors import InvalidInput

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo

UNKNOWN_WINDOW = 10**9
"""Stands in for a window that a host does not tell. No request reaches its trigger."""

_CLAUDE_VERSION = re.compile(r"(?:opus|sonnet|haiku|fable|mythos)-(\d{1,2})(?:[-.](\d)(?!\d))?(?!\d)")
_FIRST_BINDING_VERSION = (5, 1)
_GPT_VERSION = re.compile(r"gpt-(\d{1,2})(?:\.(\d{1,2}))?")
_FIRST_GPT_WITH_LIFETIME = (5, 6)
_LONG_CONTEXT_SUFFIX = "[1m]"


def binds_reasoning(model: str | None) -> bool:
    """Whether the model ties each thinking block to everything before it."""
    version = _CLAUDE_VERSION.search((model or "").lower())
    return version is not None and (int(version[1]), int(version[2] or 0)) >= _FIRST_BINDING_VERSION


def usual_cache_ttl(model: str | None) -> float | None:
    """Seconds that the prompt cache lasts by default, where the provider states it."""
    name = (model or "").lower()
    if version := _GPT_VERSION.search(name):
        return 1_800 if (int(version[1]), int(version[2] or 0)) >= _FIRST_GPT_WITH_LIFETIME else None
    return 300 if "claude" in name else None


@cache
def model_info(model: str) -> "ModelInfo | None":
    from genai_prices.data_snapshot import get_snapshot

    # Gateways prefix the provider, and some spell Claude's versions with a dot.
    bare = model.removesuffix(_LONG_CONTEXT_SUFFIX).rpartition("/")[2]
    for name in (bare, bare.replace(".", "-")):
        try:
            return get_snapshot().find_provider_model(name, None, None, None)[1]
        except LookupError:
            continue
    return None


def known_window(model: str | None) -> int | None:
    if model and model.endswith(_LONG_CONTEXT_SUFFIX):
        return 1_000_000
    info = model_info(model) if model else None
    return info.context_window if info else None


def window_of(model: str | None) -> int:
    window = known_window(model)
    if not window:
        unknown = f"The context window of model {model!r} is not known" if model else "No model or window was given"
        raise InvalidInput(f"{unknown}. Give the window in tokens, as window=200_000 or --window 200000.")
    return window
