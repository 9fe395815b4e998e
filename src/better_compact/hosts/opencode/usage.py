"""The usage in OpenCode's database and in its exports."""

from pathlib import Path

from better_compact.analysis.usage import Listed, Reply, Summary, Usage, UsageReader, amount, count, text
from better_compact.files.reading import SessionFile
from better_compact.formats import Message
from better_compact.hosts.opencode.database import all_sessions
from better_compact.hosts.opencode.folders import database_path


class OpenCodeUsage(UsageReader):
    def folders(self) -> list[Path]:
        return [path for path in [database_path()] if path.is_file()]

    def folder_of(self, path: Path) -> Path | None:
        return path.parent if path.parent.is_file() else None

    def scan(self, folder: Path) -> list[Listed]:
        return [
            Listed(folder / row.id, row.id, row.updated / 1000, row.parent or "", is_fork=bool(row.is_fork))
            for row in all_sessions(folder)
        ]

    def usage(self, file: SessionFile) -> Usage:
        replies, summaries, was_asked = dict[str, Reply](), list[Summary](), False
        for message in file.recorded():
            # Version 1 says who asked for a summary in the message before it, and version 2 in the summary itself.
            for marker in (part for part in message.get("parts", ()) if part.get("type") == "compaction"):
                was_asked = marker.get("auto") is False
            if (reply := _reply(message)).tokens:
                replies[reply.id] = reply
                if reply.is_summary and message.get("status") != "failed":
                    summaries.append(Summary(reply.at, was_asked=was_asked or message.get("reason") == "manual"))
        title = text(file.source.document["info"].get("title"))
        return Usage(list(replies.values()), summaries, title, lambda message: replies.get(_reply(message).id))


def _reply(message: Message) -> Reply:
    info = message.get("info", message)
    counts = count(info, "tokens", "input"), *(count(info, "tokens", "cache", key) for key in ("read", "write"))
    started, model = count(info, "time", "created"), info.get("model")
    return Reply(
        # A fork gives its copies new ids, and keeps their times.
        id=f"{started} {counts}",
        at=started / 1000,
        model=text(info.get("modelID") or (model.get("id") if isinstance(model, dict) else "")),
        fresh=counts[0],
        read=counts[1],
        written=counts[2],
        output=count(info, "tokens", "output") + count(info, "tokens", "reasoning"),
        is_summary=info.get("summary") is True or info.get("type") == "compaction",
        cost=amount(info.get("cost")),
    )


USAGE = OpenCodeUsage()
