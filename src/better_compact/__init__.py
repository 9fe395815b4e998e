"""Staged, lossless context compaction for coding agents. Only the names in `__all__` are public."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from better_compact.core.options import Preset
    from better_compact.engine.compactor import Compactor, Result
    from better_compact.engine.fit import Fitted, fit
    from better_compact.engine.fit_config import FitConfig
    from better_compact.engine.relevance_judge import RelevanceJudge
    from better_compact.engine.report import Report
    from better_compact.errors import BetterCompactError, DoesNotFit, InvalidInput, StoreError, UnknownRef
    from better_compact.store import Hit
    from better_compact.summaries.exchange import SummaryError, SummaryReply, SummaryRequest
    from better_compact.summaries.summarizer import Summarizer
    from better_compact.summaries.transports import AnthropicModel, OpenAIModel

__version__: str
_MANIFEST = "hosts/claude_code/plugin/.claude-plugin/plugin.json"

__all__ = [
    "AnthropicModel",
    "BetterCompactError",
    "Compactor",
    "DoesNotFit",
    "FitConfig",
    "Fitted",
    "Hit",
    "InvalidInput",
    "OpenAIModel",
    "Preset",
    "RelevanceJudge",
    "Report",
    "Result",
    "StoreError",
    "Summarizer",
    "SummaryError",
    "SummaryReply",
    "SummaryRequest",
    "UnknownRef",
    "fit",
]

# Imported on use, so that a command or a hook pays only for what it needs.
_HOMES = {
    "AnthropicModel": "summaries.transports",
    "BetterCompactError": "errors",
    "Compactor": "engine.compactor",
    "DoesNotFit": "errors",
    "FitConfig": "engine.fit_config",
    "Fitted": "engine.fit",
    "Hit": "store",
    "InvalidInput": "errors",
    "OpenAIModel": "summaries.transports",
    "Preset": "core.options",
    "RelevanceJudge": "engine.relevance_judge",
    "Report": "engine.report",
    "Result": "engine.compactor",
    "StoreError": "errors",
    "Summarizer": "summaries.summarizer",
    "SummaryError": "summaries.exchange",
    "SummaryReply": "summaries.exchange",
    "SummaryRequest": "summaries.exchange",
    "UnknownRef": "errors",
    "fit": "engine.fit",
}


def __getattr__(name: str) -> object:
    if name == "__version__":
        import json
        from pathlib import Path

        # The package's own metadata takes longer to load than a hook takes to answer.
        return json.loads((Path(__file__).parent / _MANIFEST).read_bytes())["version"]
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
