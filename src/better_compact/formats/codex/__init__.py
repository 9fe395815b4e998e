"""Codex's history: items of the Responses API, bare or in the lines of a rollout."""

from better_compact.formats.codex.items import FORMAT

__all__ = ["FORMAT"]
