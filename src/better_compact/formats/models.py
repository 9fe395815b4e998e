"""What a model's name tells, however a gateway spells it: its family, its rules and its cache."""

import re
from functools import lru_cache
from typing import NamedTuple

from better_compact.core.patterns import regex
from better_compact.core.rules import Rule

LONG_CONTEXT_SUFFIX = "[1m]"
_FIRST_BINDING_CLAUDE = (5, 1)
_FIRST_GPT_WITH_LIFETIME = (5, 6)
_FIRST_GPT_THAT_DROPS_REASONING = (6, 0)
_BEDROCK_PROFILE = "application-inference-profile"
_DEEPSEEK_CACHE_TTL = 86_400
"""It promises "hours to days"."""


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
_DATE = regex(r"-\d{4}-\d\d-\d\d")
_SELF_HOSTED = regex(
    r"(?:^|/)(?:ollama|lm[-_]?studio|llama[-_.]?cpp|(?:hosted_)?vllm|hf\.co)\w*[/:]"
    r"|:(?:latest|cloud|e?[\d.x]+b)(?![a-z])"
    r"|(?<![a-z0-9])(?:gguf|mlx|awq|gptq|distill|i?q\d_\w+|bf16|fp16)(?![a-z0-9])"
)
"""A local server's name, one of Ollama's tags, or a mark of repackaged weights."""
_RELEASE_WORDS = frozenset({"claude", "latest", "preview", "exp", "thinking"})


class ModelName(NamedTuple):
    bare: str
    """Without what a gateway or a cloud adds."""
    family: str = ""
    version: tuple[int, int] | None = None
    line: frozenset[str] = frozenset()
    """The words that tell one model of a generation from another, such as "opus" or "mini"."""
    is_self_hosted: bool = False
    """Open weights are served with any window and any cache, whatever their maker's own service has."""


@lru_cache(maxsize=1_024)
def parsed_name(model: str) -> ModelName:
    whole = model.lower().removesuffix(LONG_CONTEXT_SUFFIX)
    bare = _PLATFORM_SUFFIX.sub("", whole.rpartition("/")[2])
    # As in "openai:gpt-5" and "us.anthropic.claude-opus-5".
    start = max((at.end() for at in re.finditer(r"[.:](?=[a-z])", bare) if _FAMILY.match(bare, at.end())), default=0)
    found, is_self_hosted = _FAMILY.search(bare, start), bool(_SELF_HOSTED.search(whole))
    if found is None:
        in_path = _FAMILY.search(whole)
        return ModelName(bare, in_path.lastgroup or "" if in_path else "", is_self_hosted=is_self_hosted)
    bare = bare[start:] if found.lastgroup == "mistral" else bare[found.start() :]
    version = _VERSION.search(_DATE.sub("", bare))
    line = frozenset(re.findall(r"[a-z]{3,}", bare)) - _RELEASE_WORDS
    numbers = (int(version[1]), int(version[2] or 0)) if version else None
    # Claude's weights are not open, whatever gateway serves it.
    return ModelName(bare, found.lastgroup or "", numbers, line, is_self_hosted and found.lastgroup != "claude")


def family_of(model: str | None) -> str:
    """Such as "claude" or "deepseek". Empty for a name that does not tell."""
    return parsed_name(model or "").family


def binds_reasoning(model: str | None) -> bool:
    """Whether an edit of the history voids the model's reasoning after it, be that by a refusal or in silence."""
    name = parsed_name(model or "")
    drops_it = name.family == "gpt" and (name.version or (0, 0)) >= _FIRST_GPT_THAT_DROPS_REASONING
    return drops_it or _refuses_stale_thinking(model or "")


def _refuses_stale_thinking(model: str) -> bool:
    """A name with no version may stand for the newest. A Bedrock profile does not even tell the maker."""
    name = parsed_name(model)
    if name.family == "claude":
        return name.version is None or name.version >= _FIRST_BINDING_CLAUDE
    return _BEDROCK_PROFILE in model


def rules_of(model: str) -> Rule:
    """They follow the model, whatever dialect it is reached in."""
    name = parsed_name(model)
    if _refuses_stale_thinking(model):
        return Rule.REASONING_BINDS_PREFIX
    # Mistral's rule is in the chat template that comes with the weights. DeepSeek's is its service's own.
    if name.family == "mistral":
        return Rule.ROLES_ALTERNATE
    return Rule.REASONING_STAYS_WITH_REPLY if name.family == "deepseek" and not name.is_self_hosted else Rule.NONE


def usual_cache_ttl(model: str | None) -> float | None:
    """Seconds that the prompt cache lasts by default, where the provider states it."""
    name = parsed_name(model or "")
    if name.is_self_hosted:
        return None
    if name.family == "gpt":
        return 1_800 if (name.version or (0, 0)) >= _FIRST_GPT_WITH_LIFETIME else None
    return {"claude": 300, "deepseek": _DEEPSEEK_CACHE_TTL}.get(name.family)
