"""Compaction and recall for LangChain's `create_agent`. Needs the extra: pip install 'better-compact[langchain]'."""

from better_compact.frameworks.langchain import BetterCompactMiddleware

__all__ = ["BetterCompactMiddleware"]
