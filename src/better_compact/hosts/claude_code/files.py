"""One Claude Code session file: reading it, writing a compaction into it, and undoing that."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import UTC, datetime
from functools import cached_property
from itertools import islice, takewhile
from pathlib import Path
from typing import Self

from better_compact.core.history import NOTICE_OPENING, Kind
from better_compact.core.ledger import LONG_TTL, SHORT_TTL
from better_compact.core.policy import MOST_HIDDEN, Calibration, Reading
from better_compact.core.text import to_bytes
from better_compact.engine.session import Outcome
from better_compact.engine.status import Report
from better_compact.errors import SessionInUse
from better_compact.files.reading import Earlier, LinesFile, Source, entry_of
from better_compact.formats import Conversation, Message, Patches, without
from better_compact.hosts.claude_code.format import (
    BOUNDARY,
    FORMAT,
    MARK,
    NOTICE,
    entry_beside,
    is_rebuilt,
    mark_of,
    marked,
    quoted_in,
    silenced,
    uuid_from,
)
from better_compact.hosts.claude_code.sessions import LONG_WINDOW, USUAL_WINDOW, config_folder, holds, open_in
from better_compact.hosts.claude_code.tree import Tree, is_boundary, is_node

# The host believes the last usage that a file records, whatever the file now holds.

_SCALES = 1.0, 2.0
_INPUT = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")


def input_tokens(entry: Message) -> int:
    """What the request for this reply held. 0 for any other line."""
    body = entry.get("message") if entry.get("type") == "assistant" else None
    usage = body.get("usage") if type(body) is dict else None
    return sum([count for count in map(usage.get, _INPUT) if type(count) is int]) if type(usage) is dict else 0


def cache_ttl(messages: Sequence[Message]) -> float | None:
    """What the latest request asked for, or else what the latest write to the cache got."""
    for entry in filter(input_tokens, reversed(messages)):
        writes = entry["message"]["usage"].get("cache_creation") or {}
        for name, seconds in (("1h", LONG_TTL), ("5m", SHORT_TTL)):
            if entry.get("promptCacheRequested") == name or writes.get(f"ephemeral_{name}_input_tokens"):
                return seconds
    return None


def calibrate(
    conversation: Conversation, stale: Collection[str], fixed: int = 0, scales: tuple[float, float] = _SCALES
) -> Calibration:
    """`stale` names the lines that a compaction preserved, with the usage of before it.

    `fixed` is the host's own estimate of its system prompt and tools, which no file shows.
    """
    messages = conversation.messages

    def is_metered(at: int) -> bool:
        return bool(input_tokens(messages[at])) and (messages[at]["uuid"] not in stale or MARK in messages[at])

    every = range(len(messages))
    metered = [at for order in (every, every[::-1]) for at in islice(filter(is_metered, order), 1)]
    if not metered:
        return Calibration(hidden=fixed)
    first, last = (Reading(_sent_for(conversation, at), input_tokens(messages[at])) for at in (metered[0], metered[-1]))
    if (hidden := mark_of(messages[metered[-1]]).get("hidden")) is not None:
        first, fixed = Reading(0, hidden), hidden
    return Calibration.recorded(first, last, scales=scales, most_hidden=max(MOST_HIDDEN, fixed))


def corrections(messages: Sequence[Message], tokens: int, hidden: float) -> dict[int, Message]:
    """Put `tokens` on the last reply that has usage, and give one that we corrected before its true figures back."""
    changed = {
        at: _uncorrected(entry) for at, entry in enumerate(messages) if MARK in entry and "usage" in mark_of(entry)
    }
    newest = range(len(messages))[::-1]
    metered = (at for at in newest if _is_reply(messages[at]) and input_tokens(messages[at]))
    for at in list(_through_last_spoken(messages, metered)) or islice((n for n in newest if _is_reply(messages[n])), 1):
        entry = changed.get(at, messages[at])
        changed[at] = marked(with_usage(entry, tokens), usage=entry["message"].get("usage"), hidden=round(hidden))
    return changed


def with_usage(entry: Message, tokens: int) -> Message:
    """As tokens read from the cache, which a cost tracker prices lowest."""
    old = found if type(found := entry["message"].get("usage")) is dict else {}
    usage = {**old, **dict.fromkeys(_INPUT, 0), "cache_read_input_tokens": tokens, "iterations": []}
    if type(old.get("cache_creation")) is dict:
        usage["cache_creation"] = dict.fromkeys(old["cache_creation"], 0)
    if not tokens:
        usage["output_tokens"] = 0
    return {**entry, "message": {**entry["message"], "usage": usage}}


def reported(entry: Message) -> Message:
    """The line with the usage that the provider gave it."""
    return _uncorrected(entry) if "usage" in mark_of(entry) else entry


def _uncorrected(entry: Message) -> Message:
    return {**without(entry, (MARK,)), "message": {**entry["message"], "usage": mark_of(entry)["usage"]}}


def _through_last_spoken(messages: Sequence[Message], newest_first: Iterable[int]) -> Iterator[int]:
    """The host drops a reply that was cut off while thinking, and then believes the one before."""
    for at in newest_first:
        yield at
        if any(part.kind in (Kind.SPEECH, Kind.CALL) for part in FORMAT.parts(messages[at])):
            return


def _is_reply(entry: Message) -> bool:
    return bool(entry["type"] == "assistant" and entry["message"].get("model") != "<synthetic>")


def _sent_for(conversation: Conversation, reply: int) -> int:
    return sum([item.tokens for item in conversation.history.items if item.place.message < reply])


_LINE_TYPES = ("user", "assistant", "attachment", "system")
_BOOKKEEPING = ("summary", "last-prompt", "queue-operation", "file-history-snapshot", "permission-mode")

_UUID = re.compile(rb'(?<!\\)"([0-9a-f-]{36})"')


# One Claude Code session file.


class ClaudeCodeFile(LinesFile):
    format = FORMAT
    _hidden = 0.0

    @classmethod
    def recognises(cls, source: Source) -> bool:
        return not source.is_document and any(
            entry.get("type") in (_LINE_TYPES if "uuid" in entry else _BOOKKEEPING) for entry in source.entries
        )

    @cached_property
    def tree(self) -> Tree:
        return Tree(self.source.entries)

    @cached_property
    def live_lines(self) -> list[int]:
        return self.tree.branch(self.tree.leaf)

    @property
    def preserved(self) -> set[str]:
        return {self.tree.entries[at]["uuid"] for at in self.tree.preserved}

    def recorded(self) -> list[Message]:
        entries, lines = self.source.entries, dict[int, None]()
        for branch in reversed(list(self.tree.branches())):
            is_continued = bool(lines) and is_boundary(entries[branch[0]])
            copies = set(copied_block(self.tree, branch[0], max(branch) + 1)) if is_continued else set()
            lines.update({at: None for at in branch if at not in copies and not (is_continued and self._sums_up(at))})
        return [reported(entries[at]) for at in lines]

    @cached_property
    def session(self) -> str:
        agent = self._latest("agentId") if self.messages and self.messages[-1].get("isSidechain") else None
        return f"{self._host_session}-agent-{agent}" if agent else self._host_session

    @property
    def project(self) -> str | None:
        # A session's shell can wander, so the first folder is the project's.
        return next((cwd for entry in self.source.entries if isinstance(cwd := entry.get("cwd"), str)), None)

    @property
    def model(self) -> str | None:
        named = (entry["message"].get("model") for entry in reversed(self.messages) if entry["type"] == "assistant")
        return next((model for model in named if isinstance(model, str) and model != "<synthetic>"), None)

    @cached_property
    def window(self) -> int:
        """The file does not say, but only the long window lets a request grow past the usual one."""
        is_long = any(input_tokens(entry) > USUAL_WINDOW for entry in reversed(self.source.entries))
        return LONG_WINDOW if is_long else USUAL_WINDOW

    @property
    def cache_ttl(self) -> float | None:
        return cache_ttl(self.messages) or super().cache_ttl

    def calibration(self, conversation: Conversation) -> Calibration:
        calibration = calibrate(conversation, self.preserved)
        self._hidden = calibration.hidden
        return calibration

    def ensure_closed(self) -> None:
        configs = {config_folder(), *(folder.parent for folder in self.path.parents if folder.name == "projects")}
        if pid := open_in(self._host_session, configs):
            raise SessionInUse(
                f"Session {self._host_session} is open (pid {pid}). Nothing was changed. Quit it and retry."
            )

    def compacted(self, outcome: Outcome, *, aggressive: bool) -> list[bytes]:
        source, patches, report = self.source, outcome.patches, outcome.report
        is_mild = not (aggressive or (outcome.plan and outcome.plan.folds))
        if is_mild and (changes := in_place(self.tree, self.live_lines, patches, report, self._hidden)):
            return self.replaced(changes)
        added = behind_boundary(self.messages, patches, report, self._hidden)
        added[-1:-1] = checkpoints_for(added, source.entries)
        return source.followed_by(source.lines, list(map(source.line_of, added)))

    def unwound(self, earlier: Earlier) -> list[bytes] | None:
        """Lines that were edited since follow their originals, and the host lets the later of the two count."""
        source = self.source
        if not (earlier.is_intact or any(map(mark_of, source.entries))):
            return None
        stay = {entry_of(line).get("uuid") for line in earlier.original}
        stay.update(source.entries[at].get("uuid") for at in earlier.added)
        names = stand_ins(self.tree, {at for uuid, at in self.tree.line_of.items() if uuid not in stay})
        added = renamed((source.lines[at] for at in earlier.added), names)
        return source.followed_by(earlier.original, added)

    def restored(self) -> list[bytes] | None:
        whole = self._with_origin()
        # With nothing before it, a block is all that is left of the conversation.
        blocks = [block for block in our_blocks(whole.tree) if block[0] != whole.tree.nodes[0]]
        if not blocks:
            return None
        gone = {at for block in blocks for at in block}
        names, source = stand_ins(whole.tree, gone), whole.source
        bookkeeping = {at for at, entry in enumerate(source.entries) if "uuid" not in entry and mark_of(entry)}
        start, gone = blocks[0][0], gone | bookkeeping
        later = (line for at, line in enumerate(source.lines) if at > start and at not in gone)
        return source.lines[:start] + renamed(later, names)

    def _with_origin(self) -> Self:
        """A fork starts at the last boundary. What came before is in the file of the session that it came from."""
        file, others = self, set(self.path.parent.glob("*.jsonl")) - {self.path}
        while (blocks := our_blocks(file.tree)) and blocks[0][0] == file.tree.nodes[0]:
            boundary = file.source.entries[blocks[0][0]]
            origin, earlier = next(
                ((path, found) for path in sorted(others) if (found := _before(boundary, path))), (None, [])
            )
            if origin is None:
                break
            others.remove(origin)
            known = {entry["uuid"] for entry in earlier}
            own = (
                line
                for line, entry in zip(file.source.lines, file.source.entries, strict=True)
                if entry.get("uuid") not in known
            )
            file = file.with_lines(
                [*(file.source.line_of({**entry, "sessionId": self._host_session}) for entry in earlier), *own]
            )
        return file

    @cached_property
    def _host_session(self) -> str:
        """The host goes by the file's name, which a fork's lines need not repeat."""
        in_projects = self.path.parent.parent.name == "projects" and not self.path.stem.startswith("agent-")
        return self.path.stem if in_projects else self._latest("sessionId") or str(self.path)

    def _latest(self, key: str) -> str | None:
        return next((value for entry in reversed(self.messages) if isinstance(value := entry.get(key), str)), None)

    def _sums_up(self, at: int) -> bool:
        return is_boundary(self.source.entries[at]) or bool(self.source.entries[at].get("isCompactSummary"))


# The two ways to write a compaction: into the lines themselves, or as copies behind a new boundary.


def in_place(tree: Tree, live: Sequence[int], patches: Patches, report: Report, hidden: float) -> Patches | None:
    """By line of the file. Emptied lines keep their place, so the tree keeps its shape. None if it cannot be done."""
    entries = tree.entries
    current = {at: entries[at] for at in live}
    notice, before = None, None
    for index, outgoing in patches.items():
        at = live[index]
        own = [entry for entry in outgoing if entry["uuid"] == entries[at]["uuid"]]
        if len(own) < len(outgoing):
            notice, before = outgoing[0], at
            if len(outgoing) - len(own) > 1 or mark_of(notice).get("role") != NOTICE or at in tree.preserved:
                return None
        current[at] = own[0] if own else _emptied(entries[at])
    for index, entry in corrections(list(current.values()), report.tokens_after, hidden).items():
        current[live[index]] = entry

    changes = {at: [entry] for at, entry in current.items() if entry is not entries[at]}
    if notice and before is not None:
        summary = next((at for at in live if entries[at].get("isCompactSummary") and mark_of(entries[at])), None)
        if summary is not None and mark_of(entries[summary]).get("role") == NOTICE:
            changes[summary] = [{**entries[summary], "message": notice["message"]}]
        else:
            changes[before] = [notice, {**current[before], "parentUuid": notice["uuid"]}]
    return changes


def behind_boundary(messages: Sequence[Message], patches: Patches, report: Report, hidden: float) -> list[Message]:
    """The lines to append: as the host's own compaction writes them, with our notice as the summary."""
    now = datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
    boundary = _boundary(messages, report, now)
    outgoing = [
        (entry, entry["uuid"] == message["uuid"])
        for at, message in enumerate(messages)
        for entry in patches.get(at, (message,))
        if _is_worth_copying(entry)
    ]
    (notice,) = (entry for entry, is_old in outgoing if not is_old and mark_of(entry)["role"] == NOTICE)
    summary = {**without(notice, ("isMeta",)), "isCompactSummary": True, "isVisibleInTranscriptOnly": True}
    rest = [_copy(entry) if is_old else entry for entry, is_old in outgoing if entry is not notice]
    lines = [boundary, summary | {"timestamp": now}, *rest]
    for at, entry in corrections(lines, report.tokens_after, hidden).items():
        lines[at] = entry

    uuids = {entry["uuid"]: uuid_from(f"{boundary['uuid']} {entry['uuid']}") for entry in lines[1:]}
    for at, entry in enumerate(lines[1:], 1):
        lines[at] = entry | {"parentUuid": lines[at - 1]["uuid"], "uuid": uuids[entry["uuid"]]}
        if entry.get("sourceToolAssistantUUID") in uuids:
            lines[at]["sourceToolAssistantUUID"] = uuids[entry["sourceToolAssistantUUID"]]
    leaf_note = {"type": "last-prompt", "leafUuid": lines[-1]["uuid"], "sessionId": messages[-1].get("sessionId")}
    return [*lines, marked(leaf_note)]


def checkpoints_for(added: Sequence[Message], entries: Sequence[Message]) -> list[Message]:
    """/rewind finds a prompt's code by its uuid, so each copy gets the checkpoint of its original."""
    uuids = {entry["copyOf"]: entry["uuid"] for entry in added if "copyOf" in entry}
    checkpoints = []
    for entry in entries:
        snapshot, changed = entry.get("snapshot"), entry.get("snapshotMessageId")
        if entry.get("type") == "file-history-snapshot" and type(snapshot) is dict:
            if uuid := uuids.get(str(snapshot.get("messageId"))):
                checkpoints.append(marked({**entry, "messageId": uuid, "snapshot": {**snapshot, "messageId": uuid}}))
        elif entry.get("type") == "file-history-delta" and str(changed) in uuids:
            # The host drops one whose own message, the call that made the change, is not in the conversation.
            checkpoints.append(marked({**entry, "messageId": uuids[changed], "snapshotMessageId": uuids[changed]}))
    return checkpoints


def _emptied(entry: Message) -> Message:
    if entry["type"] == "assistant":
        return {**entry, "message": {**entry["message"], "content": []}}
    return silenced({**without(entry, ("message", "content", "subtype", "isMeta", MARK)), "type": "attachment"})


def _boundary(messages: Sequence[Message], report: Report, now: str) -> Message:
    earlier = (messages[0].get("compactMetadata") or {}) if is_boundary(messages[0]) else {}
    metadata = {"trigger": "manual", "preTokens": report.tokens_before, "postTokens": report.tokens_after}
    if tools := earlier.get("preCompactDiscoveredTools"):
        metadata["preCompactDiscoveredTools"] = tools
    boundary = entry_beside(messages[-1], "system", now) | {
        "parentUuid": None,
        "logicalParentUuid": messages[-1]["uuid"],
        "subtype": "compact_boundary",
        "content": "Conversation compacted",
        "isMeta": False,
        "level": "info",
        "timestamp": now,
        "compactMetadata": metadata,
    }
    return marked(boundary, role=BOUNDARY)


def _is_worth_copying(entry: Message) -> bool:
    """Silent attachments can hold the host's state, such as the tools that were loaded."""
    is_state = entry["type"] == "attachment" and not str(entry["attachment"].get("type")).startswith("hook_")
    return bool(is_state or FORMAT.parts(entry))


def _copy(entry: Message) -> Message:
    """The original keeps its usage, so a cost tracker counts each reply once."""
    copy = with_usage(reported(entry), 0) if entry["type"] == "assistant" else entry
    return {**copy, "copyOf": entry["uuid"]}


# Hangs the turns that came after a compaction on the lines that were there before it.


def copied_block(tree: Tree, boundary: int, stop: int) -> list[int]:
    """A boundary and what its compaction wrote behind it, if that repeats earlier lines. Else empty."""
    entries = tree.entries
    behind = [at for at in range(boundary, stop) if is_node(entries[at]) and entries[at]["uuid"] in tree.line_of]
    last = max((at for at in behind if "copyOf" in entries[at] or quoted_in(entries[at]) is not None), default=-1)
    # Our plugin's block can end in lines that the host rebuilt, or hold nothing else.
    rebuilt = list(takewhile(lambda at: is_rebuilt(entries[at]), (at for at in behind if at > max(last, boundary))))
    return [at for at in behind if at <= max(rebuilt, default=last)]


def our_blocks(tree: Tree) -> list[list[int]]:
    """Those that we wrote, or that the host wrote for our plugin."""
    entries = tree.entries
    starts = [at for at in sorted(tree.nodes) if is_boundary(entries[at])]
    blocks = (copied_block(tree, start, stop) for start, stop in zip(starts, [*starts[1:], len(entries)], strict=False))
    return [block for block in blocks if any(_is_ours(entries[at]) for at in block)]


def stand_ins(tree: Tree, gone: Collection[int]) -> dict[bytes, bytes]:
    """For each line that is going, the uuid that a later line must name in its place."""
    entries, names = tree.entries, dict[str, str]()
    for at in sorted(gone):
        entry = entries[at]
        parent = tree.before_boundary(at) if is_boundary(entry) else tree.parents[at]
        if older := entry.get("copyOf") or (parent is not None and entries[parent]["uuid"]):
            names[entry["uuid"]] = names.get(older) or older
    # What follows a whole block follows all that its boundary ended, whichever line was copied last.
    for block in our_blocks(tree):
        if block[0] in gone and (ended := tree.before_boundary(block[0])) is not None:
            names[entries[block[-1]]["uuid"]] = names.get(entries[ended]["uuid"]) or entries[ended]["uuid"]
    return {to_bytes(name): to_bytes(older) for name, older in names.items()}


def renamed(lines: Iterable[bytes], names: dict[bytes, bytes]) -> list[bytes]:
    """In their bytes, so that nothing else about a line changes."""
    return [_UUID.sub(lambda found: b'"%s"' % names.get(found[1], found[1]), line) for line in lines]


def _before(boundary: Message, path: Path) -> list[Message]:
    """The lines of another session that `boundary` ended. That session may since have been restored."""
    last = str(boundary.get("logicalParentUuid"))
    if not holds(path, last):
        return []
    nodes = list(takewhile(lambda entry: entry["uuid"] != boundary["uuid"], filter(is_node, Source.read(path).entries)))
    stop = next((at + 1 for at, entry in enumerate(nodes) if entry["uuid"] == last), 0)
    return nodes[:stop]


def _is_ours(entry: Message) -> bool:
    if entry["type"] != "user" or "copyOf" in entry:
        return mark_of(entry).get("role") == BOUNDARY
    content = entry["message"]["content"]
    texts = [content] if isinstance(content, str) else [block.get("text", "") for block in content]
    return quoted_in(entry) is not None or any(text.startswith(NOTICE_OPENING) for text in texts)


FILE_TYPE = ClaudeCodeFile
