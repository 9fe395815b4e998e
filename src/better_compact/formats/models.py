"""Facts about models. Windows and prices come from the genai-prices table, which is slow to import."""

import re
from datetime import UTC, datetime
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from better_compact.core.patterns import regex
from better_compact.core.prices import LONG_TTL, Prices, Tier
from better_compact.core.rules import Rule
from better_compact.errors import InvalidInput

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo

UNKNOWN_WINDOW = 10**9
"""Stands in for a window that a host does not tell. No request reaches its trigger."""

_LONG_CONTEXT_SUFFIX = "[1m]"
_GPT_5_WINDOW, _GPT_5_INPUT_LIMIT = 400_000, 272_000
_FIRST_BINDING_CLAUDE = (5, 1)
_FIRST_GPT_WITH_LIFETIME = (5, 6)
_FIRST_GPT_THAT_DROPS_REASONING = (6, 0)
_BEDROCK_PROFILE = "application-inference-profile"
_DEEPSEEK_CACHE_TTL = 86_400
"""It promises "hours to days"."""


# A model's name, however a gateway spells it.


_FAMILIES = {
    "claude": r"claude|(?:opus|sonnet|haiku|fable|mythos)(?=-\d|-latest|(?:plan)?$)",
    "gpt": r"gpt(?=-)|o[134](?![a-z0-9])",
    "gemini": "gemini",
    "deepseek": "deepseek",
    "mistral": r"(?:mi|code|dev|magi|mini)stral|[mp]ixtral",
    "grok": "grok",
    "kimi": "kimi",
    "glm": "glm",
    "minimax": "minimax",
    "qwen": "qwen",
}
_FAMILY = regex(rf"(?<![a-z0-9])(?:{'|'.join(f'(?P<{name}>{words})' for name, words in _FAMILIES.items())})")
_VERSION = regex(r"(?<![a-z\d])[vkm]?(\d{1,2})(?:[-.](\d{1,2}))?(?![\da-z])")
_PLATFORM_SUFFIX = regex(r"(?:-v?\d+(?::\d+)+|(?<=\d)-v1|@[\w-]+|:[a-z]+|:\d+)$")
_SIZE = regex(r"\d+b\b")
_DATE = regex(r"-\d{4}-\d\d-\d\d")
_SELF_HOSTED = regex(
    r"(?:^|/)(?:ollama|lm[-_]?studio|llama[-_.]?cpp|(?:hosted_)?vllm|hf\.co)\w*[/:]"
    r"|:(?:latest|cloud|e?[\d.x]+b)(?![a-z])"
    r"|(?<![a-z0-9])(?:gguf|mlx|awq|gptq|distill|i?q\d_\w+|bf16|fp16)(?![a-z0-9])"
)
"""A local server's name, one of Ollama's tags, or a mark of repackaged weights."""
_MAKERS = ("anthropic", "deepseek", "google", "minimax", "mistral", "moonshotai", "openai", "x-ai", "zhipuai")
_RELEASE_WORDS = frozenset({"claude", "latest", "preview", "exp", "thinking"})
_NOT_FOR_AGENTS = frozenset({"audio", "embedding", "image", "live", "ocr", "oss", "realtime", "transcribe", "tts"})


class _Name(NamedTuple):
    bare: str
    """Without what a gateway or a cloud adds."""
    family: str = ""
    version: tuple[int, int] | None = None
    line: frozenset[str] = frozenset()
    """The words that tell one model of a generation from another, such as "opus" or "mini"."""
    is_self_hosted: bool = False
    """Open weights are served with any window and any cache, whatever their maker's own service has."""


@lru_cache(maxsize=1_024)
def _parsed(model: str) -> _Name:
    whole = model.lower().removesuffix(_LONG_CONTEXT_SUFFIX)
    bare = _PLATFORM_SUFFIX.sub("", whole.rpartition("/")[2])
    # As in "openai:gpt-5" and "us.anthropic.claude-opus-5".
    start = max((at.end() for at in re.finditer(r"[.:](?=[a-z])", bare) if _FAMILY.match(bare, at.end())), default=0)
    found, is_self_hosted = _FAMILY.search(bare, start), bool(_SELF_HOSTED.search(whole))
    if found is None:
        in_path = _FAMILY.search(whole)
        return _Name(bare, in_path.lastgroup or "" if in_path else "", is_self_hosted=is_self_hosted)
    bare = bare[start:] if found.lastgroup == "mistral" else bare[found.start() :]
    version = _VERSION.search(_DATE.sub("", bare))
    line = frozenset(re.findall(r"[a-z]{3,}", bare)) - _RELEASE_WORDS
    numbers = (int(version[1]), int(version[2] or 0)) if version else None
    # Claude's weights are not open, whatever gateway serves it.
    return _Name(bare, found.lastgroup or "", numbers, line, is_self_hosted and found.lastgroup != "claude")


def family_of(model: str | None) -> str:
    """Such as "claude" or "deepseek". Empty for a name that does not tell."""
    return _parsed(model or "").family


def binds_reasoning(model: str | None) -> bool:
    """Whether an edit of the history voids the model's reasoning after it, be that by a refusal or in silence."""
    name = _parsed(model or "")
    drops_it = name.family == "gpt" and (name.version or (0, 0)) >= _FIRST_GPT_THAT_DROPS_REASONING
    return drops_it or _refuses_stale_thinking(model or "")


def _refuses_stale_thinking(model: str) -> bool:
    """A name with no version may stand for the newest. A Bedrock profile does not even tell the maker."""
    name = _parsed(model)
    if name.family == "claude":
        return name.version is None or name.version >= _FIRST_BINDING_CLAUDE
    return _BEDROCK_PROFILE in model


def rules_of(model: str) -> Rule:
    """They follow the model, whatever dialect it is reached in."""
    name = _parsed(model)
    if _refuses_stale_thinking(model):
        return Rule.REASONING_BINDS_PREFIX
    # Mistral's rule is in the chat template that comes with the weights. DeepSeek's is its service's own.
    if name.family == "mistral":
        return Rule.ROLES_ALTERNATE
    return Rule.REASONING_STAYS_WITH_REPLY if name.family == "deepseek" and not name.is_self_hosted else Rule.NONE


def usual_cache_ttl(model: str | None) -> float | None:
    """Seconds that the prompt cache lasts by default, where the provider states it."""
    name = _parsed(model or "")
    if name.is_self_hosted:
        return None
    if name.family == "gpt":
        return 1_800 if (name.version or (0, 0)) >= _FIRST_GPT_WITH_LIFETIME else None
    return {"claude": 300, "deepseek": _DEEPSEEK_CACHE_TTL}.get(name.family)


# The table, and the nearest relative where it lags.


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
    if model.endswith(_LONG_CONTEXT_SUFFIX):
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

    name = _parsed(model)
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
        version = _parsed(info.id).version
        if not (name.version and version and name.version > version and _relative(model) not in (None, info)):
            return info
    return None


@lru_cache(maxsize=1_024)
def _relative(model: str) -> "ModelInfo | None":
    """Of the same line if there is one, and then the newest that is not newer."""
    name = _parsed(model)
    version = name.version
    if version is None or name.line & _NOT_FOR_AGENTS or name.is_self_hosted or _SIZE.search(name.bare):
        return None

    def likeness(entry: "tuple[_Name, ModelInfo]") -> tuple[object, ...]:
        other, its_version = entry[0], entry[0].version or (0, 0)
        is_older = its_version <= version
        nearness = its_version if is_older else tuple(-number for number in its_version)
        same_line = len(other.line & name.line) if version[0] - its_version[0] <= 2 else 0
        return is_older, same_line, nearness, -len(other.line - name.line)

    relatives = [entry for entry in _table() if entry[0].family == name.family]
    return max(relatives, key=likeness)[1] if relatives else None


@cache
def _table() -> "list[tuple[_Name, ModelInfo]]":
    """The makers' own models for agents, where their window is known."""
    from genai_prices.data_snapshot import get_snapshot

    return [
        (name, info)
        for provider in get_snapshot().providers
        for info in provider.models
        if provider.id in _MAKERS and provider.model_match and provider.model_match.is_match(info.id.lower())
        if info.context_window
        if (name := _parsed(info.id)).version and not name.line & _NOT_FOR_AGENTS
    ]


# What a model's tokens cost, at list prices.


@lru_cache(maxsize=256)
def list_prices(model: str | None, cache_ttl: float | None, speed: str = "") -> Prices | None:
    """For a cache of that lifetime, and a `speed` such as "fast", "priority" or "flex". None where they are unknown."""
    info = model_info(model) if model else None
    if info is None:
        return None
    # Some hosts and gateways offer fast mode as a model of its own.
    speed = speed or ("fast" if "fast" in _parsed(model or "").line else "")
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
