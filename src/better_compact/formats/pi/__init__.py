"""The messages of pi and of Oh My Pi, and the session entries that hold them."""

from better_compact.formats.pi.messages import FORMAT

__all__ = ["FORMAT"]
