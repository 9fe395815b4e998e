"""What the proxy tells the person. Nothing here is ever given a header or a URL's query."""

import threading
from collections.abc import Callable
from contextlib import suppress

from better_compact.engine.status import Report
from better_compact.errors import Warnings


class Console:
    def __init__(self, write: Callable[[str], None], *, shadow: bool = False) -> None:
        self._write = write
        self._shadow = shadow
        self.warnings = Warnings()
        self._lock = threading.Lock()
        self._requests = self._raw_tokens = self._sent_tokens = 0

    def say(self, line: str) -> None:
        # A closed terminal is no reason to fail a request.
        with suppress(OSError, ValueError):
            self._write(line)

    def warn_once(self, line: str, topic: str = "") -> None:
        self.warnings.add(line, topic)
        self.warn()

    def warn(self, *taken: str) -> None:
        """Of all that is waiting, and of what a session has taken from there."""
        for line in (*taken, *self.warnings.take()):
            self.say(f"Warning: {line}")

    def record(self, session: str, report: Report) -> None:
        with self._lock:
            self._requests += 1
            self._raw_tokens += report.raw_tokens
            self._sent_tokens += report.tokens_after
        self.warn(*report.warnings)
        if report.compacted:
            verb = "would have compacted" if self._shadow else "compacted"
            self.say(f"{session}: {verb} {report.tokens_before:,} to {report.tokens_after:,} tokens ({report.reason})")
        elif self._shadow and report.tokens_after < report.raw_tokens:
            self.say(f"{session}: would have saved {report.raw_tokens - report.tokens_after:,} tokens")

    def sum_up(self) -> None:
        if self._raw_tokens:
            saved = self._raw_tokens - self._sent_tokens
            self.say(
                f"{'Would have saved' if self._shadow else 'Saved'} about {saved:,} of {self._raw_tokens:,} input "
                f"tokens ({saved / self._raw_tokens:.0%}) in {self._requests:,} requests."
            )
