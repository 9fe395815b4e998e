"""The usage in Codex's rollouts."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

from better_compact.analysis.fixed_part import Told
from better_compact.analysis.usage import Listed, MeterReading, Reply, Summary, Usage, UsageReader, amount, count, text
from better_compact.core.ledger import SUMMARY_TOKENS
from better_compact.core.prices import CHATGPT_WEIGHTS, Weights
from better_compact.core.text import strings_in
from better_compact.errors import InvalidInput
from better_compact.files.reading import SessionFile
from better_compact.files.source import MAX_BYTES, Source, entry_of
from better_compact.formats import Message, seconds_of
from better_compact.hosts.codex.files import Rollout, usage_in
from better_compact.hosts.codex.fixed_part import told_by
from better_compact.hosts.codex.forks import inherited_entries
from better_compact.hosts.codex.format import ITEM_LINE
from better_compact.hosts.codex.sessions import codex_home, home_of, id_of, rollout_folders, rollouts_under
from better_compact.store.disk import zstd

_LONGEST_FIRST_LINE = 10_000_000
_UNREADABLE = (OSError, EOFError, zstd.ZstdError)


class CodexUsage(UsageReader):
    live_command = "codex --run"

    def folders(self) -> list[Path]:
        return [codex_home()]

    def folder_of(self, path: Path) -> Path | None:
        return home_of(path)

    def scan(self, folder: Path) -> Iterator[Listed]:
        paths = {path for each in rollout_folders(folder) for path in rollouts_under(each)}
        # A session that was wound back carries on in a file whose name ends in a rising id.
        for path in sorted(paths, key=lambda path: (path.name.partition("_")[2], path.name)):
            if path.suffix == ".zst" and path.with_suffix("") in paths:
                continue
            with suppress(*_UNREADABLE, KeyError, AttributeError, RecursionError), _opened(path) as file:
                meta = entry_of(file.readline(_LONGEST_FIRST_LINE))["payload"]
                yield Listed(path, id_of(path), path.stat().st_mtime, _parent_of(meta), "forked_from_id" in meta)

    def open(self, path: Path) -> SessionFile:
        if path.suffix != ".zst":
            return super().open(path)
        try:
            with _opened(path) as file:
                data = file.read(MAX_BYTES + 1)
        except _UNREADABLE as error:
            raise InvalidInput(f"Cannot read {path}: {error}.") from error
        if len(data) > MAX_BYTES or not Rollout.recognises(source := Source(path, data.splitlines(keepends=True))):
            raise InvalidInput(f"{path} is not a rollout, or unpacks to more than {MAX_BYTES >> 30} GiB.")
        return Rollout(source)

    def usage(self, file: SessionFile) -> Usage:
        meter, entries = _Meter(), file.source.entries
        meter.read(inherited_entries(file.path, next(filter(None, entries))["payload"]))
        inherited = frozenset(reply.id for reply in meter.replies)
        meter.quota.clear()
        meter.read(entries)
        usage = Usage(meter.replies, meter.summaries, "", lambda line: meter.by_item.get(_key(line)), inherited)
        return usage._replace(meter=meter.quota, plan=meter.plan)

    def fixed_part(self, file: SessionFile, home: Path) -> Told:
        return told_by(file)

    def weights(self, usage: Usage) -> Weights | None:
        return CHATGPT_WEIGHTS if usage.plan or usage.meter else None


def _opened(path: Path) -> IO[bytes]:
    return zstd.open(path) if path.suffix == ".zst" else path.open("rb")  # type: ignore[return-value]


def _parent_of(meta: Message) -> str:
    spawned = meta.get("source")
    for key in ("subagent", "thread_spawn", "parent_thread_id"):
        spawned = spawned.get(key) if isinstance(spawned, dict) else None
    return text(spawned) or text(meta.get("parent_thread_id"))


class _Meter:
    """A count is written again with each change of the rate limits. Only a new running total is a new request."""

    def __init__(self) -> None:
        self.replies: list[Reply] = []
        self.summaries: list[Summary] = []
        self.by_item: dict[str, Reply] = {}
        self.quota: list[MeterReading] = []
        self.plan = self._speed = ""
        self._turn: Message = {}
        self._total = 0
        self._has_record = False
        self._items: list[Message] = []
        self._last_items: list[Message] = []

    def read(self, lines: Iterable[Message]) -> None:
        for line in lines:
            kind, payload = line.get("type"), line.get("payload")
            if type(payload) is not dict:
                continue
            if type(limits := payload.get("rate_limits")) is dict:
                self._read_limits(limits, seconds_of(line.get("timestamp")) or 0)
            if payload.get("type") == "thread_settings_applied" and type(payload.get("thread_settings")) is dict:
                self._speed = text(payload["thread_settings"].get("service_tier"))
            elif kind == "turn_context":
                self._turn = payload
            elif kind == ITEM_LINE and _is_the_models(payload):
                self._items.append(line)
            elif kind == "token_usage_record":
                # Later releases write one for each request, the summaries that the totals leave out among them.
                self._add(line, payload.get("usage"), text(payload.get("response_id")), text(payload.get("model")))
                self._has_record = True
            elif kind == "compacted" and not text(payload.get("message")).startswith("[Better Compact "):
                self._summarize(line)
            elif (info := usage_in(line)) and (
                total := count(info, "total_token_usage", "total_tokens")
            ) != self._total:
                if not self._has_record:
                    self._add(line, info.get("last_token_usage"), str(total), "")
                self._total, self._has_record = total, False

    def _read_limits(self, limits: Message, at: float) -> None:
        self.plan = text(limits.get("plan_type")) or self.plan
        # Some models have a meter of their own beside the plan's.
        if limits.get("limit_id") not in (None, "codex"):
            return
        for period in (limits.get("primary"), limits.get("secondary")):
            if (minutes := count(period, "window_minutes")) and type(period) is dict:
                percent = amount(period.get("used_percent"))
                self.quota.append(MeterReading(at, minutes, count(period, "resets_at"), percent))

    def _add(self, line: Message, usage: object, id: str, model: str) -> None:
        if not (tokens := count(usage, "input_tokens")):
            return
        read = min(count(usage, "cached_input_tokens"), tokens)
        written = min(count(usage, "cache_write_input_tokens"), tokens - read)
        reply = Reply(
            id=f"{self._turn.get('turn_id')} {id} {tokens}",
            at=seconds_of((self._items or [line])[0].get("timestamp")) or 0,
            model=model or text(self._turn.get("model")),
            fresh=tokens - read - written,
            read=read,
            written=written,
            output=count(usage, "output_tokens"),
            speed=text(line["payload"].get("service_tier")) or text(self._turn.get("service_tier")) or self._speed,
        )
        self.replies.append(reply)
        for item in self._items:
            self.by_item.setdefault(_key(item), reply)
        self._items, self._last_items = [], self._items

    def _summarize(self, line: Message) -> None:
        """The request that wrote the summary left no item, or just the summary's text."""
        said = [each for item in self._last_items for each in strings_in(item["payload"].get("content"))]
        is_its_text = bool(said) and max(said, key=len) in text(line["payload"].get("message"))
        is_recorded = bool(self.replies) and (is_its_text or (self._has_record and not self._last_items))
        if is_recorded:
            self.replies[-1] = self.replies[-1]._replace(is_summary=True)
        self.summaries.append(Summary(seconds_of(line.get("timestamp")) or 0, 0 if is_recorded else SUMMARY_TOKENS))
        self._items, self._has_record = [], False


def _is_the_models(item: Message) -> bool:
    kind = str(item.get("type"))
    return item.get("role") == "assistant" or kind == "reasoning" or kind.endswith("_call")


def _key(line: Message) -> str:
    item = line["payload"]
    return f"{line.get('timestamp')} {line.get('ordinal')} {item.get('type')} {item.get('call_id') or item.get('id')}"


USAGE = CodexUsage()
