"""When to compact, and how deeply."""

from dataclasses import dataclass

from better_compact.errors import InvalidInput


@dataclass(frozen=True, kw_only=True)
class Preset:
    """Percentages are of the model's window, counting the system prompt and tool definitions."""

    trigger_percent: float = 85
    target_percent: float = 35
    recent_tool_tokens: int = 40_000
    summarizer_concurrency: int = 4
    name: str = "custom"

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
        Preset(name="light"),
        Preset(
            name="moderate", trigger_percent=75, target_percent=25, recent_tool_tokens=30_000, summarizer_concurrency=6
        ),
        Preset(name="max", trigger_percent=60, target_percent=15, recent_tool_tokens=12_000, summarizer_concurrency=8),
    )
}


def preset_named(name: str) -> Preset:
    if name not in PRESETS:
        raise InvalidInput(f"Unknown preset {name!r}. Use one of: {', '.join(PRESETS)}.")
    return PRESETS[name]
