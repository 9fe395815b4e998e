"""Codex's rollouts. Its index and its forks hold byte offsets into them, so they are only ever added to.

A compaction, or its undoing, is a `compacted` line with the new history, and the lines that Codex needs after it.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from datetime import UTC, datetime
from functools import cached_property

from better_compact.core.calibration import Calibration, Metered
from better_compact.core.tokens import overhead_tokens
from better_compact.engine.outcome import Outcome
from better_compact.errors import InvalidInput
from better_compact.files.reading import Earlier, SessionFile
from better_compact.files.source import Source
from better_compact.formats import Message, apply_patches
from better_compact.formats.conversation import Conversation
from better_compact.hosts.codex.forks import inherited_entries
from better_compact.hosts.codex.format import FORMAT, ITEM_LINE, RECALL_HINT
from better_compact.hosts.codex.locks import ensure_not_open, writer_lock
from better_compact.hosts.codex.replay import COMPACTED, RESTORED, State, listed, our_message, replay
from better_compact.hosts.codex.sessions import ID, home_of, id_of, rollouts_of

_WINDOW_FIELDS = ("window_number", "first_window_id", "previous_window_id", "window_id")


class Rollout(SessionFile):
    appends = True
    format = FORMAT
    recall_hint = RECALL_HINT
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
            readings.append(Metered(counted, total))
    return Calibration.recorded(conversation.history, readings, overhead=overhead)


FILE_TYPE = Rollout
