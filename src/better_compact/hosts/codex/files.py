"""Codex's rollouts. Its index and its forks hold byte offsets into them, so they are only ever added to.

A compaction, or its undoing, is a `compacted` line with the new history, and the lines that Codex needs after it.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from better_compact.core.history import ASSISTANT_KINDS, NOTICE_OPENING, RECORD_OPENING, Kind
from better_compact.core.policy import Calibration, Reading
from better_compact.core.text import overhead_tokens, to_bytes
from better_compact.engine.session import Outcome
from better_compact.errors import InvalidInput
from better_compact.files.reading import MAX_BYTES, MAX_LINES, Earlier, SessionFile, Source, entry_of
from better_compact.formats import Conversation, Message, apply_patches
from better_compact.hosts.codex.format import FORMAT, ITEM_LINE, NOTICE, OWN_NOTE, RECORD, WAY_BACK
from better_compact.hosts.codex.sessions import (
    ID,
    codex_home,
    ensure_not_open,
    home_of,
    id_of,
    rollout_folders,
    rollouts_of,
    rollouts_under,
    writer_lock,
)
from better_compact.store.disk import zstd

# Replays a rollout's lines as Codex does on resuming.

VERSION = 1
COMPACTED, RESTORED = "compacted", "restored"
_OUR_MESSAGE = re.compile(rf"\[Better Compact (\d{{1,9}}): ({COMPACTED}|{RESTORED})\]")

_USUAL_TOKENS = 12_000
_BYTES_A_TOKEN = 4

MAX_ANCESTORS = 1_000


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


# A rollout holds each tool output whole, and Codex cuts a long one as it replays it.
#
# It does not cut those of a replacement history. So we must, or a compaction could make the context larger.


def as_replayed(line: Message) -> Message:
    item = line["payload"]
    if item.get("type") not in ("function_call_output", "custom_tool_call_output"):
        return line
    limit = (line.get("metadata") or {}).get("fallback_token_limit_override") or _USUAL_TOKENS
    output = _cut(item["output"], limit) if isinstance(item["output"], str) else _cut_blocks(item["output"], limit)
    return line if output == item["output"] else {**line, "payload": {**item, "output": output}}


def _cut(text: str, tokens: int) -> str:
    data, room = to_bytes(text), max(tokens, 0) * _BYTES_A_TOKEN
    if len(data) <= room:
        return text
    head, end = (piece.decode(errors="ignore") for piece in (data[: room // 2], data[len(data) - room // 2 :]))
    return f"{head}…{_tokens_in(len(data) - room)} tokens truncated…{end}"


def _cut_blocks(blocks: list[Message], tokens: int) -> list[Message]:
    kept, omitted = [], 0
    for block in blocks:
        if block["type"] != "input_text":
            kept.append(block)
        elif not block["text"]:
            continue
        elif tokens > 0:
            kept.append({**block, "text": _cut(block["text"], tokens)})
            tokens -= _tokens_in(len(to_bytes(block["text"])))
        else:
            omitted += 1
    return [*kept, {"type": "input_text", "text": f"[omitted {omitted} text items ...]"}] if omitted else kept


def _tokens_in(size: int) -> int:
    return -(-size // _BYTES_A_TOKEN)


# A fork's file holds only what came after the fork, and names the place in its parent's file where it branched.


def inherited_entries(path: Path, meta: Message) -> list[Message]:
    """Oldest first."""
    generations: list[list[Message]] = []
    seen, room = {path}, MAX_BYTES
    while base := meta.get("history_base"):
        parent, size = _parent_of(path, base["thread_id"]), base["end_byte_offset"]
        room -= size
        if parent in seen or len(seen) > MAX_ANCESTORS or not (size > 0 and room >= 0):
            raise InvalidInput(f"The ancestors of {path} form a loop, or are beyond the limits. Nothing was changed.")
        seen.add(parent)
        generations.append(_entries_in(parent, size))
        meta = next(filter(None, generations[-1]), {})["payload"]
    return [entry for entries in reversed(generations) for entry in entries]


def _parent_of(path: Path, parent_id: str) -> Path:
    folders = rollout_folders(home_of(path) or codex_home())
    for folder in folders if ID.fullmatch(parent_id) else ():
        if parent := min(rollouts_under(folder, f"*[-_]{parent_id}"), default=None):
            return parent
    raise InvalidInput(
        f"{path} is a fork of session {parent_id!r}, whose rollout is not in {folders[0]}. Nothing was changed. "
        "Put that file back, or set CODEX_HOME."
    )


def _entries_in(parent: Path, size: int) -> list[Message]:
    try:
        with zstd.open(parent) if parent.suffix == ".zst" else parent.open("rb") as file:
            data = file.read(size)
    except (OSError, EOFError, zstd.ZstdError) as error:
        raise InvalidInput(f"Cannot read {parent}, which this session was forked from: {error}.") from error
    if len(data) < size or data.count(b"\n") > MAX_LINES:
        raise InvalidInput(f"{parent} no longer holds what this session was forked from. Nothing was changed.")
    return list(map(entry_of, data.split(b"\n")))


# One rollout, and a compaction of it.

_WINDOW_FIELDS = ("window_number", "first_window_id", "previous_window_id", "window_id")

_SCALES = 1.0, 1.6


class Rollout(SessionFile):
    appends = True
    format = FORMAT
    way_back = WAY_BACK
    field_types = {"ordinal": int | None}  # noqa: RUF012

    @classmethod
    def recognises(cls, source: Source) -> bool:
        return not source.is_document and next(filter(None, source.entries), {}).get("type") == "session_meta"

    @cached_property
    def messages(self) -> list[Message]:
        return listed(self._state.live)

    def recorded(self) -> list[Message]:
        return listed(self._state.recorded)

    @property
    def session(self) -> str:
        if not ID.fullmatch(self._meta["id"]):
            raise ValueError("its session id is malformed")
        return str(self._meta["id"])

    @property
    def project(self) -> str | None:
        return _text(self._meta.get("cwd"))

    @property
    def model(self) -> str | None:
        return next((_text(line["payload"].get("model")) for line in self._newest_first("turn_context")), None)

    @property
    def window(self) -> int | None:
        """Codex uses less of a model's window than the provider allows."""
        window = (self._last_count and self._last_count["payload"]["info"].get("model_context_window")) or 0
        return window if type(window) is int and 0 < window < 10**9 else super().window

    @property
    def overhead(self) -> int:
        if any(line["payload"].get("type") == "additional_tools" for line in self.messages):
            return 0
        return overhead_tokens((self._meta.get("base_instructions") or {}).get("text"))

    def calibration(self, conversation: Conversation) -> Calibration:
        return calibrate(conversation, self.overhead, listed(self._state.since_boundary))

    @contextmanager
    def held(self) -> Iterator[None]:
        with writer_lock(home, self.session) if (home := home_of(self.path)) else nullcontext():
            yield

    def ensure_closed(self) -> None:
        if not (home := home_of(self.path)):
            return
        ensure_not_open(self.path)
        files = [path.resolve() for path in rollouts_of(home, self.session) if id_of(path) == self.session]
        if self.path in files[:-1]:
            raise InvalidInput(f"This session carries on in {files[-1]}. Nothing was changed. Give that file.")

    def compacted(self, outcome: Outcome, *, aggressive: bool) -> list[bytes]:
        return self._with_history(apply_patches(self.messages, outcome.patches), COMPACTED, outcome.report.tokens_after)

    def restored(self) -> list[bytes] | None:
        if not self._state.is_compacted:
            return None
        whole = listed(self._state.whole)
        calibration = self.calibration(Conversation(FORMAT, self.messages))
        tokens = calibration.real(self.overhead + Conversation(FORMAT, whole).history.tokens)
        return self._with_history(whole, RESTORED, tokens)

    def unwound(self, earlier: Earlier) -> None:
        """Only files with a backup are unwound."""

    @cached_property
    def _meta(self) -> Message:
        meta: Message = next(filter(None, self.source.entries))["payload"]
        return meta

    @cached_property
    def _entries(self) -> list[Message]:
        return [*inherited_entries(self.path, self._meta), *self.source.entries]

    @cached_property
    def _state(self) -> State:
        self.session  # noqa: B018
        return replay(self._entries)

    @cached_property
    def _last_count(self) -> Message | None:
        return next(filter(usage_in, reversed(self._entries)), None)

    def _newest_first(self, kind: str) -> Iterator[Message]:
        return (line for line in reversed(self._entries) if line.get("type") == kind and line.get("payload"))

    def _with_history(self, history: Sequence[Message], deed: str, tokens: int) -> list[bytes]:
        added = [self._boundary(history, deed), *self._context()]
        if self._last_count:
            added.append(with_size(self._last_count, tokens))
        now = datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        last = next((line["ordinal"] for line in reversed(self.source.entries) if "ordinal" in line), None)
        lines = []
        for count, line in enumerate(added, 1):
            ordinal = {} if last is None else {"ordinal": last + count}
            lines.append({"timestamp": now, **ordinal, "type": line["type"], "payload": line["payload"]})
        return self.source.followed_by(self.source.lines, list(map(self.source.line_of, lines)))

    def _boundary(self, history: Sequence[Message], deed: str) -> Message:
        payload = {"message": our_message(deed), "replacement_history": [line["payload"] for line in history]}
        if any(line.get("metadata") for line in history):
            payload["replacement_history_metadata"] = [line.get("metadata") or {} for line in history]
        earlier: Message = next((line["payload"] for line in self._newest_first("compacted")), {})
        return {"type": "compacted", "payload": payload | {k: earlier[k] for k in _WINDOW_FIELDS if k in earlier}}

    def _context(self) -> list[Message]:
        """What Codex has told the model of its surroundings. Unless this follows a boundary, it tells it all again."""
        lines = listed(self._state.since_boundary)
        worlds = [line for line in lines if line.get("type") == "world_state"]
        last_full = max((at for at, line in enumerate(worlds) if line["payload"].get("full")), default=0)
        return worlds[last_full:] + [line for line in lines if line.get("type") == "turn_context"][-1:]


def _text(value: object) -> str | None:
    return value if isinstance(value, str) else None


# Codex believes the last usage that a rollout records, and starts its own compaction if that is high.


def usage_in(line: Message) -> Message | None:
    payload = line.get("payload")
    is_count = line.get("type") == "event_msg" and type(payload) is dict and payload.get("type") == "token_count"
    return line["payload"].get("info") if is_count else None


def with_size(line: Message, tokens: int) -> Message:
    """The running total, which cost trackers add up, stays as it was."""
    info = line["payload"]["info"]
    last = dict.fromkeys(info["last_token_usage"], 0) | {"input_tokens": tokens, "total_tokens": tokens}
    return {**line, "payload": {**line["payload"], "info": {**info, "last_token_usage": last}}}


def calibrate(conversation: Conversation, overhead: int, since_boundary: Sequence[Message]) -> Calibration:
    readings = []
    held = counted = len(conversation.messages) - sum(line.get("type") == ITEM_LINE for line in since_boundary)
    for line in since_boundary:
        if line.get("type") == ITEM_LINE:
            held += 1
            # A count covers the request and its reply, but not the results that were written before it.
            counted = counted if str(line["payload"].get("type")).endswith("_output") else held
        elif (info := usage_in(line)) and (total := info["last_token_usage"].get("total_tokens")):
            readings.append((counted, total))
    if not readings:
        return Calibration()
    first, last = (Reading(overhead + _tokens_before(conversation, at), n) for at, n in (readings[0], readings[-1]))
    return Calibration.recorded(first, last, scales=_SCALES)


def _tokens_before(conversation: Conversation, stop: int) -> int:
    items = [item for item in conversation.history.items if item.place.message < stop]
    return sum(i.part.tokens if i.result_place and i.result_place.message >= stop else i.tokens for i in items)


FILE_TYPE = Rollout
