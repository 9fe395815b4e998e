"""A compaction, or its undoing, is a `compacted` line with the new history, and the lines that Codex needs after it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from datetime import UTC, datetime
from functools import cached_property

from better_compact.engine.calibration import Calibration
from better_compact.engine.one_shot import Outcome
from better_compact.errors import InvalidInput
from better_compact.files.base import Earlier, SessionFile
from better_compact.files.codex import meter
from better_compact.files.codex.ancestry import inherited_entries
from better_compact.files.codex.lock import ensure_not_open, writer_lock
from better_compact.files.codex.places import ID, home_of, id_of, rollouts_of
from better_compact.files.codex.replay import COMPACTED, RESTORED, State, listed, our_message, replay
from better_compact.files.source import Source
from better_compact.formats.base import Message
from better_compact.formats.codex.items import FORMAT, WAY_BACK
from better_compact.formats.conversation import Conversation, apply_patches
from better_compact.history.tokens import overhead_tokens

_WINDOW_FIELDS = ("window_number", "first_window_id", "previous_window_id", "window_id")


class Rollout(SessionFile):
    appends = True
    format = FORMAT
    way_back = WAY_BACK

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
        return meter.calibrate(conversation, self.overhead, listed(self._state.since_boundary))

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
        return next(filter(meter.usage_in, reversed(self._entries)), None)

    def _newest_first(self, kind: str) -> Iterator[Message]:
        return (line for line in reversed(self._entries) if line.get("type") == kind and line.get("payload"))

    def _with_history(self, history: Sequence[Message], deed: str, tokens: int) -> list[bytes]:
        added = [self._boundary(history, deed), *self._context()]
        if self._last_count:
            added.append(meter.with_size(self._last_count, tokens))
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
