"""What Claude Code's own files show of the tools, skills and agents that a person has and uses.

A month of sessions can be gigabytes. So the names and counts of each file are cached, and only new lines are read.
"""

import json
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from hashlib import blake2b
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from better_compact.core.tokens import estimate_tokens
from better_compact.core.unused import DAY, EVIDENCE_DAYS, NEW_DAYS, Evidence, Seen, Sort
from better_compact.hosts.claude_code.listings import SORT_OF, descriptions_in, listed_in
from better_compact.store.disk import make_private_folder, replace_file

_NAME = re.compile(r"[\w:./ -]{1,100}")
_COMMAND = re.compile(r"<command-name>/?([^<]*)</command-name>")
_FRONT_MATTER_NAME = re.compile(r"^name:[ \t]*[\"']?(.*?)[\"']?\s*$", re.M)


class _Input(Struct):
    skill: Any = None
    subagent_type: Any = None


class _Block(Struct):
    type: str = ""
    name: str = ""
    text: str = ""
    input: _Input | str | None = None


class _Message(Struct):
    id: str | None = None
    model: str | None = None
    content: str | list[_Block] = ""


class _Line(Struct, rename="camel"):
    """All other fields, and so nearly all of a file, are passed over without being decoded."""

    type: str = ""
    timestamp: str = ""
    copy_of: Any = None
    message: _Message | None = None
    attachment: dict[str, Any] = {}
    shape: dict[str, Any] = {}


_DECODER = msgspec.json.Decoder(_Line)


class _Progress(Struct):
    seen: Seen
    inode: int = 0
    offset: int = 0
    last_reply: str | None = None
    deferred: set[str] = set()


class _Cache(Struct):
    files: dict[str, _Progress] = {}
    tool_tokens: dict[str, int] = {}
    """It outlasts the files, since none holds the definition of a tool that is deferred."""


class History:
    """The sessions in one of Claude Code's configuration folders."""

    def __init__(self, config: Path, home: Path) -> None:
        self.config = config
        self.folder = home / "unused" / _digest(config)
        self._file = self.folder / "evidence-1.json"

    @cached_property
    def _cache(self) -> _Cache:
        try:
            return msgspec.json.decode(self._file.read_bytes(), type=_Cache)
        except (OSError, msgspec.DecodeError):
            return _Cache()

    @property
    def tool_tokens(self) -> dict[str, int]:
        return self._cache.tool_tokens

    def choice_file(self, session: str) -> Path:
        return self.folder / f"{_digest(session)}.choice"

    def read(self, now: float, seconds: float, *, keeps: bool = True) -> Evidence | None:
        """None if that time was too short, since any line may hold a use. The next call carries on."""
        deadline, known, kept = time.monotonic() + seconds, self._cache.files, dict[str, _Progress]()
        projects, is_whole, has_news = self.config / "projects", True, False
        sessions = list(projects.glob("*/*.jsonl"))
        for path in (*sessions, *projects.glob("*/*/subagents/**/agent-*.jsonl")):
            with suppress(FileNotFoundError, IsADirectoryError, PermissionError):
                stat, key = path.stat(), _digest(path)
                if stat.st_mtime < now - EVIDENCE_DAYS * DAY:
                    continue
                progress = kept[key] = known.get(key) or _Progress(
                    Seen(path.stem.startswith("agent-"), key, {}, {}, {})
                )
                if progress.inode != stat.st_ino or progress.offset > stat.st_size:
                    # A rewrite can have dropped calls that were made.
                    progress = kept[key] = _Progress(progress.seen._replace(requests={}), stat.st_ino)
                if is_whole and progress.offset < stat.st_size:
                    is_whole, has_news = self._read_on(path, progress, stat.st_mtime, deadline), True
        self._cache.files = kept
        if keeps and (has_news or kept.keys() != known.keys()):
            self._save(sessions, now)
        return Evidence((each.seen for each in kept.values()), now) if is_whole else None

    def _read_on(self, path: Path, progress: _Progress, written: float, deadline: float) -> bool:
        with path.open("rb", buffering=1 << 20) as lines:
            lines.seek(progress.offset)
            for raw in lines:
                if line := _decoded(raw):
                    self._note(line, progress, written)
                elif not raw.endswith(b"\n"):
                    break
                progress.offset += len(raw)
                if time.monotonic() > deadline:
                    return False
        return True

    def _note(self, line: _Line, progress: _Progress, written: float) -> None:
        seen, message = progress.seen, line.message
        if message and line.type in ("user", "assistant"):
            at = _seconds(line.timestamp) or written
            for sort, name in _uses(line.type, message):
                seen.used.setdefault(sort, {})[name] = at
            is_reply = line.type == "assistant" and message.model != "<synthetic>" and not line.copy_of
            if is_reply and (message.id is None or message.id != progress.last_reply):
                if message.id and not seen.requests:
                    progress.seen = seen._replace(origin=_digest(f"{message.id} {line.timestamp}"))
                progress.last_reply, day = message.id, int(at // DAY)
                seen.requests[day] = seen.requests.get(day, 0) + 1
        elif not seen.is_subagent:
            self._note_lists(line, progress)

    def _note_lists(self, line: _Line, progress: _Progress) -> None:
        seen, payload = progress.seen, line.attachment
        kind = str(payload.get("type"))
        if sort := SORT_OF.get(kind):
            names = names_in(payload) or descriptions_in(sort, listed_in(payload))
            seen.offered.setdefault(sort, set()).update(filter(_NAME.fullmatch, names))
        elif tools := tools_in(line.shape) or (kind == "prompt_snapshot" and tools_in(payload)):
            for name in tools.keys() - seen.offered.setdefault("tool", set()):
                self.tool_tokens[name] = tokens_of(tools[name])
            seen.offered["tool"].update(tools)
        elif kind == "deferred_tools_delta":
            progress.deferred.update(name for name in names_in(payload) if not name.startswith("mcp__"))
        # The deferred ones alone are no list of the tools.
        if "tool" in seen.offered:
            seen.offered["tool"] |= progress.deferred
            progress.deferred.clear()

    def _save(self, sessions: list[Path], now: float) -> None:
        """A cache that cannot be written only costs time. A choice goes with its session's file."""
        with suppress(OSError):
            make_private_folder(self.folder)
            replace_file(self._file, msgspec.json.encode(self._cache), durable=False)
            for path in set(self.folder.glob("*.choice")) - {self.choice_file(each.stem) for each in sessions}:
                if path.stat().st_mtime < now - DAY:
                    path.unlink()

    def fresh(self, project: Path, now: float) -> set[str]:
        """The names of the person's files that were edited of late, and of plugins that are new or the project's."""
        since, names = now - NEW_DAYS * DAY, set[str]()
        files = ("skills/*/SKILL.md", "skills/*/skills/*/SKILL.md", "commands/**/*.md", "agents/**/*.md")
        for path in (path for pattern in files for path in self.config.glob(pattern)):
            with suppress(OSError):
                if max(path.stat().st_mtime, path.lstat().st_mtime) > since:
                    names.add(path.parent.name if path.name == "SKILL.md" else path.stem)
                    names.update(_FRONT_MATTER_NAME.findall(path.read_text("utf-8", "replace"))[:1])
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            plugins = json.loads((self.config / "plugins/installed_plugins.json").read_bytes())["plugins"]
            for name, install in ((name, each) for name, installs in plugins.items() for each in installs):
                if _seconds(install.get("installedAt", "")) > since or install.get("projectPath") == str(project):
                    names.add(f"{name.partition('@')[0]}:")
        return names


def tools_in(record: dict[str, Any]) -> dict[str, Any]:
    """By name, the definitions that a request's shape or a snapshot of the prompt has in view."""
    tools = record.get("tools")
    sent = (each.get("schema", each) for each in tools if type(each) is dict) if type(tools) is list else ()
    return {str(each.get("name")): each for each in sent if type(each) is dict and not each.get("defer_loading")}


def tokens_of(definition: object) -> int:
    return estimate_tokens(json.dumps(definition, ensure_ascii=False))


def names_in(payload: dict[str, Any]) -> list[str]:
    names = payload.get("addedNames") or payload.get("addedTypes") or payload.get("names")
    return list(map(str, names)) if type(names) is list else []


def uses_in(entry: dict[str, Any]) -> list[tuple[Sort, str]]:
    try:
        return _uses(entry["type"], msgspec.convert(entry.get("message"), _Message))
    except (msgspec.ValidationError, UnicodeError):
        return []


def _uses(role: str, message: _Message) -> list[tuple[Sort, str]]:
    """The model writes these, so what is no name is left out. A call that a compaction has made up is no use."""
    if message.model == "<synthetic>":
        return []
    named = ((sort, name) for sort, name in _named(role, message) if isinstance(name, str))
    return [(sort, name.removeprefix("/")) for sort, name in named if _NAME.fullmatch(name)]


def _named(role: str, message: _Message) -> Iterator[tuple[Sort, object]]:
    for block in [_Block(text=message.content)] if isinstance(message.content, str) else message.content:
        if block.type == "tool_use":
            yield "tool", block.name
            if isinstance(block.input, _Input) and block.name == "Skill":
                yield "skill", block.input.skill
            elif isinstance(block.input, _Input) and block.name in ("Agent", "Task"):
                yield "agent", block.input.subagent_type or "general-purpose"
        elif role == "user" and block.text.startswith("<command-"):
            yield from (("skill", name) for name in _COMMAND.findall(block.text)[:1])


def _decoded(raw: bytes) -> _Line | None:
    with suppress(ValueError, msgspec.DecodeError, RecursionError):
        return _DECODER.decode(raw)
    # The quick decoder refuses a BOM, a stray byte and half of a surrogate pair.
    with suppress(ValueError, msgspec.DecodeError, RecursionError):
        return msgspec.convert(json.loads(raw.decode("utf-8-sig", "replace")), _Line)
    return None


def _seconds(timestamp: str) -> float:
    try:
        return datetime.fromisoformat(timestamp).timestamp()
    except (ValueError, OverflowError):
        return 0


def _digest(name: str | Path) -> str:
    return blake2b(str(name).encode(errors="replace"), digest_size=10).hexdigest()
