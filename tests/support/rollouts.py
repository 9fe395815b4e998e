"""Made-up Codex rollouts."""

import json

from support.steps import log

STAMP = "2026-01-01T00:00:00.000Z"


def message(role, *texts, origins=None):
    content = [{"type": "output_text" if role == "assistant" else "input_text", "text": text} for text in texts]
    more = {"internal_chat_message_metadata_passthrough": {"content_item_kinds": origins}} if origins else {}
    return {"type": "message", "role": role, "content": content, **more}


class Rollout:
    def __init__(self, number=1, *, paginated=True, cwd="/project", **meta):
        self.id, self.lines, self._paginated, self._calls = f"{number:08}-0000-7000-8000-000000000000", [], paginated, 0
        about = {"id": self.id, "timestamp": STAMP, "cwd": str(cwd), "originator": "codex_exec", "source": "exec"}
        self.line("session_meta", **about | {"cli_version": "0.130.0", "model_provider": "fake"} | meta)

    def line(self, kind, **payload):
        ordinal = {"ordinal": len(self.lines)} if self._paginated else {}
        self.lines.append({"timestamp": STAMP, **ordinal, "type": kind, "payload": payload})
        return self

    def event(self, kind, **fields):
        return self.line("event_msg", type=kind, **fields)

    def item(self, item):
        return self.line("response_item", **item)

    def prompt(self, text):
        self.event("task_started", turn_id=f"turn-{len(self.lines)}")
        return self.item(message("user", text)).event("user_message", message=text)

    def work(self, steps, lines=60):
        for _ in range(steps):
            self._calls += 1
            call = {"call_id": f"call_{self.id[:8]}_{self._calls}"}
            arguments = json.dumps({"cmd": f"./job {self._calls}"})
            self.item({"type": "function_call", "name": "exec_command", "arguments": arguments, **call})
            self.item({"type": "function_call_output", "output": log(self._calls, lines), **call})
        return self

    def count(self, tokens):
        usage = {"input_tokens": tokens, "cached_input_tokens": 0, "output_tokens": 0, "total_tokens": tokens}
        info = {"total_token_usage": usage, "last_token_usage": usage, "model_context_window": 100_000}
        return self.event("token_count", info=info)

    def write(self, codex_home, suffix=""):
        path = codex_home / "sessions/2026/01/01" / f"rollout-2026-01-01T00-00-00-{self.id}{suffix}.jsonl"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(json.dumps(line) + "\n" for line in self.lines))
        return path
