"""What the proxy tells the person. Nothing here is ever given a header or a URL's query."""

import threading
from collections.abc import Callable
from contextlib import suppress

from better_compact.engine.report import Report

_MOST_REMEMBERED = 1_000


class Console:
    def __init__(self, write: Callable[[str], None], *, shadow: bool = False) -> None:
        self._write = write
        self._shadow = shadow
        self._told: set[str] = set()
        self._lock = threading.Lock()
        self._requests = self._raw_tokens = self._sent_tokens = 0

    def say(self, line: str) -> None:
        # A closed terminal is no reason to fail a request.
        with suppress(OSError, ValueError):
            self._write(line)

    def warn_once(self, line: str, topic: str = "") -> None:
        with self._lock:
            if (topic or line) in self._told or len(self._told) >= _MOST_REMEMBERED:
                return
            self._told.add(topic or line)
        self.say(f"Warning: {line}")

    def record(self, session: str, report: Report) -> None:
        with self._lock:
            self._requests += 1
            self._raw_tokens += report.raw_tokens
            self._sent_tokens += report.tokens_after
        for warning in report.warnings:
            self.warn_once(warning)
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
