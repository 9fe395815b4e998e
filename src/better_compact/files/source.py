"""A file's bytes, as lines, and the JSON that they hold."""

import codecs
import json
import os
import stat
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import msgspec

from better_compact.errors import InvalidInput

MAX_BYTES = 1 << 30
MAX_LINES = 2_000_000
_decode = json.JSONDecoder().decode


class Source:
    def __init__(self, path: Path, lines: list[bytes], earlier: "Source | None" = None) -> None:
        """`earlier` spares parsing the lines that it has parsed or made."""
        self.path = path
        self.lines = lines
        """Each with its own ending, so that together they are the file."""
        self._earlier = earlier
        self._made: list[tuple[bytes, dict[str, Any]]] = []

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            status = path.stat()
            if not stat.S_ISREG(status.st_mode):
                raise InvalidInput(f"{path} is not a file. Name a session file.")
            if status.st_size > MAX_BYTES:
                raise InvalidInput(f"{path} is larger than the limit of {MAX_BYTES >> 30} GiB. Nothing was changed.")
            with path.open("rb", buffering=1 << 20) as file:
                lines = [line for line, _ in zip(file, range(MAX_LINES + 1), strict=False)]
        except OSError as error:
            raise InvalidInput(f"Cannot read {path}: {error.strerror}.") from error
        if len(lines) > MAX_LINES:
            raise InvalidInput(f"{path} has more than the limit of {MAX_LINES:,} lines. Nothing was changed.")
        if lines and (lines[0].startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in lines[0][:2]):
            raise InvalidInput(f"{path} is UTF-16 or is not text. Save it as UTF-8.")
        return cls(Path(os.path.realpath(path)), lines)

    def with_lines(self, lines: list[bytes]) -> "Source":
        """Another state of the same file."""
        return Source(self.path, lines, self)

    @cached_property
    def entries(self) -> list[dict[str, Any]]:
        """The object on each line. Empty for a line that is blank, torn or anything but an object."""
        earlier = self._earlier
        if earlier is None or "entries" not in vars(earlier):
            return list(map(entry_of, self.lines))
        known = {id(line): entry for line, entry in (*zip(earlier.lines, earlier.entries, strict=True), *earlier._made)}
        return [known.get(id(line)) or entry_of(line) for line in self.lines]

    @cached_property
    def is_document(self) -> bool:
        """Whether it starts as one JSON value spread over lines, so that its lines mean nothing alone."""
        first = next((line for line in self.lines if line.strip()), b"").removeprefix(codecs.BOM_UTF8).strip()
        return first.startswith(b"[") or first == b"{" or first.endswith((b",", b"["))

    @cached_property
    def document(self) -> Any:
        """The whole file as one JSON value. None if it is anything else, such as several lines of JSON."""
        try:
            return _decode(b"".join(self.lines).decode("utf-8-sig"))
        except ValueError as error:
            if self.is_document:
                cause = "is not UTF-8" if isinstance(error, UnicodeError) else "is not valid JSON"
                raise InvalidInput(f"{self.path} {cause}: {error}. Nothing was changed.") from None
            return None

    @property
    def unreadable(self) -> list[int]:
        """The numbers of the lines, counted from 1, that are neither blank nor a JSON object."""
        pairs = enumerate(zip(self.lines, self.entries, strict=True), 1)
        return [at for at, (line, entry) in pairs if not entry and line.strip(b"\xef\xbb\xbf \t\r\n{}")]

    @cached_property
    def newline(self) -> bytes:
        return b"\r\n" if self.lines and self.lines[0].endswith(b"\r\n") else b"\n"

    def line_of(self, entry: dict[str, Any]) -> bytes:
        """A new line, with this file's line ending."""
        line = encode(entry) + self.newline
        self._made.append((line, entry))
        return line

    def followed_by(self, lines: list[bytes], more: list[bytes]) -> list[bytes]:
        """`lines` and then `more`, which must not run into a last line that was left open."""
        if more and lines and not lines[-1].endswith(b"\n"):
            return [*lines[:-1], lines[-1] + self.newline, *more]
        return lines + more


def entry_of(line: bytes) -> dict[str, Any]:
    try:
        value = msgspec.json.decode(line)
    except ValueError:
        value = _as_hosts_read(line)
    return value if type(value) is dict else {}


def _as_hosts_read(line: bytes) -> object:
    """JavaScript hosts take half an emoji as it is and a stray byte as U+FFFD. The fast reader takes neither."""
    try:
        return _decode(line.decode("utf-8", "replace").removeprefix("\ufeff"))
    except ValueError:
        return None


def encode(value: object, indent: str | None = None) -> bytes:
    if indent is None:
        with suppress(UnicodeEncodeError):
            return msgspec.json.encode(value)
    text = json.dumps(value, ensure_ascii=False, indent=indent, separators=(",", ":" if indent is None else ": "))
    # Half an emoji stays, as an escape.
    return text.encode("utf-8", "backslashreplace")
