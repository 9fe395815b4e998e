"""What the person can change in one session."""

import re
from collections.abc import Sequence

from better_compact.core.refs import WHOLE_REF
from better_compact.engine.earlier_cuts import StoredPlans
from better_compact.engine.pins import Pins
from better_compact.engine.planning import turns_in
from better_compact.engine.recall import answer_tool_call
from better_compact.engine.workspace import Folder
from better_compact.formats.conversation import Conversation
from better_compact.store import SessionRecord, Store

_PAGE = re.compile(r"(.*\S)\s+--page[ =]([0-9]{1,6})", re.DOTALL)


class Controls:
    def __init__(self, store: Store, plans: StoredPlans, conversation: Conversation, workspace: Folder | None) -> None:
        self._store, self._plans, self._conversation = store, plans, conversation
        self._workspace = workspace
        self.is_cut_queued = False

    @property
    def pins(self) -> tuple[str, ...]:
        return self._stored.pins

    def pause(self, *, is_paused: bool = True) -> None:
        """While a session is paused, no cut starts by itself. Resuming also ends the quiet turns after an undo."""
        self._plans.update(
            lambda record: record._replace(is_paused=is_paused, quiet_turns=record.quiet_turns if is_paused else 0)
        )

    def hold(self) -> None:
        """Start no cut in this turn or the next, as after an undo."""
        turns = turns_in(self._conversation.history) + 1
        self._plans.update(lambda record: record._replace(quiet_turns=turns))

    def search(self, text: str) -> str:
        """What the agent's own recall tool would answer. `text` may end in `--page N`."""
        text, page = found.groups() if (found := _PAGE.fullmatch(text)) else (text, "1")
        arguments = {"ref" if WHOLE_REF.fullmatch(text) else "query": text, "page": page}
        answer = answer_tool_call(self._store, arguments, session=self._plans.record.id)[0]
        has_more = f" page {int(page) + 1}" in answer.rpartition("\n")[2]
        return f"{answer}\nFor that, add --page {int(page) + 1}." if has_more else answer

    def queue_cut(self) -> None:
        """Cut before the next request."""
        self.is_cut_queued = True

    def take_queued_cut(self) -> bool:
        was_queued, self.is_cut_queued = self.is_cut_queued, False
        return was_queued

    def pin(self, name: str, *, keep: bool = True) -> tuple[str, ...]:
        """Keep a ref or a file in view, or stop doing so. Returns all that is pinned."""
        if keep and name.strip():
            self._as_pins(name.strip()).ensure_they_are_known()
        return self._plans.pin(name, keep=keep)

    def take_over_pins(self, pins: Sequence[str]) -> None:
        """Those of the whole session, for one of its conversations, which may not have seen the files."""
        for name in sorted(set(pins) ^ set(self.pins)):
            self._plans.pin(name, keep=name in pins)

    def view_of(self, file: str, tokens: int) -> str:
        """What a cut has taken of a file, as it stands, for a host that can add it to the context with no new cut."""
        return self._as_pins(file).views(tokens)

    def pictures_of(self, file: str) -> list[str]:
        return self._as_pins(file).pictures_of(file)

    def _as_pins(self, name: str) -> Pins:
        return Pins(self._store, self._plans, self._conversation, self._workspace, [name])

    @property
    def refusals(self) -> tuple[str, ...]:
        return self._stored.refusals

    def note_refusals(self, call_ids: Sequence[str]) -> None:
        """For a framework that knows only for a moment that these calls' results are the person's words."""

        def noted(record: SessionRecord) -> SessionRecord:
            return record._replace(refusals=tuple(dict.fromkeys([*record.refusals, *call_ids])))

        self._plans.update(noted)

    @property
    def _stored(self) -> SessionRecord:
        return self._store.sessions.get(self._plans.record.id) or self._plans.record
