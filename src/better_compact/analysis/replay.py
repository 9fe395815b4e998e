"""Takes a recorded session's requests through a `Session`, holding the agent's actions fixed."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

from better_compact.core.history import History, Item, Verb
from better_compact.core.plan import Plan
from better_compact.core.policy import Calibration, HostState, Options, Reason
from better_compact.core.text import strings_in
from better_compact.engine.session import Session
from better_compact.errors import BetterCompactError, DoesNotFit
from better_compact.files.base import SessionFile
from better_compact.files.compaction import USUAL_WINDOW
from better_compact.files.reading import read_session, reading_errors
from better_compact.files.restoring import uncompacted
from better_compact.formats.base import Conversation
from better_compact.store.folder import FolderStore
from better_compact.store.scratch import ScratchStore

_SHORTEST_ANCHOR = 20
_LINE_PREFIX = re.compile(r"^(?: *\d+[→\t:]|\+)", re.MULTILINE)
_REMOVED_BY_PATCH = re.compile(r"^-(.*)", re.MULTILINE)
_OUTPUT = ""

_ASSUMED_CACHE_TTL = 300


# Edits whose replaced text had left the view. The agent would have had to read the file again.


class Anchors:
    """Each edit's longest replaced line, and the earlier places that showed it."""

    def __init__(self, items: Sequence[Item]) -> None:
        self.lines = {index: line for index, item in enumerate(items) if (line := _anchor_of(item))}
        wanted = set(self.lines.values())
        self._places: defaultdict[str, list[tuple[int, str]]] = defaultdict(list)
        for index, item in enumerate(items if wanted else ()):
            texts = {key: "\n".join(strings_in(value)) for key, value in item.part.arguments.items()}
            for key, text in {**texts, _OUTPUT: item.body.text}.items():
                for line in wanted.intersection(map(str.strip, _LINE_PREFIX.sub("", text).split("\n"))):
                    self._places[line].append((index, key))

    def missed(self, plan: Plan, edits: range) -> int:
        """How many of the edits among these items needed a line that `plan` had archived."""
        changes = {edit.item: edit for edit in plan.edits}
        folded = {index for fold in plan.folds for index in fold.items}

        def shows(line: str, index: int, key: str) -> bool:
            if (change := changes.get(index)) is None:
                return index not in folded
            return change.text is not None and (line in change.text if key == _OUTPUT else key not in change.omitted)

        count = 0
        for edit in filter(self.lines.__contains__, edits):
            line = self.lines[edit]
            earlier = [(index, key) for index, key in self._places[line] if index < edit]
            count += bool(earlier) and not any(shows(line, index, key) for index, key in earlier)
        return count


def _anchor_of(item: Item) -> str:
    if item.action.verb is not Verb.EDIT:
        return ""
    arguments = item.part.arguments
    if any(edit.old for edit in item.action.edits):
        lines = "\n".join(edit.old or "" for edit in item.action.edits).split("\n")
    else:
        text = "\n".join(strings_in(arguments))
        lines = _REMOVED_BY_PATCH.findall(text) if "*** Update File:" in text else []
    longest = max(map(str.strip, lines), key=len, default="")
    return longest if len(longest) >= _SHORTEST_ANCHOR else ""


# A session file as the series of requests that it amounts to.


class Request(NamedTuple):
    items: int
    """It held the items before this index."""
    messages: int
    at: float
    """Seconds since the first. The clock stands still where the file has no times, and never runs back."""


@dataclass(frozen=True)
class Recording:
    file: SessionFile
    conversation: Conversation
    calibration: Calibration

    @classmethod
    def read(cls, store: FolderStore, path: Path) -> Self:
        """The session as it stood before our own compactions, where those can be undone."""
        file = read_session(path)
        with reading_errors(path):
            try:
                lines = uncompacted(store, file)
            except BetterCompactError:
                lines = None
            file = file if lines is None else file.with_lines(lines)
            calibration = file.calibration(Conversation(file.format, file.messages))
            return cls(file, Conversation(file.format, file.recorded()), calibration)

    def state(self, *, window: int | None = None, cache_ttl: float | None = None) -> HostState:
        """As the session ran, unless a window or a lifetime is given."""
        return HostState(
            window=window or self.file.window or USUAL_WINDOW,
            model=self.file.model,
            cache_ttl=cache_ttl or self.file.cache_ttl or _ASSUMED_CACHE_TTL,
            overhead=self.file.overhead,
            calibration=self.calibration,
        )

    @property
    def history(self) -> History:
        return self.conversation.history

    @cached_property
    def requests(self) -> list[Request]:
        """One before each reply."""
        requests: list[Request] = []
        clock, last = 0.0, None
        for step in self.history.steps:
            message = self.history.items[step].place.message
            if (time := self.file.time_of(self.conversation.messages[message])) is not None:
                clock, last = clock + (0 if last is None else max(time - last, 0)), time
            requests.append(Request(step, message, clock))
        return requests

    @cached_property
    def anchors(self) -> Anchors:
        return Anchors(self.history.items)


# Takes a recording's requests through the ladder, holding the agent's actions fixed.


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


class Replay:
    """Sizes are in the provider's tokens. With options that are not `automatic`, nothing is ever cut."""

    def __init__(self, recording: Recording, state: HostState, options: Options) -> None:
        self.sent: list[Sent] = []
        self.cuts: list[Cut] = []
        self.plan: Plan | None = None
        self.rereads = 0
        self._recording, self._state = recording, state
        self._session = Session(ScratchStore(), "replay", recording.file.format, options=options)
        self._planned_at = 0

    def run(self, on_request: Callable[[], object] = lambda: None) -> Self:
        for request in self._recording.requests:
            self._send(request)
            on_request()
        self._count_rereads(len(self._recording.history.items))
        return self

    def compact_now(self) -> None:
        """Add the request that would follow the recording, after a compaction that the person asked for."""
        recording = self._recording
        at = recording.requests[-1].at if recording.requests else 0
        self._send(Request(len(recording.history.items), len(recording.conversation.messages), at), Reason.MANUAL)

    def _send(self, request: Request, reason: Reason | None = None) -> None:
        session, state = self._session, replace(self._state, now=request.at)
        session.conversation.follow(self._recording.conversation, request.messages)
        expiry = session.cache_expiry(state)
        try:
            report = session.prepare(state, reason).report
        except DoesNotFit:
            report = session.look(state).report
        if report.reason:
            self._count_rereads(request.items)
            self.plan = session.plan
            cut = Cut(len(self.sent), Reason(report.reason), report.tokens_before, report.tokens_after, report.stages)
            self.cuts.append(cut)
        expired = expiry is not None and request.at > expiry
        # A cut may leave some messages cached too. Counting none errs against us.
        fixed = self._recording.calibration.real(state.overhead)
        cached = 0 if expired or not self.sent else fixed if report.reason else self.sent[-1].tokens
        self.sent.append(Sent(report.tokens_after, cached, expired))

    def _count_rereads(self, stop: int) -> None:
        if self.plan:
            self.rereads += self._recording.anchors.missed(self.plan, range(self._planned_at, stop))
        self._planned_at = stop
