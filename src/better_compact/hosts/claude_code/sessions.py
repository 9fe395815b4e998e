"""Where Claude Code keeps its sessions, and how one is reopened."""

import os
import re
import unicodedata
from contextlib import suppress
from pathlib import Path

from better_compact.core.text import to_bytes
from better_compact.errors import InvalidInput
from better_compact.files.source import entry_of
from better_compact.store.projects import is_same_folder

USUAL_WINDOW, LONG_WINDOW = 200_000, 1_000_000
_LONGEST_NAME = 200
_ROOMY_SHARE = 0.75
"""The host starts its own compaction not far above this share of the window."""


def projects_folder() -> Path:
    return config_folder() / "projects"


def session_files(project: Path) -> list[Path]:
    """Newest first. A file with only bookkeeping, or a subagent's lines, is no session."""
    paths = str(project.absolute()), str(project.resolve())
    spellings = {*paths, *(unicodedata.normalize(form, path) for path in paths for form in ("NFC", "NFD"))}
    names = set(map(_folder_name, spellings))
    # The host cuts a long name and adds a hash.
    patterns = (f"{name[:_LONGEST_NAME]}-*" if len(name) > _LONGEST_NAME else name for name in names)
    files = {file for pattern in patterns for file in projects_folder().glob(f"{pattern}/*.jsonl")}
    return _newest_first([file for file in files if _is_of_project(file, project) and _has_conversation(file)])


def find_session(session: str | None, project: Path) -> Path:
    """By its id or the start of one, in any project. With no id, the project's newest."""
    if session is None:
        if files := session_files(project):
            return files[0]
        raise InvalidInput(
            f"Claude Code has no session for {project} in {projects_folder()}. "
            "Run this in the project's folder, give a session id, or set CLAUDE_CONFIG_DIR."
        )
    if files := sessions_named(session):
        here = [file for file in files if _is_folder_of(file.parent, str(project)) and _is_of_project(file, project)]
        return _newest_first(here or files)[0]
    raise InvalidInput(f"There is no session {session!r} in {projects_folder()}. Check the id, or CLAUDE_CONFIG_DIR.")


def sessions_named(session: str) -> list[Path]:
    files = list(projects_folder().glob(f"*/{session}*.jsonl")) if re.fullmatch(r"[\w-]{1,100}", session) else []
    files = [file for file in files if file.stem == session] or files
    if len(ids := sorted({file.stem for file in files})) > 1:
        raise InvalidInput(f"{len(ids)} sessions start with {session!r}: {', '.join(ids[:5])}. Give more of the id.")
    return files


def holds(path: Path, uuid: str) -> bool:
    """Whether a session's file has that line. A fork's lines keep the uuids that they had."""
    with path.open("rb") as lines:
        return any(to_bytes(uuid) in line and entry_of(line).get("uuid") == uuid for line in lines)


def resume_arguments(session: str, model: str | None, tokens: int) -> list[str]:
    """The file names its model without the suffix that chose the long window."""
    needs_long_window = model and "haiku" not in model and tokens > USUAL_WINDOW * _ROOMY_SHARE
    return [
        "--resume",
        session,
        *(["--model", f"{model.removesuffix('[1m]')}[1m]"] if model and needs_long_window else []),
    ]


def _folder_name(folder: str) -> str:
    # JavaScript replaces each half of a character beyond the first plane.
    return re.sub(r"[^A-Za-z0-9]", lambda found: "--" if ord(found[0]) > 0xFFFF else "-", folder)


def _is_folder_of(folder: Path, project: str) -> bool:
    names = (_folder_name(unicodedata.normalize(form, project)) for form in ("NFC", "NFD"))
    return any(name[:_LONGEST_NAME] == folder.name[:_LONGEST_NAME] for name in (_folder_name(project), *names))


def _is_of_project(file: Path, project: Path) -> bool:
    """Projects such as `shop/api` and `shop-api` share a folder, so the session's own lines decide.

    A fork can start with lines from anywhere, and a shell can wander. So the first working folder that explains where
    the file lies is the session's. Where none does, a person has put the file there.
    """
    with suppress(OSError, RecursionError), file.open("rb") as lines:
        for line in lines:
            folder = entry_of(line).get("cwd") if b'"cwd"' in line else None
            if isinstance(folder, str) and _is_folder_of(file.parent, folder):
                return is_same_folder(folder, project)
    return True


def _newest_first(files: list[Path]) -> list[Path]:
    return sorted(files, key=os.path.getmtime, reverse=True)


def _has_conversation(file: Path) -> bool:
    try:
        with file.open("rb") as lines:
            entries = (entry_of(line) for line in lines if b'"uuid"' in line)
            return any(entry.get("type") in ("user", "assistant") and not entry.get("isSidechain") for entry in entries)
    except RecursionError:
        return True
    except OSError:
        return False


def config_folder() -> Path:
    return Path(os.environ.get("CLAUDE_CONFIG_DIR") or "~/.claude").expanduser()
