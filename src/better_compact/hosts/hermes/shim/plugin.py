"""Better Compact's plugin for Hermes. It holds only calls of Hermes: a child process decides everything.

Hermes pins its own dependencies, so this file imports nothing of Better Compact's.
"""

# mypy: disable-error-code="import-not-found"

import json
import logging
import os
import queue
import subprocess
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from agent.context_compressor import ContextCompressor
from gateway.session_context import get_session_env
from hermes_cli.config import load_config
from hermes_constants import get_hermes_home

NAME = "better-compact"
INSTALLED = json.loads(Path(__file__).with_name("installed.mjs").read_text("utf-8").partition("export default")[2])
_ANSWER_SECONDS = 60
_log = logging.getLogger(__name__)


class Child:
    """Speaks the protocol of docs/bridge.md, one call at a time. It ends when Hermes closes the pipe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: Any = None
        self._told: set[str] = set()

    def ask(self, method: str, session: str, **params: Any) -> dict[str, Any]:
        """Never raises. A failure gives only `error`."""
        params |= {"session": session, "project": os.environ.get("TERMINAL_CWD") or str(Path.cwd())}
        call = {"v": 1, "id": 1, "method": method, "params": {**params, "home": str(get_hermes_home())}}
        with self._lock:
            answer = self._exchange(call)
            if answer.get("error", {}).get("code") == "restart":
                self._stop()
                answer = self._exchange(call)
        result: dict[str, Any] = {"error": answer["error"]["message"]} if "error" in answer else answer["result"] or {}
        for warning in result.get("warnings", ()):
            self.tell(warning)
        return result

    def tell(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            _log.warning(text)
            # Standard output may be a script's input.
            os.write(2, f"Better Compact: {text}\n".encode(errors="replace"))

    def _exchange(self, call: dict[str, Any]) -> dict[str, Any]:
        try:
            if self._process is None or self._process.poll() is not None:
                self._start()
            self._process.stdin.write(json.dumps(call, default=str).encode() + b"\n")
            self._process.stdin.flush()
            answer: dict[str, Any] = json.loads(self._lines.get(timeout=_ANSWER_SECONDS))
        except (OSError, ValueError, queue.Empty):
            self._stop()
            answer = {"error": {"message": f"{INSTALLED['command'][0]} does not answer. Run `better-compact doctor`."}}
        return answer

    def _start(self) -> None:
        command = INSTALLED["command" if Path(INSTALLED["command"][0]).exists() else "fallback"]
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self._process = process = subprocess.Popen(command, **pipes)
        self._lines = lines = queue.SimpleQueue[bytes]()

        def read() -> None:
            for line in process.stdout or ():
                lines.put(line)
            lines.put(b"")

        threading.Thread(target=read, daemon=True).start()

    def _stop(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()
        self._process = None


# Hermes copies the engine for each agent, so what they share lies here.
child = Child()
windows: dict[str, int] = {}
uncovered: set[str] = set()
"""Sessions whose latest request we could not bring within the window."""


class Engine(ContextCompressor):  # type: ignore[misc]
    """Hermes's own summary, held back while requests are compacted. It would replace the stored history."""

    name = NAME
    _has_shrunk = False
    _summarized: Sequence[Any] = ()

    def update_model(self, model: str, context_length: int, *arguments: Any, **options: Any) -> None:
        self._has_shrunk = context_length < windows.get(model, 0)
        windows[model] = context_length
        super().update_model(model, context_length, *arguments, **options)

    def update_from_response(self, usage: dict[str, Any]) -> None:
        self._has_shrunk = False
        super().update_from_response(usage)
        child.ask("observe", self._session_id, usage=usage.get("prompt_tokens"))

    def should_defer_preflight_to_real_usage(self, rough_tokens: int) -> bool:
        """Hermes's estimate is of the stored history, not of what is sent."""
        return self._is_covered() or bool(super().should_defer_preflight_to_real_usage(rough_tokens))

    def should_compress(self, prompt_tokens: int | None = None) -> bool:
        return bool(super().should_compress(prompt_tokens)) and not self._is_covered()

    def compress(self, messages: list[Any], current_tokens: int | None = None, **options: Any) -> Any:
        # When a refusal names a smaller window, Hermes retries even with the same history.
        if self._has_shrunk and not options.get("force") and self._is_covered():
            self._has_shrunk = False
            return messages
        if error := child.ask("archive", self._session_id, messages=messages).get("error"):
            child.tell(f"{error} What Hermes now summarizes is not archived.")
        self._summarized = list(messages)
        return super().compress(messages, current_tokens, **options)

    def on_session_start(self, session_id: str, **facts: Any) -> None:
        # Unless `compression.in_place`, a summary starts a new session, and recall reaches only its own.
        if facts.get("boundary_reason") == "compression" and facts.get("old_session_id") != session_id:
            child.ask("archive", session_id, messages=self._summarized)
        self._summarized = []
        super().on_session_start(session_id, **facts)

    def get_tool_schemas(self) -> list[dict[str, Any]]:
        return [{**INSTALLED["recall"], "name": INSTALLED["recallName"]}]

    def handle_tool_call(self, name: str, args: dict[str, Any], **_: Any) -> str:
        answer = child.ask("recall", self._session_id, arguments=args)
        return json.dumps({key: answer[key] for key in ("text", "error") if key in answer}, ensure_ascii=False)

    def _is_covered(self) -> bool:
        return self._session_id not in uncovered and "covers" in child.ask(
            "covers", self._session_id, api=self.api_mode
        )


def on_request(request: dict[str, Any], session_id: str, model: str, api_mode: str, **_: Any) -> dict[str, Any] | None:
    parts = {key: request[key] for key in ("messages", "input", "system", "instructions", "tools") if key in request}
    answer = child.ask("prepare", session_id, request=parts, model=model, api=api_mode, window=windows.get(model))
    (uncovered.discard if answer.get("fits") else uncovered.add)(session_id)
    if "error" in answer:
        child.tell(f"{answer['error']} Requests go out unchanged.")
    if not (patches := answer.get("patches")):
        return None
    outgoing = [new for at, old in enumerate(request[answer["key"]]) for new in patches.get(str(at), [old])]
    return {"request": {**request, answer["key"]: outgoing}, "source": NAME}


def on_error(session_id: str = "", reason: str = "", **_: Any) -> None:
    if reason in ("context_overflow", "payload_too_large"):
        child.ask("observe", session_id, overflowed=True)


def on_command(words: str) -> str:
    answer = child.ask("command", get_session_env("HERMES_SESSION_ID", ""), words=words)
    return str(answer.get("text") or answer.get("error"))


def register(context: Any) -> None:
    config = load_config()
    # With another engine the history is that engine's to manage.
    if (config.get("context") or {}).get("engine") != NAME:
        return
    own = config.get("compression") or {}
    engine = Engine(
        model="",
        # Until Hermes names the model. Without it, this would look a window up.
        config_context_length=64_000,
        threshold_percent=float(own.get("threshold", 0.5)),
        protect_first_n=int(own.get("protect_first_n", 3)),
        protect_last_n=int(own.get("protect_last_n", 20)),
        summary_target_ratio=float(own.get("target_ratio", 0.2)),
        abort_on_summary_failure=str(own.get("abort_on_summary_failure")).lower() in ("true", "1", "yes"),
        quiet_mode=True,
    )
    context.register_context_engine(engine)
    context.register_middleware("llm_request", on_request)
    context.register_hook("api_request_error", on_error)
    context.register_command(NAME, on_command, "Status, compaction and settings of Better Compact", "[help]")
