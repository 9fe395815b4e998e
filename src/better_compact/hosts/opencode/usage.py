"""The usage in OpenCode's database and in its exports."""

from pathlib import Path

from better_compact.analysis.usage import Listed, Reply, Summary, Usage, UsageReader, count, dollars, text
from better_compact.files.reading import SessionFile
from better_compact.formats import Message
from better_compact.hosts.opencode.files import opened
from better_compact.hosts.opencode.host import database_path

_SESSIONS = """SELECT id, time_updated, parent_id, title FROM session
               WHERE EXISTS (SELECT 1 FROM message WHERE session_id = session.id) ORDER BY time_created"""


class OpenCodeUsage(UsageReader):
    def folders(self) -> list[Path]:
        return [path for path in [database_path()] if path.is_file()]

    def folder_of(self, path: Path) -> Path | None:
        return path.parent if path.parent.is_file() else None

    def scan(self, folder: Path) -> list[Listed]:
        with opened(folder) as connection:
            return [
                Listed(folder / id, id, written / 1000, parent or "", is_fork="(fork #" in text(title))
                for id, written, parent, title in connection.execute(_SESSIONS)
            ]

    def usage(self, file: SessionFile) -> Usage:
        replies, summaries, was_asked = dict[str, Reply](), list[Summary](), False
        for message in file.recorded():
            for marker in (part for part in message["parts"] if part.get("type") == "compaction"):
                was_asked = marker.get("auto") is False
            if message["info"].get("role") == "assistant" and (reply := _reply(message)).tokens:
                replies[reply.id] = reply
                if reply.is_summary:
                    summaries.append(Summary(reply.at, was_asked=was_asked))
        title = text(file.source.document["info"].get("title"))
        return Usage(list(replies.values()), summaries, title, lambda message: replies.get(_reply(message).id))


def _reply(message: Message) -> Reply:
    info = message["info"]
    counts = count(info, "tokens", "input"), *(count(info, "tokens", "cache", key) for key in ("read", "write"))
    started = count(info, "time", "created")
    return Reply(
        # A fork gives its copies new ids, and keeps their times.
        id=f"{started} {counts}",
        at=started / 1000,
        model=text(info.get("modelID")),
        fresh=counts[0],
        read=counts[1],
        written=counts[2],
        output=count(info, "tokens", "output") + count(info, "tokens", "reasoning"),
        is_summary=info.get("summary") is True,
        cost=dollars(info.get("cost")),
    )


USAGE = OpenCodeUsage()
