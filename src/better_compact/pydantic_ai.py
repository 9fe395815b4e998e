"""Compaction and recall for Pydantic AI. Needs the extra: pip install 'better-compact[pydantic-ai]'."""

from better_compact.frameworks.pydantic_ai import BetterCompactCapability

__all__ = ["BetterCompactCapability"]
