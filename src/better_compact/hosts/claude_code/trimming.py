"""Answers the plugin's questions about the fixed part. Each is one run of `better-compact claude --trim`.

A first request and every prompt wait for an answer, so this imports little. The plugin holds the session's `Choice`,
and stores it once the host has stored the session.
"""

import json
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Struct

from better_compact.core.descriptions import called_for, short_line
from better_compact.core.tokens import estimate_tokens
from better_compact.core.unused import SORTS, Sort, is_among, moved_in_words
from better_compact.errors import InvalidInput
from better_compact.hosts.claude_code import listings

if TYPE_CHECKING:
    from better_compact.hosts.claude_code.evidence import History

_WAIT_SECONDS, _ROUND_SECONDS = 1, 3
_SEARCH = "ToolSearch"
ALWAYS_IN_VIEW = frozenset(
    {"Read", "Glob", "Grep", "Edit", "MultiEdit", "Write", "NotebookEdit"}
    | {"Bash", "PowerShell", "REPL", "BashOutput", "KillShell", "TaskOutput", "TaskStop"}
    | {"AskUserQuestion", "EnterPlanMode", "ExitPlanMode", "SendUserMessage"}
    | {_SEARCH, "Skill", "Agent", "Task", "StructuredOutput", "SubagentHandback", "EndConversation"}
)
"""Those for reading, editing, running and asking, those that reach all else, and those that end a run."""
MODELS_OWN_AGENTS = frozenset({"Explore", "Plan", "general-purpose"})
"""The model turns to these by itself, with no word of them in a prompt."""
_SOURCES_OF_THE_PROJECT = ("projectSettings", "localSettings", "flagSettings", "policySettings")

Answer = dict[str, Any]


class Choice(Struct, kw_only=True):
    """It is made once, for a session and its resumes."""

    version: int = 1
    unused: dict[Sort, list[str]] = {}
    shortened: dict[Sort, dict[str, int]] = {}
    """Those of them that the main conversation's first list had, and its first prompt did not call for.
    Each with the tokens that this saves."""
    deferred: list[str] = []
    """Those of the tools that the host would have kept in view."""
    tool_tokens: dict[str, int] = {}
    reason: str = ""
    """Why nothing is moved."""


class Question(Struct, tag_field="method", rename="camel", kw_only=True):
    session: str
    project: str
    file: str

    @property
    def history(self) -> "History":
        from better_compact.hosts.claude_code.evidence import History
        from better_compact.store import default_home

        return History(Path(self.file).parents[2], default_home().expanduser())


class Choose(Question, tag="choose", kw_only=True):
    tools: list[str]
    commands: list[str]
    has_begun: bool
    last_row: str = ""

    def answer(self) -> Answer:
        if not self.file:
            return {"choice": Choice(reason="this session keeps no files here")}
        history = self.history
        path, now = history.choice_file(self.session), time.time()
        if choice := stored_choice(history, self.session) or (self.has_begun and self._inherited(history)):
            # A list that went out whole must do so again.
            choice.unused = {
                sort: names for sort, names in choice.unused.items() if sort in (*choice.shortened, "tool")
            }
            return {"choice": choice, "path": str(path), "lists": self._lists() if choice.shortened else []}
        if self.has_begun:
            return {"choice": Choice(reason="a session keeps the lists that it began with")}
        if not self._is_wanted():
            return {"choice": Choice(reason="trimUnused is off")}
        if (evidence := history.read(now, _WAIT_SECONDS)) is None:
            return {"choice": Choice(reason="your past sessions were still being read"), "isBehind": True}
        if not evidence.is_enough:
            return {"choice": Choice(reason=evidence.shortfall)}

        fresh = history.fresh(Path(self.project), now)
        agents = [path.stem for path in history.config.glob("agents/**/*.md")]
        present: dict[Sort, list[str]] = {"tool": self.tools, "skill": self.commands, "agent": agents}
        unused = {sort: evidence.unused(sort, present[sort]) for sort in SORTS}
        for sort in listings.SORT_OF.values():
            settled = (name for name in unused[sort] if not is_among(name, fresh) and _plugin_of(name) not in fresh)
            unused[sort] = [name for name in settled if name not in MODELS_OWN_AGENTS]
        # With "auto", the host turns its search on and off by how much is deferred.
        can_search = _SEARCH in self.tools and not os.environ.get("ENABLE_TOOL_SEARCH", "").startswith("auto")
        unused["tool"] = sorted(set(unused["tool"]) & set(self.tools) - ALWAYS_IN_VIEW) if can_search else []
        sizes = {name: tokens for name, tokens in history.tool_tokens.items() if name in unused["tool"]}
        return {"choice": Choice(unused=unused, tool_tokens=sizes), "path": str(path)}

    def _is_wanted(self) -> bool:
        from better_compact.hosts.claude_code.project import settings_for

        return settings_for(Path(self.project)).load().settings.trim_unused

    def _inherited(self, history: "History") -> Choice | None:
        """A fork's lines keep the uuids that they had, and its requests are read from its parent's cache."""
        row, deadline = self.last_row.encode(), time.monotonic() + _WAIT_SECONDS
        beside = (path for path in Path(self.file).parent.glob("*.jsonl") if history.choice_file(path.stem).exists())
        for path in sorted(beside, key=os.path.getmtime, reverse=True) if row else ():
            with path.open("rb") as lines:
                if any(row in line for line in lines):
                    self.file = str(path)
                    return stored_choice(history, path.stem)
            if time.monotonic() > deadline:
                break
        return None

    def _lists(self) -> list["Listing"]:
        """The full lists are in the plugin's own rows, or in older releases in the host's."""
        found = []
        with suppress(OSError), Path(self.file).open("rb") as lines:
            for line in (line for line in lines if b"_listing" in line):
                with suppress(ValueError, LookupError, TypeError, AttributeError):
                    entry = json.loads(line)
                    payload = entry.get("attachment") or entry["pluginRow"]["data"]
                    if payload["type"] in listings.SORT_OF:
                        found.append(Listing(payload["type"], payload.get("text") or listings.listed_in(payload)))
        return list(dict.fromkeys(found))


class CatchUp(Question, tag="catch-up", kw_only=True):
    """Nothing waits for this. The host may exit at any time, so each round is saved."""

    def answer(self) -> Answer:
        history = self.history
        while history.read(time.time(), _ROUND_SECONDS) is None:
            pass
        return {}


class Listing(Struct, frozen=True):
    type: str
    text: str


class Shorten(Question, tag="shorten", kw_only=True):
    choice: Choice
    listing: Listing
    sources: dict[str, str]
    """By name, where the host found each skill or agent."""
    prompt: str
    is_subagent: bool

    def answer(self) -> Answer:
        sort = listings.SORT_OF[self.listing.type]
        about, is_first = listings.descriptions_in(sort, self.listing.text), sort not in self.choice.shortened
        own = {name for name, source in self.sources.items() if source in _SOURCES_OF_THE_PROJECT}
        chosen = self.choice.shortened.get(sort, set(self.choice.unused.get(sort, ())) - own)
        saved = {name: estimate_tokens(text) - estimate_tokens(short_line(text)) for name, text in about.items()}
        saved = {name: tokens for name, tokens in saved.items() if tokens > 0 and name in chosen}
        for name in called_for(self.prompt, about, saved) if is_first or self.is_subagent else ():
            del saved[name]
        decided = {sort: saved} if is_first and not self.is_subagent else {}
        return {"text": listings.shortened(sort, self.listing.text, saved), "shortened": decided}


class Bring(Question, tag="bring", kw_only=True):
    choice: Choice
    lists: list[Listing]
    prompt: str
    brought: list[str]
    """Those that are still in view beside an earlier prompt."""

    def answer(self) -> Answer:
        found = dict[str, str]()
        for kind, sort in listings.SORT_OF.items():
            about = dict[str, str]()
            for each in (each for each in self.lists if each.type == kind):
                # The host can show us a list again as we left it.
                newer = listings.descriptions_in(sort, each.text)
                about |= {name: text for name, text in newer.items() if len(text) > len(about.get(name, ""))}
            hidden = [name for name in self.choice.shortened.get(sort, ()) if name in about]
            found |= {f"{name} ({sort})": about[name] for name in called_for(self.prompt, about, hidden)}
        found = {name: text for name, text in found.items() if name not in self.brought}
        return {"brought": list(found), "notes": [listings.note_of(found)] if found else []}


class Tell(Question, tag="tell", kw_only=True):
    """What the status and the context command say of the fixed part."""

    command: str
    choice: Choice
    deferred: list[str]

    def answer(self) -> Answer:
        from better_compact.analysis.bill import Deduplicator
        from better_compact.analysis.catalog import Catalog
        from better_compact.analysis.paid import fixed_part_of, paid_for, usage_in
        from better_compact.hosts.status_text import printable
        from better_compact.store.folder import FolderStore

        lines = [moved_in_words({**self.choice.shortened, "tool": self.deferred}, self.choice.reason)]
        is_status = self.command.endswith("status")
        # A session that has had no reply yet has no file to read.
        with suppress(InvalidInput):
            if self.file and (self.choice.unused or not is_status):
                catalog = Catalog(FolderStore())
                file = (found := catalog.at(Path(self.file))).open()
                paid = paid_for(catalog, found, file, usage_in(found, file), Deduplicator())
                lines.append(paid.fixed.saving(in_money=not paid.account.weights))
                lines = lines if is_status else fixed_part_of(catalog, [paid]).in_words(time.time())
        return {"text": printable("\n".join(lines).strip())}


def stored_choice(history: "History", session: str) -> Choice | None:
    try:
        return msgspec.json.decode(history.choice_file(session).read_bytes(), type=Choice)
    except (OSError, msgspec.DecodeError):
        return None


def _plugin_of(name: str) -> str:
    return name[: name.find(":") + 1]


def answer(given: bytes) -> str:
    """Never raises: a failure is an answer with an `error`."""
    try:
        fields = json.loads(given.decode("utf-8", "replace"))
        result = msgspec.convert(fields, Choose | CatchUp | Shorten | Bring | Tell).answer()
    except Exception as error:
        from better_compact.errors import Warnings
        from better_compact.store.folder import FolderStore

        result = {"error": Warnings(FolderStore().log).explain(error)}
    return json.dumps(result, default=msgspec.structs.asdict)
