"""A closed session of either version of OpenCode: an export, or a session in its database."""

from functools import cached_property
from pathlib import Path

from better_compact.core.calibration import Calibration, Metered, tokens_before
from better_compact.engine.outcome import Outcome
from better_compact.errors import InvalidInput
from better_compact.files.reading import DocumentFile
from better_compact.files.source import Source
from better_compact.formats import Message
from better_compact.formats.conversation import Conversation
from better_compact.hosts.opencode.database import exported
from better_compact.hosts.opencode.format import FORMAT
from better_compact.hosts.opencode.replies import replies_newest_first
from better_compact.hosts.opencode.v1 import export as version_1
from better_compact.hosts.opencode.v2 import export as version_2


class OpenCodeExport(DocumentFile):
    format = FORMAT
    key = "messages"

    @classmethod
    def read_stored(cls, path: Path) -> "StoredSession | None":
        if not path.name.startswith("ses_"):
            return None
        source = Source(path, [])
        source.document = exported(path)
        return StoredSession(source)

    @classmethod
    def recognises(cls, source: Source) -> bool:
        # Lines of JSON can be large, and need not be joined to be told apart.
        if not source.is_document and sum(map(bool, source.entries)) != 1:
            return False
        document = source.document
        return type(document) is dict and type(document.get("info")) is dict and type(document.get("messages")) is list

    @property
    def is_version_2(self) -> bool:
        return bool(self.stored) and "type" in self.stored[0]

    @cached_property
    def live(self) -> list[int]:
        version = version_2 if self.is_version_2 else version_1
        # Those that are out of context count too, since a compaction orders its notes among all of them.
        for at, message in enumerate(self.stored):
            if not version.is_well_formed(message):
                raise InvalidInput(f"Message {at} of {self.path} lacks an id, a time or parts. Nothing was changed.")
        live: list[int] = version.in_context(self.stored, self.source.document["info"].get("revert"))
        return live

    def recorded(self) -> list[Message]:
        return self.stored

    @property
    def session(self) -> str:
        return _text(self.source.document["info"], "id") or super().session

    @property
    def project(self) -> str | None:
        info = self.source.document["info"]
        return _text(info, "directory") or _text(info.get("location"), "directory")

    @property
    def model(self) -> str | None:
        return next((reply.model.partition("/")[2] for reply in replies_newest_first(self.messages)), None)

    def calibration(self, conversation: Conversation) -> Calibration:
        """From the first and last replies that were given just the history that stands before them now."""
        messages = self.messages
        if conversation.history.notice:
            return Calibration()
        start = (self.time_of(messages[0]) or 0) if messages else 0
        replies = [each for each in replies_newest_first(messages) if each.input_tokens and each.started >= start]
        requests = [Metered(reply.at, reply.input_tokens) for reply in replies[-1:] + replies[:1]]
        # Less than our estimate means that a plan was in force.
        whole = [each for each in requests if each.tokens >= tokens_before(conversation.history, each.messages)]
        return Calibration.recorded(conversation.history, whole)

    def compacted(self, outcome: Outcome, *, aggressive: bool) -> list[bytes]:
        version = version_2 if self.is_version_2 else version_1
        return self.holding(version.compacted(self.stored, self.live, outcome))


class StoredSession(OpenCodeExport):
    """Its path is `DATABASE/SESSION-ID`."""

    def ensure_closed(self) -> None:
        raise self._refusal()

    def compacted(self, outcome: Outcome, *, aggressive: bool) -> list[bytes]:
        raise self._refusal()

    def _refusal(self) -> InvalidInput:
        export = "opencode session export" if self.is_version_2 else "opencode export"
        return InvalidInput(
            f"OpenCode's database is never changed. Use /better-compact in the session, "
            f"or compact what `{export} {self.session}` prints."
        )


def _text(fields: object, key: str) -> str | None:
    value = fields.get(key) if isinstance(fields, dict) else None
    return value if isinstance(value, str) else None


FILE_TYPE = OpenCodeExport
