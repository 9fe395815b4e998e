"""What the proxy tells the person. Nothing here is ever given a header or a URL's query."""

import json
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from datetime import UTC, datetime

from better_compact.engine.report import Report
from better_compact.errors import Log, Warnings


class Console:
    def __init__(
        self, write: Callable[[str], None], *, shadow: bool = False, as_json: bool = False, log: Log | None = None
    ) -> None:
        self._write = write
        self._shadow, self._as_json = shadow, as_json
        self.warnings = Warnings(log)
        self._lock = threading.Lock()
        self._requests = self._raw_tokens = self._sent_tokens = 0

    def say(self, line: str, event: str, **facts: object) -> None:
        """`event` and `facts` are for programs that read the log."""
        if self._as_json:
            now = datetime.now(UTC).isoformat(timespec="milliseconds")
            level = "warning" if event in ("warning", "broken") else "info"
            line = json.dumps({"time": now, "level": level, "event": event, "message": line, **facts}, default=str)
        elif event == "warning":
            line = f"Warning: {line}"
        # A closed terminal is no reason to fail a request.
        with suppress(OSError, ValueError):
            self._write(line)

    def warn_once(self, line: str, topic: str = "") -> None:
        self.warnings.add(line, topic)
        self.warn()

    def warn(self, *taken: str) -> None:
        """Of all that is waiting, and of what a session has taken from there."""
        for line in (*taken, *self.warnings.take()):
            self.say(line, "warning")

    def record(self, session: str, report: Report) -> None:
        with self._lock:
            self._requests += 1
            self._raw_tokens += report.raw_tokens
            self._sent_tokens += report.tokens_after
        self.warn(*report.warnings)
        if report.compacted:
            verb = "would have compacted" if self._shadow else "compacted"
            event, news = "cut", f"{verb} {report.tokens_before:,} to {report.tokens_after:,} tokens ({report.reason})"
            if not self._shadow:
                news += ", with a hand-over note" if report.note else f", with no hand-over note: {report.without_note}"
        elif self._shadow and report.tokens_after < report.raw_tokens:
            event, news = "replay", f"would have saved {report.raw_tokens - report.tokens_after:,} tokens"
        else:
            return
        # A log must hold nothing of the conversation, since erasing a session does not reach it.
        facts = asdict(report) | {"note": bool(report.note)}
        self.say(f"{session}: {news}", event, session=session, shadow=self._shadow, report=facts)

    def take_back(self, report: Report) -> None:
        """A request that the provider refused has saved nothing."""
        with self._lock:
            self._requests -= 1
            self._raw_tokens -= report.raw_tokens
            self._sent_tokens -= report.tokens_after

    def sum_up(self) -> None:
        if self._raw_tokens:
            saved = self._raw_tokens - self._sent_tokens
            self.say(
                f"{'Would have saved' if self._shadow else 'Saved'} about {saved:,} of {self._raw_tokens:,} input "
                f"tokens ({saved / self._raw_tokens:.0%}) in {self._requests:,} requests.",
                "total",
                requests=self._requests,
                raw_tokens=self._raw_tokens,
                sent_tokens=self._sent_tokens,
            )
