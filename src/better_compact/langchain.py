"""Compaction and recall for LangChain's `create_agent`. It needs the extra `langchain`."""

from better_compact.frameworks.langchain import BetterCompactMiddleware

__all__ = ["BetterCompactMiddleware"]
