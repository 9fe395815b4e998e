"""Compaction and recall for the OpenAI Agents SDK. Needs the extra: pip install 'better-compact[openai-agents]'."""

from better_compact.frameworks.openai_agents import BetterCompactRunner

__all__ = ["BetterCompactRunner"]
