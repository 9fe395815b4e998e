"""What `opencode export` prints, and `opencode import` reads."""

from functools import cached_property

from better_compact.engine.calibration import Calibration
from better_compact.engine.one_shot import Outcome
from better_compact.files.base import seconds_of
from better_compact.files.documents import DocumentFile
from better_compact.files.source import Source
from better_compact.formats.base import Message, without
from better_compact.formats.conversation import Conversation, apply_patches
from better_compact.formats.opencode import FORMAT
from better_compact.formats.opencode.context import compaction_marker, in_context
from better_compact.formats.opencode.messages import is_note
from better_compact.formats.opencode.replies import replies_newest_first, tokens_before


class OpenCodeExport(DocumentFile):
    format = FORMAT
    key = "messages"

    @classmethod
    def recognises(cls, source: Source) -> bool:
        # Lines of JSON can be large, and need not be joined to be told apart.
        if not source.is_document and sum(map(bool, source.entries)) != 1:
            return False
        document = source.document
        return type(document) is dict and type(document.get("info")) is dict and type(document.get("messages")) is list

    @cached_property
    def live(self) -> list[int]:
        return in_context(self.stored, self.source.document["info"].get("revert"))

    def recorded(self) -> list[Message]:
        return self.stored

    def time_of(self, message: Message) -> float | None:
        return seconds_of(message["info"].get("time", {}).get("created"))

    @property
    def session(self) -> str:
        return self._text("id") or super().session

    @property
    def project(self) -> str | None:
        return self._text("directory")

    @property
    def model(self) -> str | None:
        return next((reply.model.partition("/")[2] for reply in replies_newest_first(self.messages)), None)

    def calibration(self, conversation: Conversation) -> Calibration:
        """From the first and last replies that were given just the history that stands before them now."""
        messages = self.messages
        if any(map(is_note, messages)):
            return Calibration()
        start = messages[0]["info"]["time"]["created"] / 1000 if messages else 0
        replies = [each for each in replies_newest_first(messages) if each.input_tokens and each.started >= start]
        calibration = Calibration()
        for reply in replies[-1:] + replies[:1]:
            sent = tokens_before(conversation.history, reply)
            # Less than our estimate means that a plan was in force.
            calibration = calibration.observe(sent, reply.input_tokens) if reply.input_tokens >= sent else calibration
        return calibration

    def compacted(self, outcome: Outcome, *, aggressive: bool) -> list[bytes]:
        patches = {self.live[at]: new for at, new in outcome.patches.items()}
        messages = apply_patches(self.stored, patches)
        _give_notes_their_place(messages, known={message["info"]["id"] for message in self.stored})
        if self.live and compaction_marker(marker := self.stored[self.live[0]]) and min(self.live) < self.live[0]:
            at = next(at for at, message in enumerate(messages) if message is marker)
            # All before the tail is unchanged, so whatever now stands at its first index starts it.
            messages[at] = _with_tail(marker, messages[min(self.live)] if min(self.live) < at else None)
        if last := next(replies_newest_first(messages), None):
            messages[last.at] = _with_size(messages[last.at], outcome.report.tokens_after)
        return self.holding(messages)

    def _text(self, key: str) -> str | None:
        value = self.source.document["info"].get(key)
        return value if isinstance(value, str) else None


def _give_notes_their_place(messages: list[Message], known: set[str]) -> None:
    """OpenCode sorts by time and then by id, so each of our notes follows its neighbour in both."""
    for at, message in enumerate(messages):
        if message["info"]["id"] in known:
            continue
        near = messages[at - 1]["info"] if at else message["info"]
        after = messages[at + 1]["info"]["id"] if at + 1 < len(messages) else ""
        name = _id_between(near["id"], after) if at else near["id"]
        created = near["time"]["created"] if at else messages[1]["info"]["time"]["created"] - 1
        messages[at] = {
            "info": {**message["info"], "id": name, "time": {"created": created}},
            "parts": [{**part, "messageID": name} for part in message["parts"]],
        }


def _id_between(before: str, after: str) -> str:
    """`after` may be a note of an earlier compaction, whose id extends `before` too."""
    zeros = len(after) - len(before) if after.startswith(before) else 0
    return f"{before}{'0' * zeros}1"


def _with_tail(marker: Message, first: Message | None) -> Message:
    """If the id named here were gone, OpenCode would send all that its own compaction had dropped."""
    tail = {"tail_start_id": first["info"]["id"]} if first else {}
    parts = [without(p, ["tail_start_id"]) | tail if p["type"] == "compaction" else p for p in marker["parts"]]
    return {**marker, "parts": parts}


def _with_size(reply: Message, tokens: int) -> Message:
    """OpenCode decides to summarize by this one figure. Those that its cost reports add up stay."""
    return {**reply, "info": {**reply["info"], "tokens": {**reply["info"]["tokens"], "total": tokens}}}


FILE_TYPE = OpenCodeExport
