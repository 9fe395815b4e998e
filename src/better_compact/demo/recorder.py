"""Writes a conversation down as Claude Code does."""

from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from better_compact.files.source import encode
from better_compact.formats import Message
from better_compact.hosts.claude_code.format import FORMAT
from better_compact.hosts.claude_code.own_lines import uuid_from

_SYSTEM_TOKENS = 15_000
_CACHE_LIFETIME = timedelta(minutes=5)


class Call(NamedTuple):
    tool: str
    arguments: dict[str, Any]
    output: str | list[dict[str, Any]]
    failed: bool = False
    seconds: float = 1


class Recorder:
    def __init__(self, session: str, folder: str, model: str = "claude-sonnet-4-5") -> None:
        self.entries: list[Message] = []
        self.leaf: str | None = None
        self._setting = {"isSidechain": False, "cwd": folder, "sessionId": session, "version": "2.1.358"}
        self._model = model
        self._now = self._last_request = datetime(2026, 3, 10, 9, 2, tzinfo=UTC)
        self._tokens, self._cached = _SYSTEM_TOKENS, 0

    def pause(self, minutes: float) -> None:
        self._now += timedelta(minutes=minutes)

    def prompt(self, text: str) -> None:
        self.add("user", message={"role": "user", "content": text})

    def reply(self, text: str = "", *calls: Call, thinking: str = "") -> None:
        """One line for each block, and one for each result, whose parent is its own call."""
        number, usage = len(self.entries), self._request()
        blocks: list[dict[str, Any]] = [
            *([{"type": "thinking", "thinking": thinking, "signature": f"made-up-{number}"}] if thinking else []),
            *([{"type": "text", "text": text}] if text else []),
            *(
                {"type": "tool_use", "id": f"toolu_{number}_{at}", "name": call.tool, "input": call.arguments}
                for at, call in enumerate(calls)
            ),
        ]
        shared = {"id": f"msg_{number}", "type": "message", "role": "assistant", "model": self._model, "usage": usage}
        shared["stop_reason"] = "tool_use" if calls else "end_turn"
        lines = [self.add("assistant", message=shared | {"content": [block]}) for block in blocks]
        for call, line in zip(calls, lines[len(lines) - len(calls) :], strict=True):
            self._now += timedelta(seconds=call.seconds)
            result = {"type": "tool_result", "tool_use_id": line["message"]["content"][0]["id"], "content": call.output}
            content = [result | {"is_error": True} if call.failed else result]
            self.add("user", parentUuid=line["uuid"], message={"role": "user", "content": content})

    def add(self, kind: str, **fields: Any) -> Message:
        uuid = uuid_from(f"{self._setting['sessionId']} {len(self.entries)}")
        stamp = self._now.isoformat(timespec="milliseconds").replace("+00:00", "Z")
        entry = {"parentUuid": self.leaf, "type": kind, "uuid": uuid, "timestamp": stamp, **self._setting, **fields}
        self.entries.append(entry)
        self.leaf = uuid
        self._tokens += sum(part.tokens for part in FORMAT.parts(entry))
        return entry

    def data(self) -> bytes:
        return b"".join(encode(entry) + b"\n" for entry in self.entries)

    def _request(self) -> dict[str, int]:
        cached = self._cached if self._now - self._last_request < _CACHE_LIFETIME else 0
        self._last_request, self._cached = self._now, self._tokens
        self._now += timedelta(seconds=14)
        return {
            "input_tokens": 3,
            "cache_creation_input_tokens": self._tokens - cached - 3,
            "cache_read_input_tokens": cached,
            "output_tokens": 180,
        }
