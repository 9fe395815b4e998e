"""Compaction and recall for the OpenAI Agents SDK. It needs the extra `openai-agents`."""

from better_compact.frameworks.openai_agents import BetterCompactRunner

__all__ = ["BetterCompactRunner"]
