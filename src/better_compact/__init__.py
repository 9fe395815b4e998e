"""Staged, lossless context compaction for coding agents. Only the names in `__all__` are public."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from better_compact.core.policy import Preset
    from better_compact.engine.compactor import Compactor, RelevanceJudge, Result
    from better_compact.engine.fit import FitConfig, Fitted, fit
    from better_compact.engine.status import Report
    from better_compact.errors import BetterCompactError, DoesNotFit, InvalidInput, StoreError, UnknownRef
    from better_compact.store import Hit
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
    "Compactor": "engine.compactor",
    "DoesNotFit": "errors",
    "FitConfig": "engine.fit",
    "Fitted": "engine.fit",
    "Hit": "store",
    "InvalidInput": "errors",
    "OpenAIModel": "summaries.transports",
    "Preset": "core.policy",
    "RelevanceJudge": "engine.compactor",
    "Report": "engine.status",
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
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
