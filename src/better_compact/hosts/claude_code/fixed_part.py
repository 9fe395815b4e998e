"""What a Claude Code session's file shows of its fixed part, and the host's own ways to turn a source off."""

import json
import re
import time
from collections.abc import Iterator
from math import inf
from pathlib import Path
from typing import Any

from better_compact.analysis.fixed_part import AGENTS, HOOKS, SKILLS, SYSTEM_PROMPT, TOOLS, Source, Switch, Told
from better_compact.analysis.usage import text
from better_compact.core.descriptions import ELLIPSIS
from better_compact.core.text import strings_in
from better_compact.core.tokens import estimate_tokens
from better_compact.core.unused import Sort
from better_compact.files.reading import SessionFile
from better_compact.formats import seconds_of
from better_compact.hosts.claude_code import listings
from better_compact.hosts.claude_code.attachments import SPOKEN_HOOKS
from better_compact.hosts.claude_code.evidence import History, names_in, tokens_of, tools_in, uses_in
from better_compact.hosts.claude_code.trimming import ALWAYS_IN_VIEW, MODELS_OWN_AGENTS, Choice, stored_choice

Entry = dict[str, Any]


def told_by(file: SessionFile, home: Path) -> Told:
    entries, config = file.source.entries, _config_of(file.path)
    history = History(config, home) if config else None
    session = next((text(entry["sessionId"]) for entry in entries if "sessionId" in entry), "")
    reader = _Reader((history and stored_choice(history, session)) or Choice(), file.path.stem.startswith("agent-"))
    for entry in entries:
        if reader.is_subagent or not entry.get("isSidechain"):
            reader.read(entry)
    return reader.finish()


def uses_beside(path: Path, home: Path) -> dict[str, float]:
    """In the last month's sessions of every project."""
    if not (config := _config_of(path)):
        return {}
    history = History(config, home)
    evidence = history.read(time.time(), inf, keeps=history.folder.exists())
    uses = sorted(evidence.uses() if evidence else (), key=lambda use: use[2])
    return {_item(sort, name): at for sort, name, at in uses}


def _config_of(path: Path) -> Path | None:
    return next((folder.parent for folder in path.parents[1:6] if folder.name == "projects"), None)


class _Reader:
    """Goes through a file's lines in order. A source rides on the requests from its line until something ends it."""

    def __init__(self, choice: Choice, is_subagent: bool) -> None:
        self.is_subagent, self.uses = is_subagent, dict[str, float]()
        self._choice, self._last_reply = choice, -inf
        self._shape: Entry = {}
        self._shapes: dict[str, Entry] = {}
        """By their hashes, and by the ids of the requests that had them."""
        self._ended: list[Source] = []
        self._prompt: list[Source] = []
        self._deferred: dict[str, Source] = {}
        self._conversation: list[Source] = []

    def finish(self) -> Told:
        sources = [*self._ended, *self._prompt, *self._deferred.values(), *self._conversation]
        return Told(sources, self.uses, is_whole=bool(self._shape))

    def read(self, entry: Entry) -> None:
        kind, payload = entry.get("type"), _object(entry.get("attachment"))
        if kind in ("user", "assistant"):
            if (shape := self._shapes.get(text(entry.get("requestRef")))) and shape is not self._shape:
                self._prompt, self._shape = self._end(self._prompt) + self._begun(_of_shape(shape)), shape
            at = seconds_of(entry.get("timestamp")) or 0
            self._last_reply = max(self._last_reply, at) if kind == "assistant" else self._last_reply
            for sort, name in uses_in(entry):
                self.uses[_item(sort, name)] = max(at, 1)
                if sort == "tool" and name in self._deferred:
                    self._end([self._deferred.pop(name)])
        elif "compactMetadata" in entry:
            self._conversation = self._end(self._conversation)
        elif kind == "api-request-shape":
            self._shapes[text(entry.get("shapeHash"))] = _object(entry.get("shape"))
        elif kind == "api-request":
            self._shapes[text(entry.get("id"))] = self._shapes.get(text(entry.get("shapeHash")), {})
        elif payload:
            self._conversation += self._begun(self._of_attachment(entry, payload))
            for name in names_in(payload) if payload.get("type") == "deferred_tools_delta" else ():
                if name in self._choice.deferred and "surfacedNames" not in payload:
                    moved = Source(TOOLS, 0, self._last_reply, moved=self._choice.tool_tokens.get(name, 0))
                    self._deferred.setdefault(name, moved)

    def _begun(self, sources: Iterator[Source]) -> list[Source]:
        return [source._replace(since=self._last_reply) for source in sources]

    def _end(self, sources: list[Source]) -> list[Source]:
        self._ended += (source._replace(until=self._last_reply) for source in sources)
        return []

    def _of_attachment(self, entry: Entry, payload: Entry) -> Iterator[Source]:
        kind, sent = text(payload.get("type")), "\n".join(strings_in(entry.get("rendered")))
        if sort := listings.SORT_OF.get(kind):
            yield from self._of_list(sort, sent or listings.listed_in(payload))
        elif kind == "deferred_tools_delta":
            yield from (
                _tool(name, estimate_tokens(name) + 1) for name in names_in(payload) if name.startswith("mcp__")
            )
        elif kind == "mcp_instructions_delta":
            for name, block in zip(names_in(payload), strings_in(payload.get("addedBlocks")), strict=False):
                yield _tool("mcp__" + re.sub(r"[^A-Za-z0-9-]", "_", name), estimate_tokens(block))
        elif kind in ("instructions", "nested_memory"):
            files = payload.get("files") if kind == "instructions" else [payload.get("content")]
            for each in map(_object, files if type(files) is list else ()):
                yield Source(
                    text(each.get("path")) or "an instruction file", estimate_tokens(text(each.get("content")))
                )
        elif kind == "hook_additional_context" or (kind == "hook_success" and payload.get("hookEvent") in SPOKEN_HOOKS):
            tokens = estimate_tokens(said := "\n".join(strings_in(payload.get("content"))))
            yield Source(SKILLS, tokens, moved=-tokens) if listings.BROUGHT in said else Source(HOOKS, tokens)

    def _of_list(self, sort: Sort, listed: str) -> Iterator[Source]:
        for name, entry in listings.entries_in(sort, listed).items():
            tokens, moved = estimate_tokens(entry), self._choice.shortened.get(sort, {}).get(name, 0)
            # Older releases store the list as it was before we shortened it.
            if f" {ELLIPSIS}" not in entry:
                moved = 0 if self.is_subagent else min(moved, tokens)
                tokens -= moved
            group = SKILLS if sort == "skill" else AGENTS
            switch = None if name in MODELS_OWN_AGENTS else _switch(sort, name)
            yield Source(group, tokens, item=_item(sort, name), switch=switch, moved=moved)


def _of_shape(shape: Entry) -> Iterator[Source]:
    yield Source(SYSTEM_PROMPT, sum(map(estimate_tokens, strings_in(shape.get("system")))))
    yield from (_tool(name, tokens_of(definition)) for name, definition in tools_in(shape).items())


def _tool(name: str, tokens: int) -> Source:
    item = _item("tool", name)
    if item.startswith("MCP server "):
        plugin = re.match(r"mcp__plugin_([^_]+)_", name)
        switch = _switch("tool", f"{plugin[1]}:") if plugin else Switch(item, "disable it in /mcp")
        return Source(item, tokens, item=item, switch=None if plugin and plugin[1] == "better-compact" else switch)
    return Source(TOOLS, tokens, item=item, switch=None if name in ALWAYS_IN_VIEW else _switch("tool", name))


def _item(sort: Sort, name: str) -> str:
    """An MCP server is turned off whole, and a plugin's skill can be called without its prefix."""
    if sort == "tool" and name.startswith("mcp__"):
        return f"MCP server {name.split('__')[1]}"
    return f"{sort} {name.rpartition(':')[2]}"


def _switch(sort: Sort, name: str) -> Switch:
    if ":" in name:
        return Switch(f"plugin {name.partition(':')[0]}", "disable it in /plugin")
    if sort == "skill":
        return Switch(f"skill {name}", f'"skillOverrides": {json.dumps({name: "off"})} in settings.json')
    return Switch(f"{sort} {name}", f"deny {name if sort == 'tool' else f'Agent({name})'} in /permissions")


def _object(value: object) -> Entry:
    return value if type(value) is dict else {}
