"""Compaction and recall for Pydantic AI. It needs the extra `pydantic-ai`."""

from better_compact.frameworks.pydantic_ai import BetterCompactCapability

__all__ = ["BetterCompactCapability"]
