"""Writes a session's cuts and requests into the store's ledger."""

import time
from contextlib import suppress
from typing import NamedTuple

from better_compact.core.glance import REDRAW_SECONDS, status_line
from better_compact.core.ledger import Account, Balance, Cut, Request
from better_compact.core.policy import Policy
from better_compact.engine.prompt_cache import PromptCache
from better_compact.engine.status import Report
from better_compact.errors import StoreError
from better_compact.formats.models import UNKNOWN_WINDOW
from better_compact.formats.prices import list_prices
from better_compact.store import Ledger


class Glance(NamedTuple):
    """For a host's status area."""

    status: str | None
    redraw: float | None
    """Seconds until it is out of date by itself."""


class Bookkeeper:
    """An entry that cannot be written is lost: no request or compaction fails over it."""

    def __init__(self, ledger: Ledger, session: str) -> None:
        self._ledger, self._session = ledger, session
        self._spent = 0.0
        self._rewrite: Cut | None = None

    def account(self) -> Account:
        return Account(tuple(self._ledger.cuts(self._session)), self._ledger.balance(self._session) or Balance())

    def glance(self, cache: PromptCache, opening: str) -> Glance:
        """From the store alone, so that a process that holds no history can draw it."""
        host, last, ttl, expiry = cache.host, cache.last, cache.lifetime, cache.expiry
        if last is None:
            return Glance(opening or None, None)
        tokens, balance = last.calibration.real(last.sent, last.thoughts), self._ledger.balance(self._session)
        if balance and balance.is_rewriting and (cuts := self._ledger.cuts(self._session)):
            tokens = cuts[-1].after
        if expiry is None and ttl:
            expiry = last.at + ttl
        left, prices = None if expiry is None else expiry - host.now, list_prices(host.model, ttl)
        window = None if host.window == UNKNOWN_WINDOW else host.window
        line = status_line(tokens, window, left, prices.at(tokens) if prices else None, balance, opening)
        return Glance(line, min(left, REDRAW_SECONDS) if left and left > 0 else None)

    def note(self, report: Report, policy: Policy, cache: PromptCache, *, sending: bool) -> None:
        """A live session's request, or a cut between two."""
        if not (report.compacted or (sending and report.transcript)):
            return
        host = policy.host
        if report.compacted:
            self._log(report)
        with suppress(StoreError):
            balance = self._ledger.balance(self._session) or Balance()
            if report.compacted:
                self._ledger.add(self._session, cut := self._cut(report, policy))
                had_plan = report.tokens_before != report.raw_tokens
                balance = (balance if had_plan else balance.level()).after_cut(cut)
            if sending:
                prices = list_prices(host.model, cache.lifetime)
                balance = balance.after_request(Request(host.now, report.tokens_after, cache.has_expired, prices))
            self._ledger.put_balance(self._session, balance)

    def expect_rewrite(self, report: Report, policy: Policy) -> None:
        """A rewrite may be tried several times, or be refused. It is a cut only once `note_rewrite` says so."""
        self._rewrite = self._cut(report, policy) if report.compacted else None

    def note_rewrite(self) -> None:
        cut, self._rewrite = self._rewrite, None
        if cut:
            with suppress(StoreError):
                self._ledger.add(self._session, cut)

    def _log(self, report: Report) -> None:
        import logging

        facts = self._session, report.tokens_before, report.tokens_after, report.reason
        extra = {"session": self._session, "report": report}
        logging.getLogger("better_compact").info("Cut session %r from %d to %d tokens (%s).", *facts, extra=extra)

    def _cut(self, report: Report, policy: Policy) -> Cut:
        host, spent = policy.host, max(report.summary_spending.cost - self._spent, 0)
        self._spent = report.summary_spending.cost
        return Cut(
            at=host.now or time.time(),
            reason=report.reason or "",
            before=report.tokens_before,
            after=report.tokens_after,
            fixed=policy.calibration.real(host.overhead),
            limit=host.threshold or host.window,
            spent=spent,
        )
