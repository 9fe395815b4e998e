"""Every setting, with its default, its rule and the sentence that explains it."""

from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Literal, TypeVar

from better_compact.core.options import LEAST_MAX_TOKENS, PRESETS, Options, Preset
from better_compact.settings.rules import Choice, Flag, Number, Patterns, Rule, Text

T = TypeVar("T")
_LIGHT = PRESETS["light"]


def _setting(default: T, rule: Rule, about: str) -> T:
    return field(default=default, metadata={"rule": rule, "about": about})


@dataclass(frozen=True, kw_only=True)
class Settings:
    enabled: bool = _setting(True, Flag(), "When false, requests go out as they would without Better Compact.")
    debug: bool = _setting(False, Flag(), "Write each decision to the host's log.")
    automatic: bool = _setting(True, Flag(), "Compact without being asked. When false, only a command compacts.")
    preset: str = _setting("auto", Choice(*PRESETS, "custom"), "When to compact, and how deeply.")
    max_tokens: int | None = _setting(
        None, Number(LEAST_MAX_TOKENS, 100_000_000, whole=True), "A cap on the context in tokens, under every preset."
    )
    keep: tuple[str, ...] = _setting((), Patterns(), "Tools and path patterns whose results stay through a cut.")
    handover: bool = _setting(True, Flag(), "Before a cut, ask the session's model for a note to carry on from.")
    trim_unused: bool = _setting(True, Flag(), "Move tools, skills and agents that you never use out of view.")
    cache_read_weight: float | None = _setting(
        None, Number(0, 1), "What a cached token counts for beside a new one, in place of its price."
    )
    offer_recall: bool = _setting(
        False, Flag(), "After a prompt that refers to something archived, add the best hits and their refs."
    )

    trigger_percent: float = _setting(
        _LIGHT.trigger_percent, Number(1, 100), "The custom preset compacts at this share of the window."
    )
    target_percent: float = _setting(
        _LIGHT.target_percent, Number(1, 99), "The custom preset aims at this share, which must be below the trigger."
    )
    recent_tool_tokens: int = _setting(
        _LIGHT.recent_tool_tokens,
        Number(0, 10_000_000, whole=True),
        "Tokens of recent tool traffic that the custom preset prunes last.",
    )
    summarizer_concurrency: int = _setting(
        _LIGHT.summarizer_concurrency, Number(1, 64, whole=True), "Summaries that the custom preset runs at once."
    )

    summary_effort: Literal["inherit", "low", "medium", "high", "max"] = _setting(
        "inherit", Choice("inherit", "low", "medium", "high", "max"), "How hard the model thinks about a summary."
    )
    relevance_filtering: bool = _setting(
        False, Flag(), "Leave what does not bear on the present task out of a summary's input."
    )
    relevance_threshold: float = _setting(0.5, Number(0, 1), "Relevance filtering leaves out what scores below this.")

    idle_enabled: bool = _setting(True, Flag(), "Compact when the prompt cache has expired.")
    cache_ttl: float | None = _setting(
        None, Number(1, 604_800), "Seconds that the prompt cache lasts, for a model whose lifetime is not known."
    )

    side_provider: Literal["anthropic", "openai"] | None = _setting(
        None, Choice("anthropic", "openai"), "The side model's API. `openai` is any server compatible with it."
    )
    side_model: str | None = _setting(None, Text(r"\S+", "a model's name"), "The model that writes summaries.")
    side_base_url: str | None = _setting(
        None, Text(r"https?://\S+", "an http or https URL"), "The side model's server, if not the provider's own."
    )
    side_window: int | None = _setting(
        None, Number(2_000, 100_000_000, whole=True), "The side model's window in tokens, where it is not known."
    )
    side_key_variable: str | None = _setting(
        None,
        Text(r"[A-Za-z_][A-Za-z0-9_]*", "the name of an environment variable"),
        "The environment variable that holds the side model's key.",
    )

    omp_compaction_owner: Literal["better-compact", "omp"] = _setting(
        "better-compact", Choice("better-compact", "omp"), "Who answers Oh My Pi's compaction in new sessions."
    )

    commands_enabled: bool = _setting(True, Flag(), "Offer the /better-compact commands.")
    allow_subagents: bool = _setting(False, Flag(), "Compact subagents' sessions too.")
    permission: Literal["allow", "ask", "deny"] = _setting(
        "allow", Choice("allow", "ask", "deny"), "Whether Better Compact may compact, must ask first, or may not."
    )
    auto_update: bool = _setting(False, Flag(), "Accepted, and does nothing.")

    @property
    def chosen_preset(self) -> Preset:
        return PRESETS.get(self.preset) or Preset(
            trigger_percent=self.trigger_percent,
            target_percent=self.target_percent,
            recent_tool_tokens=self.recent_tool_tokens,
            summarizer_concurrency=self.summarizer_concurrency,
        )

    @cached_property
    def options(self) -> Options:
        return Options(
            preset=self.chosen_preset,
            max_tokens=self.max_tokens,
            automatic=self.automatic and self.permission == "allow",
            keep=self.keep,
            handover=self.handover,
            cache_read_weight=self.cache_read_weight,
            offers=self.offer_recall,
            cuts_when_cold=self.idle_enabled,
            cache_ttl=self.cache_ttl,
            relevance_threshold=self.relevance_threshold if self.relevance_filtering else None,
        )


RULES: dict[str, Rule] = {each.name: each.metadata["rule"] for each in fields(Settings)}
ABOUT: dict[str, str] = {each.name: each.metadata["about"] for each in fields(Settings)}
