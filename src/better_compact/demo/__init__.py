"""A made-up Claude Code session: a day's work on an invoicing service, with its pauses. Always the same."""

from better_compact.demo.story import SESSION_ID, write_session

__all__ = ["SESSION_ID", "write_session"]
