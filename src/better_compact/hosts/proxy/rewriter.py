"""Decides what goes upstream in place of a request. It blocks, and it never raises: see `_failing_open`."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from better_compact.engine.last_resort import last_valid_patches
from better_compact.engine.models import UNKNOWN_WINDOW, binds_reasoning
from better_compact.engine.policy import Policy, Reason
from better_compact.engine.report import Report
from better_compact.errors import BetterCompactError, DoesNotFit
from better_compact.formats.http.request import Api, RequestBody
from better_compact.formats.http.response import Refusal, UsageReader
from better_compact.hosts.proxy.clients import Client, client_of
from better_compact.hosts.proxy.codings import Unpacker
from better_compact.hosts.proxy.console import Console
from better_compact.hosts.proxy.conversations import Conversations, Tracked
from better_compact.hosts.proxy.entries import Reading
from better_compact.hosts.proxy.terms import Options, Terms
from better_compact.settings import SettingsSource
from better_compact.store import Store

MAX_BODY = 64 * 2**20


@dataclass(eq=False)
class Turn:
    """One request for a reply, with the whole history in it."""

    body: RequestBody
    size: int
    client: Client
    reading: Reading
    tracked: Tracked | None = None
    number: int = 0
    """Its place among its conversation's requests."""
    report: Report | None = None
    rewritten: bytes | None = None
    """What to send, where that is not what came."""


class Rewriter:
    def __init__(self, store: Store, settings: SettingsSource, options: Options, console: Console) -> None:
        self._conversations = Conversations(store, options.project)
        self._terms = Terms(options, settings, console)
        self._shadow = options.shadow
        self._console = console

    def begin(self, api: Api, data: bytes, headers: Mapping[str, str]) -> Turn | None:
        """None for a request that is not ours to change."""
        turn = None
        with self._failing_open():
            data = Unpacker(headers.get("content-encoding"), MAX_BODY)(data)
            if (body := RequestBody.split(api, data)) is None:
                return None
            client = client_of(api, headers)
            reading = self._conversations.read(client.format, body.history)
            if reading.fault:
                self._console.warn_once(f"{reading.fault} From there on, messages go out unchanged.", api.format)
            turn, policy = Turn(body, len(data), client, reading), self._terms.policy(body, client)
            # Titles and other single questions leave nothing in the store. No token is shorter than a byte.
            if any(entry.is_reply for entry in reading.entries) or turn.size > policy.trigger:
                self._prepare(turn, policy, None)
        return turn

    def answer_refusal(self, turn: Turn, refusal: Refusal) -> bool:
        """Plan again. True if there is now something else to send."""
        refused = turn.rewritten
        with self._failing_open():
            if self._shadow:
                return False
            if refusal.window:
                self._terms.learn_window(turn.body, turn.client, refusal.window)
            policy = self._terms.policy(turn.body, turn.client)
            if refusal.too_long and not refusal.in_bytes and policy.window == UNKNOWN_WINDOW and turn.report:
                self._terms.learn_window(turn.body, turn.client, turn.report.tokens_after)
                policy = self._terms.policy(turn.body, turn.client)
            if policy.automatic and (refusal.too_long or binds_reasoning(policy.model)):
                self._prepare(turn, policy, Reason.OVERFLOW if refusal.too_long else Reason.HISTORY_CHANGE)
        return turn.rewritten != refused

    def observe(self, turn: Turn, usage: UsageReader) -> None:
        """Does not block. A figure counts only while its request is the conversation's latest."""
        if not (turn.tracked and turn.report and turn.tracked.requests == turn.number):
            return
        turn.tracked.overflowed = usage.too_long and not self._shadow
        if usage.input_tokens:
            # In shadow the provider counted the raw history.
            share = turn.report.tokens_after / max(turn.report.raw_tokens, 1) if self._shadow else 1
            turn.tracked.usage = round(usage.input_tokens * share)

    def _prepare(self, turn: Turn, policy: Policy, reason: Reason | None) -> None:
        if not turn.reading.entries:
            return
        tracked = turn.tracked = turn.tracked or self._conversations.find(turn.client, turn.reading, turn.size)
        with tracked.lock:
            turn.number = tracked.requests = tracked.requests + 1
            usage, tracked.usage = tracked.usage, None
            if tracked.overflowed and policy.automatic:
                reason, tracked.overflowed = Reason.OVERFLOW, False
            live, turn.report = tracked.live, None
            live.conversation.update(turn.reading.messages, owned=True)
            with self._failing_open(live.id):
                outcome = live.prepare(policy, now=time.time(), usage=usage, reason=reason)
                patches, turn.report = outcome.patches, outcome.report
            if turn.report is None:
                patches = last_valid_patches(live)
            # A repair could answer a call whose result lies among the unread messages.
            if not (self._shadow or (turn.reading.fault and live.plan is None)):
                turn.rewritten = tracked.splicer.splice(turn.body, live.conversation.messages, patches)
        if turn.report:
            self._console.record(live.id, turn.report)

    @contextmanager
    def _failing_open(self, session: str = "") -> Iterator[None]:
        outcome = "Such requests go out with the last valid plan, or unchanged."
        try:
            yield
        except DoesNotFit as error:
            self._console.warn_once(f"{session}: {error}", session)
        except BetterCompactError as error:
            self._console.warn_once(f"{error} {outcome}")
        except Exception as error:
            # Not the error's own words, which could quote the request.
            self._console.warn_once(f"Compaction failed ({type(error).__name__}). Please report this. {outcome}")
