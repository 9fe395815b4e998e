"""Replays a rollout's lines as Codex does on resuming."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from better_compact.core.history import ASSISTANT_KINDS, Kind
from better_compact.core.markup import NOTICE_OPENING, RECORD_OPENING
from better_compact.errors import InvalidInput
from better_compact.formats import Message
from better_compact.hosts.codex.format import FORMAT, ITEM_LINE, NOTICE, OWN_NOTE, RECORD
from better_compact.hosts.codex.truncation import as_replayed

VERSION = 1
COMPACTED, RESTORED = "compacted", "restored"
_OUR_MESSAGE = re.compile(rf"\[Better Compact (\d{{1,9}}): ({COMPACTED}|{RESTORED})\]")


def our_message(deed: str) -> str:
    """For a `compacted` line. Beside a replacement history the model never sees it, and it survives Codex's copying."""
    return f"[Better Compact {VERSION}: {deed}]"


class Chain(NamedTuple):
    """A list that shares its past, so that keeping the state before every turn costs nothing."""

    last: Message
    before: "Chain | None"


def listed(chain: Chain | None) -> list[Message]:
    lines = []
    while chain:
        lines.append(chain.last)
        chain = chain.before
    return lines[::-1]


class State(NamedTuple):
    live: Chain | None = None
    """What Codex would send."""
    whole: Chain | None = None
    """What it would send had we never compacted."""
    recorded: Chain | None = None
    since_boundary: Chain | None = None
    """Every line after the last `compacted` one."""
    is_compacted: bool = False
    """Whether a compaction of ours is in force."""


@dataclass
class _Replay:
    state: State = State()  # noqa: RUF009
    before_turns: list[State] = field(default_factory=list)
    pasted: set[str] = field(default_factory=set)
    """Texts that look like our notes, and that a person typed."""

    def add(self, line: Message) -> None:
        payload = line.get("payload")
        if type(payload) is not dict:
            return
        if line.get("type") == "compacted":
            self._replace_history(line)
            return
        if line.get("type") == ITEM_LINE:
            self._add_item(as_replayed(line))
        elif line.get("type") == "event_msg" and payload.get("type") == "thread_rolled_back":
            self._roll_back(payload["num_turns"])
        self.state = self.state._replace(since_boundary=Chain(line, self.state.since_boundary))

    def _add_item(self, line: Message) -> None:
        state = self.state
        if line["payload"].get("role") == "user":
            typed = [part.text for part in FORMAT.parts(line) if part.kind is Kind.PROMPT]
            self.pasted.update(text for text in typed if text.startswith(RECORD_OPENING))
            self.before_turns += [state] if typed else []
        self.state = state._replace(
            live=Chain(line, state.live), whole=Chain(line, state.whole), recorded=Chain(line, state.recorded)
        )

    def _roll_back(self, turns: int) -> None:
        if turns > 0 and self.before_turns:
            self.state = self.before_turns[-turns:][0]
            del self.before_turns[-turns:]

    def _replace_history(self, line: Message) -> None:
        ours = _OUR_MESSAGE.fullmatch(str(line["payload"].get("message")))
        if ours and int(ours[1]) > VERSION:
            raise InvalidInput("A later release of Better Compact compacted this session. Upgrade, and retry.")
        live = None
        for each in self._replacement(line):
            live = Chain(each, live)
        whole = self.state.whole if ours else live
        self.state = State(live, whole, self.state.recorded, None, bool(ours and ours[2] == COMPACTED))

    def _replacement(self, line: Message) -> list[Message]:
        payload, stamp = line["payload"], {"timestamp": line.get("timestamp"), "type": ITEM_LINE}
        if (items := payload.get("replacement_history")) is None:
            # Early releases stored only the summary, and kept the messages that were not the model's.
            summary = {"type": "input_text", "text": payload.get("message") or payload.get("summary") or "(no summary)"}
            item = {"type": "message", "role": "user", "content": [summary]}
            return [*filter(_outlives_a_summary, listed(self.state.live)), {**stamp, "payload": item, OWN_NOTE: RECORD}]
        metadata = payload.get("replacement_history_metadata") or [None] * len(items)
        return [
            self._marked({**stamp, "payload": item, "metadata": about})
            for item, about in zip(items, metadata, strict=True)
        ]

    def _marked(self, line: Message) -> Message:
        """All that a person typed has a line of its own. A note that has none is ours."""
        parts = FORMAT.parts(line) if line["payload"].get("role") == "user" else ()
        if len(parts) != 1 or not parts[0].text.startswith(RECORD_OPENING) or parts[0].text in self.pasted:
            return line
        return {**line, OWN_NOTE: NOTICE if parts[0].text.startswith(NOTICE_OPENING) else RECORD}


def _outlives_a_summary(line: Message) -> bool:
    return not any(part.kind in (*ASSISTANT_KINDS, Kind.RESULT, Kind.RECORD) for part in FORMAT.parts(line))


def replay(lines: Iterable[Message]) -> State:
    replaying = _Replay()
    for line in lines:
        replaying.add(line)
    return replaying.state
