"""Takes a recording's requests through the ladder, holding the agent's actions fixed."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from better_compact.engine.policy import Policy, Reason
from better_compact.history.items import Flaws, History
from better_compact.insight.recording import Recording, Request
from better_compact.ladder.goal import Setting
from better_compact.ladder.planner import make_plan
from better_compact.plan.model import Plan

_TRANSCRIPT = "~/.better-compact/transcripts/session.txt"


class Sent(NamedTuple):
    tokens: int
    cached: int
    """Those read from the provider's cache. The rest are written to it."""
    expired: bool


class Cut(NamedTuple):
    request: int
    reason: Reason
    before: int
    after: int
    stages: dict[str, int]


@dataclass
class Replay:
    """Sizes are in the provider's tokens."""

    recording: Recording
    policy: Policy
    sent: list[Sent] = field(default_factory=list)
    cuts: list[Cut] = field(default_factory=list)
    plan: Plan | None = None
    rereads: int = 0
    _planned_at: int = 0

    def run(self, on_request: Callable[[], object] = lambda: None) -> "Replay":
        """With a policy that is not `automatic`, this is the session with no compaction."""
        fixed = self.recording.calibration.real(self.policy.overhead)
        for request in self.recording.requests:
            reason = self.policy.reason_to_cut(self._size(request), request.idle) if self.policy.automatic else None
            was_cut = reason is not None and self._cut(request, reason)
            expired = self.policy.has_expired(request.idle)
            # A cut may leave some messages cached too. Counting none errs against us.
            cached = 0 if expired or not self.sent else fixed if was_cut else self.sent[-1].tokens
            self.sent.append(Sent(self._size(request), cached, expired))
            on_request()
        self._count_rereads(len(self.recording.history.items))
        return self

    def compact_now(self) -> None:
        """Add the request that would follow the recording, after a compaction that the person asked for."""
        history = self.recording.history
        request = Request(len(history.items), history.tokens, None)
        if self._cut(request, Reason.MANUAL):
            self.sent.append(Sent(self._size(request), 0, expired=False))

    def _size(self, request: Request, plan: Plan | None = None) -> int:
        plan = plan or self.plan
        return self.recording.calibration.real(
            self.policy.overhead + request.tokens - (plan.tokens_saved if plan else 0)
        )

    def _cut(self, request: Request, reason: Reason) -> bool:
        recording, policy, before = self.recording, self.policy, self._size(request)
        setting = Setting(
            format=recording.file.format.name, window=policy.window, transcript=_TRANSCRIPT, way_back=policy.way_back
        )
        history = History(recording.history.items[: request.items], Flaws(), request.tokens, {})
        proposal = make_plan(history, policy.goal(reason, before, recording.calibration), setting, self.plan)
        if proposal is None or (after := self._size(request, proposal.plan)) >= before:
            return False
        if not policy.pays(reason, before, after):
            return False
        self._count_rereads(request.items)
        self.plan = proposal.plan
        stages = {name: round(freed * recording.calibration.scale) for name, freed in self.plan.stages}
        self.cuts.append(Cut(len(self.sent), reason, before, after, stages))
        return True

    def _count_rereads(self, stop: int) -> None:
        if self.plan:
            self.rereads += self.recording.anchors.missed(self.plan, range(self._planned_at, stop))
        self._planned_at = stop
