"""One session's summaries in the making. Each ends in the store, and none ever touches a plan."""

import threading
from collections.abc import Callable, Mapping
from functools import partial

from better_compact.core.text import one_line
from better_compact.errors import InvalidInput, StoreError, Warnings
from better_compact.summaries.exchange import Cancellation, Cancelled, Rejected, SummaryError
from better_compact.summaries.relay import Unanswered
from better_compact.summaries.summarizer import SpendingTotal, start_thread

Job = Callable[[Cancellation], None]


def check_wait(seconds: float) -> None:
    if not (isinstance(seconds, int | float) and seconds >= 0):
        raise InvalidInput(f"wait must be a number of seconds, not {seconds!r}.")


class SummaryJobs:
    """Safe to share between threads."""

    def __init__(self, warnings: Warnings) -> None:
        self.spent = SpendingTotal()
        self._changed = threading.Condition()
        self._running: dict[str, Cancellation] = {}
        self._warnings = warnings

    @property
    def pending(self) -> int:
        return len(self._running)

    def run_only(self, jobs: Mapping[str, Job]) -> None:
        """Start those of `jobs` that are not running, and cancel all others."""
        with self._changed:
            unwanted = [self._running.pop(key) for key in list(self._running) if key not in jobs]
            for key, job in jobs.items():
                if key not in self._running:
                    self._running[key] = cancellation = Cancellation()
                    start_thread(partial(self._run, key, job, cancellation))
            self._changed.notify_all()
        for cancellation in unwanted:
            cancellation.cancel()

    def cancel(self) -> None:
        self.run_only({})

    def wait(self, seconds: float | None, cancellation: Cancellation | None = None) -> bool:
        """True if nothing is left running. A cancellation, or an interrupt, cancels all that is."""
        try:
            with (cancellation or Cancellation()).calling(self.cancel), self._changed:
                limit = None if seconds is None else min(seconds, threading.TIMEOUT_MAX)
                return self._changed.wait_for(lambda: not self._running, limit)
        except KeyboardInterrupt:
            self.cancel()
            raise

    def _run(self, key: str, job: Job, cancellation: Cancellation) -> None:
        try:
            job(cancellation)
        except (Cancelled, Unanswered):
            pass
        except Exception as error:
            self._warn_once(error)
        finally:
            with self._changed:
                if self._running.get(key) is cancellation:
                    del self._running[key]
                self._changed.notify_all()

    def _warn_once(self, error: Exception) -> None:
        if isinstance(error, Rejected):
            cause = f"the side model's reply {error}"
        else:
            cause = str(error) if isinstance(error, SummaryError | StoreError) else repr(error)
            if not isinstance(error, SummaryError):
                self._warnings.explain(error)
        text = f"No summary: {one_line(cause, 300).rstrip('.')}. The record stands without it."
        self._warnings.add(text, f"summary {type(error).__name__}")
