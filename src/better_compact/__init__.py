"""Staged, lossless context compaction for coding agents. Only the names in `__all__` are public."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from better_compact.compactor import Compactor, Result
    from better_compact.engine.report import Report
    from better_compact.errors import BetterCompactError, DoesNotFit, InvalidInput, StoreError, UnknownRef
    from better_compact.fitting.config import FitConfig
    from better_compact.fitting.fitter import Fitted, fit
    from better_compact.judge import RelevanceJudge
    from better_compact.ladder.presets import Preset
    from better_compact.store.search import Hit
    from better_compact.summaries.exchange import SummaryError, SummaryReply, SummaryRequest
    from better_compact.summaries.summarizer import Summarizer
    from better_compact.summaries.transports import AnthropicModel, OpenAIModel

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
    "Compactor": "compactor",
    "DoesNotFit": "errors",
    "FitConfig": "fitting.config",
    "Fitted": "fitting.fitter",
    "Hit": "store.search",
    "InvalidInput": "errors",
    "OpenAIModel": "summaries.transports",
    "Preset": "ladder.presets",
    "RelevanceJudge": "judge",
    "Report": "engine.report",
    "Result": "compactor",
    "StoreError": "errors",
    "Summarizer": "summaries.summarizer",
    "SummaryError": "summaries.exchange",
    "SummaryReply": "summaries.exchange",
    "SummaryRequest": "summaries.exchange",
    "UnknownRef": "errors",
    "fit": "fitting.fitter",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
