"""The usage in Claude Code's files. The status line imports this on every redraw, so the rest is imported on use."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import TYPE_CHECKING, Any

from better_compact.analysis.usage import Listed, Reply, Summary, Usage, UsageReader, count, text
from better_compact.core.prices import CLAUDE_WEIGHTS, Weights
from better_compact.hosts.claude_code.subscription import has_subscription

if TYPE_CHECKING:
    from pathlib import Path

    from better_compact.analysis.fixed_part import Told
    from better_compact.files.reading import SessionFile

Entry = dict[str, Any]
_OWN_ROUNDS = ("message", "fallback_message")
_TITLES = ("customTitle", "aiTitle")


def reply_in(entry: Entry) -> Reply | None:
    """None for any other line, and for a copy that a compaction made."""
    thread = (text(entry.get("agentId")) or "sidechain") if entry.get("isSidechain") else ""
    if entry.get("type") == "progress" and type(data := entry.get("data")) is dict:
        # Some releases show a subagent's replies in its parent's file.
        entry, thread = data.get("message"), text(data.get("agentId")) or text(entry.get("parentToolUseID")) or "agent"  # type: ignore[assignment]
    if type(entry) is not dict or entry.get("type") != "assistant" or type(body := entry.get("message")) is not dict:
        return None
    # Where we corrected the host's meter, our mark holds what the provider reported.
    mark = entry.get("betterCompact")
    usage = mark["usage"] if type(mark) is dict and "usage" in mark else body.get("usage")
    asked_for_long = entry.get("promptCacheRequested") == "1h"
    blank = Reply(_id_of(entry), _time_of(entry), text(body.get("model")), 0, 0, 0, 0, thread=thread)
    blank = blank._replace(speed=_speed_in(usage))
    rounds = rounds_in(usage)
    reply = _round(blank, context := last_round(usage), asked_for_long)
    others = tuple(_round(blank, each, asked_for_long) for each in rounds if each is not context)
    return reply._replace(other_rounds=others) if reply.tokens and "copyOf" not in entry else None


def rounds_in(usage: Any) -> list[Entry]:
    """Empty unless the reply took several. The totals then add up the model's own, and leave out the others."""
    rounds = usage.get("iterations") if type(usage) is dict else None
    rounds = [each for each in rounds if type(each) is dict] if type(rounds) is list else []
    return rounds if len(rounds) > 1 and any(each.get("type") in _OWN_ROUNDS for each in rounds) else []


def last_round(usage: Any) -> Any:
    """The usage that tells the size of the context."""
    return next((each for each in reversed(rounds_in(usage)) if each.get("type") in _OWN_ROUNDS), usage)


def _round(blank: Reply, usage: Any, asked_for_long: bool) -> Reply:
    written = count(usage, "cache_creation_input_tokens")
    is_long = asked_for_long and not count(usage, "cache_creation", "ephemeral_5m_input_tokens")
    fields = usage if type(usage) is dict else {}
    return blank._replace(
        model=text(fields.get("model")) or blank.model,
        fresh=count(usage, "input_tokens"),
        read=count(usage, "cache_read_input_tokens"),
        written=written,
        output=count(usage, "output_tokens"),
        written_long=written if is_long else min(count(usage, "cache_creation", "ephemeral_1h_input_tokens"), written),
        speed="" if fields.get("type") == "advisor_message" else blank.speed,
    )


def _speed_in(usage: object) -> str:
    named = (text(usage.get(key)) for key in ("speed", "service_tier")) if type(usage) is dict else ()
    return next((speed for speed in named if speed not in ("", "standard")), "")


def replies_in(entries: Iterable[Entry]) -> dict[str, Reply]:
    """A reply has a line for each block, and only the last may have its whole output."""
    replies: dict[str, Reply] = {}
    for reply in filter(None, map(reply_in, entries)):
        first = replies.setdefault(reply.id, reply)
        if (len(reply.rounds), reply.output) > (len(first.rounds), first.output):
            replies[reply.id] = reply._replace(at=first.at, thread=first.thread)
    return replies


def _id_of(entry: Entry) -> str:
    return f"{entry['message'].get('id') or entry.get('uuid')} {entry.get('requestId')}"


def _time_of(entry: Entry) -> float:
    try:
        return datetime.fromisoformat(text(entry.get("timestamp"))).timestamp()
    except (ValueError, OverflowError):
        return 0.0


class ClaudeCodeUsage(UsageReader):
    replays_plans = False

    def folders(self) -> Iterable[Path]:
        from better_compact.hosts.claude_code.sessions import projects_folder

        return sorted(projects_folder().glob("*/"))

    def scan(self, folder: Path) -> Iterator[Listed]:
        from contextlib import suppress

        for path in (*folder.glob("*.jsonl"), *folder.glob("*/subagents/**/agent-*.jsonl")):
            with suppress(OSError, RecursionError):
                first, written = _first_turn(path), path.stat().st_mtime
                said = text(first.get("sessionId"))
                if path.parent != folder:
                    yield Listed(path, path.stem, written, path.relative_to(folder).parts[0])
                elif path.stem.startswith("agent-"):
                    yield Listed(path, path.stem, written, said)
                elif first:
                    yield Listed(path, path.stem, written, is_fork="forkedFrom" in first or said != path.stem)

    def replayed(self, file: SessionFile) -> list[Entry]:
        """Without attachments. Which of them were sent, and in what words, differs with each release."""
        return [entry for entry in file.recorded() if entry["type"] in ("user", "assistant")]

    def usage(self, file: SessionFile) -> Usage:
        entries = file.source.entries
        replies = replies_in(entries)
        # In a subagent's own file, its conversation is the main one.
        is_subagent = bool(file.messages and file.messages[-1].get("isSidechain"))
        if is_subagent:
            replies = {id: reply._replace(thread="") for id, reply in replies.items()}
        titles = (text(entry[key]) for key in _TITLES for entry in reversed(entries) if key in entry)
        return Usage(
            list(replies.values()),
            list(_summaries(entry for entry in entries if is_subagent or not entry.get("isSidechain"))),
            next(titles, ""),
            lambda entry: replies.get(_id_of(entry)) if entry["type"] == "assistant" else None,
        )

    def fixed_part(self, file: SessionFile, home: Path) -> Told:
        from better_compact.hosts.claude_code.fixed_part import told_by

        return told_by(file, home)

    def uses_beside(self, path: Path, home: Path) -> dict[str, float]:
        from better_compact.hosts.claude_code.fixed_part import uses_beside

        return uses_beside(path, home)

    def weights(self, usage: Usage) -> Weights | None:
        own = [reply for reply in usage.replies if not reply.thread and "claude" in reply.model]
        is_subscriber = own and has_subscription(got_long_cache=any(reply.written_long for reply in own))
        return CLAUDE_WEIGHTS if is_subscriber else None


def _first_turn(path: Path) -> Entry:
    from better_compact.files.source import entry_of

    with path.open("rb") as lines:
        entries = (entry_of(line) for line in lines if b'"uuid"' in line)
        return next((entry for entry in entries if entry.get("type") in ("user", "assistant")), {})


def _summaries(entries: Iterable[Entry]) -> Iterator[Summary]:
    """The file holds no usage for the request that wrote one."""
    from better_compact.core.markup import NOTICE_OPENING
    from better_compact.core.text import strings_in
    from better_compact.core.tokens import estimate_tokens
    from better_compact.hosts.claude_code import record, shelter

    was_asked, seen = False, set()
    for entry in entries:
        if type(about := entry.get("compactMetadata")) is dict:
            was_asked = about.get("trigger") == "manual"
        elif entry.get("isCompactSummary") and "copyOf" not in entry and text(entry.get("uuid")) not in seen:
            seen.add(text(entry.get("uuid")))
            said = "\n".join(strings_in(entry.get("message")))
            is_ours = "betterCompact" in entry or NOTICE_OPENING in said[:200] or record.read(said) is not None
            if not is_ours and shelter.SUMMARY not in said:
                yield Summary(_time_of(entry), estimate_tokens(said), was_asked, replaces_all=True)


USAGE = ClaudeCodeUsage()
