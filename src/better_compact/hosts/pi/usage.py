"""The usage in the session files of pi and Oh My Pi."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from better_compact.analysis.usage import Listed, Reply, Summary, Usage, UsageReader, amount, count, text
from better_compact.core.markup import RECORD_OPENING
from better_compact.core.tokens import estimate_tokens
from better_compact.files.reading import SessionFile
from better_compact.files.source import entry_of
from better_compact.formats import Message, seconds_of
from better_compact.formats.models import family_of
from better_compact.hosts.pi.entries import header_of
from better_compact.hosts.pi.host import HOST, PiFamilyHost

_HEADER_BYTES = 1 << 16
_SIDE_THREAD = "side"


class PiUsage(UsageReader):
    def __init__(self, host: PiFamilyHost) -> None:
        self._host = host

    def folders(self) -> list[Path]:
        # Projects have folders of their own, unless the person has named one for all.
        roots = self._host.session_folders()
        return [folder for root in roots for folder in ([root] if any(root.glob("*.jsonl")) else root.glob("*/"))]

    def scan(self, folder: Path) -> Iterator[Listed]:
        """Subagents' files lie in a folder that is named as their parent's file is."""
        for path in sorted(folder.glob("*.jsonl")):
            if listed := _listed(path):
                yield listed
                subagents = map(_listed, sorted(path.with_suffix("").glob("**/*.jsonl")))
                yield from (each._replace(parent=listed.id) for each in subagents if each)

    def usage(self, file: SessionFile) -> Usage:
        replies, summaries, title, model = dict[str, Reply](), list[Summary](), "", ""
        tiers: object = None
        for entry in file.source.entries:
            kind, reply = entry.get("type"), None
            if kind == "message" and entry["message"].get("role") == "assistant":
                reply = _reply(entry["message"], model)
                model = reply.model
                reply = reply._replace(speed=_speed_of(model, tiers))
            elif kind == "service_tier_change":
                tiers = entry.get("serviceTier")
            elif kind in ("compaction", "branch_summary"):
                reply = _reply(entry, model)._replace(is_summary=True)
                said = text(entry.get("summary"))
                if kind == "compaction" and not said.startswith(RECORD_OPENING):
                    is_known = reply.tokens or entry.get("method") == "snapcompact"
                    summaries.append(Summary(reply.at, 0 if is_known else estimate_tokens(said)))
            elif kind == "usage":
                # A refresh of the cache, or a call that an extension made.
                reply = _reply(entry, model)._replace(thread="" if entry.get("kind") == "cache_warm" else _SIDE_THREAD)
            elif kind in ("session_info", "title", "session"):
                title = text(entry.get("name")) or text(entry.get("title")) or title
            if reply and reply.tokens:
                replies.setdefault(reply.id, reply)
        return Usage(list(replies.values()), summaries, title, lambda message: replies.get(_id_of(message)))


def _speed_of(model: str, tiers: object) -> str:
    """Oh My Pi records one service tier, or one for each maker. Its "priority" is Anthropic's fast mode."""
    maker = {"claude": "anthropic", "gpt": "openai", "gemini": "google"}.get(family_of(model))
    tier = text(tiers.get(maker) if type(tiers) is dict else tiers)
    return "fast" if tier == "priority" and maker == "anthropic" else tier


def _listed(path: Path) -> Listed | None:
    with suppress(OSError, RecursionError), path.open("rb") as file:
        if header := header_of([entry_of(file.readline(_HEADER_BYTES)) for _ in range(2)]):
            is_fork = bool(header.get("parentSession") or header.get("branchedFrom"))
            return Listed(path, str(header["id"]), path.stat().st_mtime, is_fork=is_fork)
    return None


def _reply(holder: Message, model: str) -> Reply:
    usage = holder.get("usage")
    cost = usage.get("cost") if type(usage) is dict else None
    return Reply(
        id=_id_of(holder),
        at=seconds_of(holder.get("timestamp")) or 0,
        model=text(holder.get("model")) or model,
        fresh=count(usage, "input"),
        read=count(usage, "cacheRead"),
        written=count(usage, "cacheWrite"),
        output=count(usage, "output"),
        written_long=min(count(usage, "cacheWrite1h"), count(usage, "cacheWrite")),
        cost=amount(cost.get("total") if type(cost) is dict else None),
    )


def _id_of(holder: Message) -> str:
    counts = (count(holder, "usage", key) for key in ("input", "cacheRead", "cacheWrite", "output"))
    return f"{holder.get('timestamp')} {holder.get('responseId')} {list(counts)}"


USAGE = PiUsage(HOST)
