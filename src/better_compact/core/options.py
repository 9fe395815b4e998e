"""What the person, or the program, has chosen: a preset, and the options beside it."""

from dataclasses import dataclass

from better_compact.errors import InvalidInput

LEAST_MAX_TOKENS = 1_000
MOST_KEPT_PATTERNS = 200


@dataclass(frozen=True, kw_only=True)
class Preset:
    """Percentages are of the model's window, counting the system prompt and tool definitions."""

    trigger_percent: float = 85
    target_percent: float = 35
    recent_tool_tokens: int = 40_000
    summarizer_concurrency: int = 4
    name: str = "custom"

    @property
    def cuts_when_it_pays(self) -> bool:
        """If so, the trigger is only a backstop, and each cut takes all of the Work."""
        return self.name == "auto"

    def __post_init__(self) -> None:
        if not 0 < self.target_percent < self.trigger_percent <= 100:
            raise InvalidInput(
                f"The target ({self.target_percent}%) must be above 0 and below the trigger "
                f"({self.trigger_percent}%), which is at most 100."
            )
        if self.recent_tool_tokens < 0 or self.summarizer_concurrency < 1:
            raise InvalidInput("The recent tool budget must be 0 or more, and the summarizer concurrency 1 or more.")


PRESETS = {
    preset.name: preset
    for preset in (
        Preset(name="auto"),
        Preset(name="light"),
        Preset(
            name="moderate", trigger_percent=75, target_percent=25, recent_tool_tokens=30_000, summarizer_concurrency=6
        ),
        Preset(name="max", trigger_percent=60, target_percent=15, recent_tool_tokens=12_000, summarizer_concurrency=8),
    )
}


def are_patterns(value: object) -> bool:
    if not isinstance(value, list | tuple) or len(value) > MOST_KEPT_PATTERNS:
        return False
    return all(isinstance(each, str) and each.strip() for each in value)


def preset_named(name: str) -> Preset:
    if name not in PRESETS:
        raise InvalidInput(f"Unknown preset {name!r}. Use one of: {', '.join(PRESETS)}.")
    return PRESETS[name]


@dataclass(frozen=True, kw_only=True)
class Options:
    """What the person, or the program, has chosen. Sizes are in the provider's tokens."""

    preset: Preset = PRESETS["auto"]
    max_tokens: int | None = None
    """A cap on the context, under every preset."""
    automatic: bool = True
    """When false, plans are replayed, and made only on request."""
    cuts_when_cold: bool = True
    cache_ttl: float | None = None
    """For a host that does not know the cache's lifetime."""
    cache_read_weight: float | None = None
    """What a cached token counts for, where that is not its share of the list price."""
    handover: bool = True
    """Whether the agent is asked for a note before a warm cut."""
    offers: bool = False
    """Whether a prompt that refers to something archived is followed by the best hits."""
    strict: bool = False
    """Whether a request that would go out over the window raises instead."""
    may_fold: bool = True
    """Whether steps may leave."""
    folds_large_calls: bool = False
    """Whether those with large calls may, even if no others do. A stub would leave all that they wrote."""
    keep_tokens: int | None = None
    """The size of the raw tail, in place of a share of the target."""
    target_tokens: int | None = None
    """A hard target in place of the preset's. Even the tail gives way to it."""
    keep: tuple[str, ...] = ()
    """Patterns for the tools and the paths whose results stay."""
    instructions: str = ""
    """What the person asked to keep."""
    relevance_threshold: float | None = None
    """Steps that bear less than this on the present task are left out of what is summarized. None for no filtering."""
