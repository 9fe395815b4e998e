"""Finds out what kind of session a file holds."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

from better_compact.errors import InvalidInput
from better_compact.files.base import SessionFile
from better_compact.files.source import MAX_NESTING, Source

TYPES: tuple[str, ...] = (
    # Modules of this package, tried in order. The wire formats come after all of them.
    "claude_code",
    "codex",
    "opencode",
    "pi",
)


def read_session(path: Path) -> SessionFile:
    """Raises InvalidInput, with the cause, for a file that holds no session."""
    if path.name.startswith("ses_") and path.parent.is_file():
        from better_compact.files.opencode_database import read_stored

        with reading_errors(path):
            return read_stored(path)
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
    """Around code that looks into a file's entries, and writes nothing: any field can be missing or of any type."""
    try:
        yield
    except InvalidInput:
        raise
    except RecursionError:
        raise InvalidInput(f"{path} nests too deeply; {MAX_NESTING} levels are safe. Nothing was changed.") from None
    except (LookupError, TypeError, AttributeError, ValueError, OverflowError) as error:
        cause = f"an entry has no {error}" if isinstance(error, KeyError) else error
        raise InvalidInput(f"{path} is not laid out as expected ({cause}). Nothing was changed.") from error


def _types() -> Iterator[type[SessionFile]]:
    for name in TYPES:
        yield import_module(f"{__package__}.{name}").FILE_TYPE
    from better_compact.files.wire import MessageDocument, MessageLines

    yield from (MessageDocument, MessageLines)
