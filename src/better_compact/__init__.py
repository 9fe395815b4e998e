"""Staged, lossless context compaction for coding agents. Only the names in `__all__` are public."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from better_compact.compactor import Compactor, Result
    from better_compact.engine.report import Report
    from better_compact.errors import BetterCompactError, DoesNotFit, InvalidInput, StoreError, UnknownRef
    from better_compact.ladder.presets import Preset
    from better_compact.store.search import Hit

__all__ = [
    "BetterCompactError",
    "Compactor",
    "DoesNotFit",
    "Hit",
    "InvalidInput",
    "Preset",
    "Report",
    "Result",
    "StoreError",
    "UnknownRef",
]

# Imported on use, so that a command or a hook pays only for what it needs.
_HOMES = {
    "BetterCompactError": "errors",
    "Compactor": "compactor",
    "DoesNotFit": "errors",
    "Hit": "store.search",
    "InvalidInput": "errors",
    "Preset": "ladder.presets",
    "Report": "engine.report",
    "Result": "compactor",
    "StoreError": "errors",
    "UnknownRef": "errors",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
