"""Reads a session file: what each type of file must say about itself, and which type it is."""

import io
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from types import UnionType
from typing import Any, ClassVar, NamedTuple, Self

from better_compact.core.calibration import Calibration
from better_compact.core.host_state import HostState
from better_compact.core.tokens import overhead_tokens
from better_compact.engine.outcome import Outcome
from better_compact.errors import BetterCompactError, InvalidInput
from better_compact.files.source import Source, encode
from better_compact.formats import Format, Message, apply_patches
from better_compact.formats.conversation import Conversation
from better_compact.formats.detection import format_of
from better_compact.formats.model_table import known_window
from better_compact.formats.models import usual_cache_ttl
from better_compact.registry import hosts_offering, part_of

MAX_NESTING = 200
"""Always read. Deeper JSON is read as far as the interpreter's stack allows, and refused past that."""
_INDENT = re.compile(rb"[ \t]{0,8}")


class Earlier(NamedTuple):
    """How a file stood before its first compaction, and what has been added to it since its last."""

    original: list[bytes]
    added: list[int]
    """Indexes into the file's present `units`."""
    is_intact: bool
    """Whether the rest is just as we wrote it. If not, `added` also holds the units that were changed."""


class SessionFile(ABC):
    """One state of one file. It never writes, and changes nothing that it has read."""

    appends: ClassVar[bool] = False
    """Whether `compacted` and `restored` only add lines. They are then appended to the file, with no backup."""
    folds_large_calls: ClassVar[bool] = False
    """Whether a record can stand for a step while each line keeps its place, so that no flag need ask for it."""
    recall_hint: ClassVar[str] = HostState.recall_hint
    """How the model recalls a ref in this file's host."""
    field_types: ClassVar[Mapping[str, type | UnionType]] = {}
    """Fields of a line that only `compacted` looks at. They are checked first, so that a crash there is ours."""
    format: Format

    def __init__(self, source: Source) -> None:
        self.source = source
        self.path = source.path

    @classmethod
    def read_stored(cls, path: Path) -> "SessionFile | None":
        """For a host that keeps sessions in a database: the one that `path` names, if it names one."""
        return None

    @classmethod
    @abstractmethod
    def recognises(cls, source: Source) -> bool:
        """Look at `source.entries` for JSON Lines, unless `source.is_document`, and else at `source.document`."""

    @property
    @abstractmethod
    def messages(self) -> list[Message]:
        """What the host would send on resuming, in order, as `format` reads it. Make it a cached property."""

    def recorded(self) -> list[Message]:
        """All that the live branch ever held, once each and in order, across the host's own compactions."""
        return self.messages

    def archivable(self) -> tuple[list[list[Message]], list[str]]:
        """What a lost archive is made again from: histories, oldest first, and the lists that records name."""
        return [self.recorded()], []

    def time_of(self, message: Message) -> float | None:
        """When one of `messages` or of `recorded()` was written, in seconds since the epoch."""
        return self.format.time_of(message)

    @property
    def session(self) -> str:
        """The host's id for the session. The path, for a file that has none."""
        return str(self.path)

    @property
    def project(self) -> str | None:
        return None

    @property
    def model(self) -> str | None:
        return None

    @property
    def window(self) -> int | None:
        return known_window(self.model)

    @property
    def cache_ttl(self) -> float | None:
        """Seconds that the session's prompt cache lasts, where that is known."""
        return usual_cache_ttl(self.model)

    @property
    def overhead(self) -> int:
        """Estimated tokens of a system prompt and tool definitions that are not among the messages."""
        return 0

    def calibration(self, conversation: Conversation) -> Calibration:
        """From the usage that the file records for `conversation`, which holds `messages`."""
        return Calibration()

    def check_fields(self) -> None:
        for name, kind in self.field_types.items():
            for number, entry in enumerate(self.source.entries, 1):
                if name in entry and not isinstance(entry[name], kind):
                    raise InvalidInput(f"Line {number} of {self.path} has a malformed {name}. Nothing was changed.")

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keeps the host out while we write, where the host has a lock."""
        yield

    def ensure_closed(self) -> None:  # noqa: B027
        """Raises SessionInUse for a live session. Asked before any work, and again just before the write."""

    @abstractmethod
    def compacted(self, outcome: Outcome, *, aggressive: bool) -> list[bytes]:
        """All lines of the new file. Read again, it must show what `messages` show under `outcome.patches`."""

    @property
    def units(self) -> list[bytes]:
        """The pieces by which the file grows."""
        return self.source.lines

    @abstractmethod
    def unwound(self, earlier: Earlier) -> list[bytes] | None:
        """The original lines with the later turns after them. None if the two can no longer be joined."""

    def restored(self) -> list[bytes] | None:
        """Undo the compactions that the file itself records, which need no backup. None if there are none."""
        return None

    def with_lines(self, lines: list[bytes]) -> Self:
        return type(self)(self.source.with_lines(lines))


class LinesFile(SessionFile):
    @property
    @abstractmethod
    def live_lines(self) -> list[int]:
        """The index of the line of each of `messages`. Make it a cached property."""

    @cached_property
    def messages(self) -> list[Message]:
        entries = self.source.entries
        return [entries[at] for at in self.live_lines]

    def compacted(self, outcome: Outcome, *, aggressive: bool) -> list[bytes]:
        """Override this where entries wrap their messages or name their parents, and end with `replaced`."""
        return self.replaced({self.live_lines[at]: entries for at, entries in outcome.patches.items()})

    def replaced(self, changes: dict[int, list[Message]]) -> list[bytes]:
        """The file with these entries in place of the lines at those indexes."""
        source, lines = self.source, list[bytes]()
        for at, line in enumerate(source.lines):
            if at not in changes:
                lines.append(line)
                continue
            for entry in changes[at]:
                if lines and not lines[-1].endswith(b"\n"):
                    lines[-1] += source.newline
                lines.append(line if entry is source.entries[at] else source.line_of(entry))
        return lines

    def unwound(self, earlier: Earlier) -> list[bytes] | None:
        """Override this where a later line can name a line of ours as its parent."""
        if not earlier.is_intact:
            return None
        return self.source.followed_by(earlier.original, [self.source.lines[at] for at in earlier.added])


class DocumentFile(SessionFile):
    @property
    @abstractmethod
    def key(self) -> str | None:
        """Where the object holds its messages. None if the document is the list itself."""

    @property
    def stored(self) -> list[Message]:
        """Every message in the file."""
        stored: list[Message] = self.source.document[self.key] if self.key else self.source.document
        return stored

    @property
    def live(self) -> list[int]:
        """The index in `stored` of each of `messages`."""
        return list(range(len(self.stored)))

    @cached_property
    def messages(self) -> list[Message]:
        stored = self.stored
        return [stored[at] for at in self.live]

    def compacted(self, outcome: Outcome, *, aggressive: bool) -> list[bytes]:
        live = self.live
        return self.holding(apply_patches(self.stored, {live[at]: new for at, new in outcome.patches.items()}))

    def holding(self, messages: list[Message]) -> list[bytes]:
        """The file with other messages, and with its other keys, indentation and line ending."""
        source = self.source
        second = next((line for line in source.lines[1:] if line.strip()), None)
        indent = second and _INDENT.match(second)
        data = encode({**source.document, self.key: messages} if self.key else messages, indent and indent[0].decode())  # type: ignore[arg-type]
        return io.BytesIO((data + b"\n").replace(b"\n", source.newline)).readlines()

    @cached_property
    def units(self) -> list[bytes]:
        return [encode(message) for message in self.stored]

    def unwound(self, earlier: Earlier) -> list[bytes] | None:
        if not earlier.is_intact:
            return None
        stored = self.stored
        return self.holding(self.with_lines(earlier.original).stored + [stored[at] for at in earlier.added])


_KEYS = ("messages", "input", "history")
_RESPONSES_ITEMS = ("reasoning", "function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output")


def read_session(path: Path) -> SessionFile:
    """Raises InvalidInput, with the cause, for a file that holds no session."""
    if path.parent.is_file():
        with reading_errors(path):
            if stored := next(filter(None, (file_type.read_stored(path) for file_type in _types())), None):
                return stored
    source = Source.read(path)
    with reading_errors(path):
        for file_type in _types():
            if file_type.recognises(source):
                file = file_type(source)
                file.messages  # noqa: B018
                return file
    cause = "is not a session file" if any(map(bytes.strip, source.lines)) else "is empty"
    if source.document is None and source.unreadable:
        cause += f" (line {source.unreadable[0]} is not a JSON object)"
    raise InvalidInput(
        f"{path} {cause}. Give a Claude Code, Codex or pi session, an OpenCode export, "
        "or Anthropic or OpenAI messages as a JSON list, a request body or JSON Lines."
    )


@contextmanager
def reading_errors(path: Path) -> Iterator[None]:
    """Only around code that looks into a file's entries, where any field can be missing or of any type.

    Once a history has been read from them, a crash is our own fault, and must not be blamed on the file.
    """
    try:
        with nesting_errors(path):
            yield
    except BetterCompactError:
        raise
    except (LookupError, TypeError, AttributeError, ValueError, OverflowError) as error:
        cause = f"an entry has no {error}" if isinstance(error, KeyError) else error
        raise InvalidInput(f"{path} is not laid out as expected ({cause}). Nothing was changed.") from error


@contextmanager
def nesting_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise InvalidInput(f"{path} nests too deeply; {MAX_NESTING} levels are safe. Nothing was changed.") from None


def _types() -> Iterator[type[SessionFile]]:
    yield from (part_of(host, "FILE_TYPE") for host in hosts_offering("FILE_TYPE"))
    yield from (MessageDocument, MessageLines)


class MessageDocument(DocumentFile):
    @classmethod
    def recognises(cls, source: Source) -> bool:
        document = source.document
        return _are_messages(document) or document == [] or _key_in(document) is not None

    @cached_property
    def key(self) -> str | None:
        return _key_in(self.source.document)

    @cached_property
    def format(self) -> Format:  # type: ignore[override]
        return format_of(self.stored, "openai-responses" if self.key == "input" else "openai-chat")

    @property
    def model(self) -> str | None:
        model = self._body.get("model")
        return model if isinstance(model, str) else None

    @property
    def overhead(self) -> int:
        return overhead_tokens(*map(self._body.get, ("system", "instructions", "tools")))

    @property
    def _body(self) -> dict[str, Any]:
        return self.source.document if self.key else {}


class MessageLines(LinesFile):
    @classmethod
    def recognises(cls, source: Source) -> bool:
        return not source.is_document and _are_messages(list(filter(None, source.entries)))

    @cached_property
    def live_lines(self) -> list[int]:
        return [at for at, entry in enumerate(self.source.entries) if entry]

    @cached_property
    def units(self) -> list[bytes]:
        """A program that adds a turn may well write every line afresh, in its own spacing."""
        source = self.source
        return [encode(entry) if entry else line for line, entry in zip(source.lines, source.entries, strict=True)]

    @cached_property
    def format(self) -> Format:  # type: ignore[override]
        return format_of(self.messages, "openai-chat")


def _key_in(document: Any) -> str | None:
    return next((key for key in _KEYS if _are_messages(document.get(key))), None) if type(document) is dict else None


def _are_messages(value: Any) -> bool:
    return (
        isinstance(value, list)
        and all(isinstance(each, dict) for each in value)
        and any("role" in each or "parts" in each or each.get("type") in _RESPONSES_ITEMS for each in value)
    )
