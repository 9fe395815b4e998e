"""A session's side model, and the summaries that it is writing."""

from typing import TYPE_CHECKING

from better_compact.errors import InvalidInput, Warnings

if TYPE_CHECKING:
    # These are imported on use, because most sessions have no side model.
    from better_compact.settings import Loaded
    from better_compact.summaries.exchange import Transport
    from better_compact.summaries.jobs import SummaryJobs
    from better_compact.summaries.summarizer import Summarizer


class SideWork:
    def __init__(self, warnings: Warnings, summarizer: "Summarizer | None") -> None:
        self.summarizer = summarizer
        self._warnings = warnings
        self._jobs: SummaryJobs | None = None
        self._followed: object = None

    @property
    def jobs(self) -> "SummaryJobs | None":
        """A session has some once it has had a side model."""
        if self.summarizer and not self._jobs:
            self._jobs = self.separate_jobs()
        return self._jobs

    def separate_jobs(self) -> "SummaryJobs":
        from better_compact.summaries.jobs import SummaryJobs

        return SummaryJobs(self._warnings)

    def follow(self, settings: "Loaded", lent: "Transport | None", model: str, window: int | None) -> None:
        from better_compact.settings.side_model import summarizer_for

        if self._followed == (settings, lent, model, window):
            return
        self._followed = settings, lent, model, window
        for problem in settings.problems:
            self._warnings.add(problem)
        try:
            self.summarizer = summarizer_for(settings.settings, lent)
        except InvalidInput as error:
            self.summarizer = None
            self._warnings.add(f"{error} Records stand without summaries.")
        if self.summarizer and self.summarizer.transport == lent:
            self.summarizer.window = window

    def cancel(self) -> None:
        """Abort the summaries under way, and end a wait. Any thread may call it. Do so when the session closes."""
        if self._jobs:
            self._jobs.cancel()

    def wait(self, seconds: float | None = None) -> bool:
        """True once none is under way. Any thread may call it."""
        return self._jobs is None or self._jobs.wait(seconds)
