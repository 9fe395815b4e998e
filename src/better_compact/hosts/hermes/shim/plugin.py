"""Better Compact's plugin for Hermes. It holds only calls of Hermes: a child process decides everything.

Hermes pins its own dependencies, so this file imports nothing of Better Compact's.
"""

# mypy: disable-error-code="import-not-found"

import itertools
import json
import logging
import os
import queue
import subprocess
import threading
import time
import traceback
import weakref
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from agent.context_compressor import ContextCompressor
from gateway.session_context import get_session_env
from hermes_cli.config import load_config
from hermes_constants import get_hermes_home

NAME = "better-compact"
INSTALLED = json.loads(Path(__file__).with_name("installed.mjs").read_text("utf-8").partition("export default")[2])
_ANSWER_SECONDS = 90
"""A call may wait for a hand-over note that another process has asked for."""
_SESSIONS_HELD = 32
Lines = queue.SimpleQueue[dict[str, Any]]
_log = logging.getLogger(__name__)


class Child:
    """Speaks the protocol of docs/bridge.md. It ends when Hermes closes the pipe."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._process: Any = None
        self._ids = itertools.count(1)
        self._awaited: dict[int, tuple[str, Lines]] = {}
        """The session of each call under way, and the lines that are meant for it."""
        self.is_down = False
        self._told: set[str] = set()

    def ask(self, method: str, session: str, **params: Any) -> dict[str, Any]:
        """Never raises. A failure gives only `error`."""
        params |= {"session": session, "project": os.environ.get("TERMINAL_CWD") or str(Path.cwd())}
        params["local"] = (os.environ.get("TERMINAL_ENV", "").strip().lower() or "local") == "local"
        params["home"] = str(get_hermes_home())
        answer = self._exchange(method, params)
        if answer.get("error", {}).get("code") == "restart":
            self._stop()
            answer = self._exchange(method, params)
        result: dict[str, Any] = {"error": answer["error"]["message"]} if "error" in answer else answer["result"] or {}
        self.is_down = "error" in answer
        for warning in result.get("warnings", ()):
            self.tell(warning)
        return result

    def tell(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            _log.warning(text)
            if os.isatty(1):
                # The terminal draws over whatever bypasses Python's own output.
                print(f"Better Compact: {text}")
            else:
                # Standard output may be a script's input.
                os.write(2, f"Better Compact: {text}\n".encode(errors="replace"))

    def _exchange(self, method: str, params: dict[str, Any]) -> dict[str, Any]:
        id, lines = next(self._ids), Lines()
        try:
            with self._lock:
                if self._process is None or self._process.poll() is not None:
                    self._start()
                awaited = self._awaited
                awaited[id] = params["session"], lines
                self._write(id=id, method=method, params=params)
            try:
                while (line := lines.get(timeout=_ANSWER_SECONDS)).get("method"):
                    self._write(id=line["id"], result=_repeat(line["params"]))
            finally:
                del awaited[id]
            if line:
                return line
        except (OSError, ValueError, queue.Empty):
            pass
        self._stop()
        return {"error": {"message": f"{INSTALLED['command'][0]} does not answer. Run `better-compact doctor`."}}

    def _write(self, **fields: Any) -> None:
        with self._lock:
            if self._process is None:
                raise BrokenPipeError
            self._process.stdin.write(json.dumps({"v": 1, **fields}, default=str).encode() + b"\n")
            self._process.stdin.flush()

    def _start(self) -> None:
        command = INSTALLED["command" if Path(INSTALLED["command"][0]).exists() else "fallback"]
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self._process = process = subprocess.Popen(command, **pipes)
        self._awaited = awaited = dict[int, tuple[str, Lines]]()

        def read() -> None:
            for text in process.stdout or ():
                # A wrapper script may print before the child takes over its output.
                if not text.startswith(b'{"v":') or not text.endswith(b"\n") or "cancel" in (line := json.loads(text)):
                    continue
                for id, (session, lines) in list(awaited.items()):
                    if line["params"]["session"] == session if "method" in line else line["id"] == id:
                        lines.put(line)
                        break
            for _, lines in list(awaited.values()):
                lines.put({})

        threading.Thread(target=read, daemon=True).start()

    def _stop(self) -> None:
        with self._lock:
            if self._process:
                self._process.kill()
                self._process.wait()
            self._process = None


def _repeat(question: dict[str, Any]) -> dict[str, Any]:
    """Sends the session's last request again, through a client of the agent's own, and shows none of the answer."""
    held, route, request = last_requests.get(question["session"], (None, None, {}))
    if not (agent := held and held()):
        return {"error": "Hermes has closed the session", "status": 410}
    if route != _route_of(agent):
        return {"error": "the model has changed since the last request", "status": 400}
    key = "input" if agent.api_mode == "codex_responses" else "messages"
    body = {**request, key: _patched(request[key], question["patches"]), "timeout": question["seconds"]}
    if headers := body.get("extra_headers"):
        # That one tells Copilot of the person's own message, which this is not.
        body["extra_headers"] = {name: value for name, value in headers.items() if name != "x-initiator"}
    kind = "anthropic" if agent.api_mode == "anthropic_messages" else "openai"
    answers = Lines()
    try:
        agent._emit_status(f"{question['progress']}.")
        client = getattr(agent, f"_create_request_{kind}_client")(reason=NAME)
    except Exception as error:
        return {"error": str(error), "status": 400}

    def send() -> None:
        try:
            answers.put(_answer_to(body, agent, client))
        except Exception as error:
            answers.put({"error": str(error) or repr(error), "status": getattr(error, "status_code", None)})
        finally:
            getattr(agent, f"_close_request_{kind}_client")(client, reason=NAME)

    threading.Thread(target=send, daemon=True).start()
    deadline = time.monotonic() + question["seconds"]
    while not agent._interrupt_requested and time.monotonic() < deadline:
        with suppress(queue.Empty):
            return answers.get(timeout=0.1)
    # Hermes looks for sockets only in a client's default transport, though it mounts others.
    mounted = getattr(getattr(client, "_client", None), "_mounts", {}).values()
    for each in (client, *(SimpleNamespace(_client=SimpleNamespace(_transport=transport)) for transport in mounted)):
        getattr(agent, f"_abort_request_{kind}_client")(each, reason=NAME)
    return {"error": "it was cancelled" if agent._interrupt_requested else f"no reply in {question['seconds']} s"}


def _route_of(agent: Any) -> object:
    return agent and (agent.model, agent.provider, agent.base_url, agent.api_mode)


def _answer_to(body: dict[str, Any], agent: Any, client: Any) -> dict[str, Any]:
    from agent.codex_runtime import _consume_codex_event_stream
    from agent.usage_pricing import normalize_usage

    if agent.api_mode == "anthropic_messages":
        response = agent._anthropic_messages_create(body, client=client)
    elif agent.api_mode == "codex_responses":
        response = _consume_codex_event_stream(client.responses.create(**body, stream=True), model=body["model"])
    else:
        response = client.chat.completions.create(**body)
    reply = agent._get_transport().normalize_response(response)
    usage = normalize_usage(response.usage, provider=agent.provider, api_mode=agent.api_mode)
    return {
        "text": reply.content,
        "stop_reason": reply.finish_reason,
        "input_tokens": usage.prompt_tokens,
        "cached_tokens": usage.cache_read_tokens,
        "output_tokens": usage.output_tokens,
    }


def _calling_agent(session: str) -> Any:
    """Hermes hands a plugin the request but not the agent, which alone has the credentials and headers for it."""
    candidates = (frame.f_locals.get("agent") for frame, _ in traceback.walk_stack(None))
    agent = next((each for each in candidates if getattr(each, "session_id", None) == session), None)
    # A mixture of agents would ask every one of its models.
    return (
        agent if hasattr(agent, "_abort_request_anthropic_client") and getattr(agent, "provider", "") != "moa" else None
    )


def _patched(messages: list[Any], patches: dict[str, list[Any]]) -> list[Any]:
    return [new or old for at, old in enumerate(messages) for new in patches.get(str(at), [old])]


def _remember(held: dict[str, Any], session: str, value: object) -> None:
    held.pop(session, None)
    held[session] = value
    if len(held) > _SESSIONS_HELD:
        del held[next(iter(held))]


class Plan(NamedTuple):
    """The child's patches, and the history that it made them for, which lies under `key` in a request."""

    key: str
    history: list[Any]
    patches: dict[str, list[Any]]

    def replayed_over(self, request: dict[str, Any]) -> "Plan | None":
        """None unless the request still holds all that the patches change."""
        covered = max(map(int, self.patches)) + 1
        if _unmarked(request.get(self.key, [])[:covered]) != _unmarked(self.history[:covered]):
            return None
        # A request may have only four cache markers, and Hermes has moved its own since.
        return self._replace(patches={at: _unmarked(patch) for at, patch in self.patches.items()})


def _unmarked(messages: list[Any]) -> list[Any]:
    """Hermes marks its newest messages for the cache, and turns a text into a block to do so."""

    def bare(fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        kept = {key: value for key, value in fields.items() if key != "cache_control"}
        if isinstance(kept.get("content"), list):
            kept["content"] = blocks = list(map(bare, kept["content"]))
            if len(blocks) == 1 and isinstance(blocks[0], dict) and blocks[0].keys() == {"type", "text"}:
                kept["content"] = blocks[0]["text"] if blocks[0]["type"] == "text" else blocks
        return kept

    return list(map(bare, messages))


# Hermes copies the engine for each agent, so what they share lies here.
child = Child()
windows: dict[str, int] = {}
last_plans: dict[str, Plan] = {}
"""What each session's latest request went out with. It serves while the child does not answer."""
last_requests: dict[str, tuple[Any, object, dict[str, Any]]] = {}
"""A weak reference to each session's agent, where its latest request went, and that request as Hermes made it."""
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
        cached = (usage.get("cache_read_tokens") or 0) + (usage.get("cache_write_tokens") or 0)
        child.ask("observe", self._session_id, usage=usage.get("prompt_tokens"), cached=cached)

    def should_defer_preflight_to_real_usage(self, rough_tokens: int) -> bool:
        """Hermes's estimate is of the stored history, not of what is sent."""
        is_patched = self._is_covered() or (child.is_down and self._session_id in last_plans)
        return is_patched or bool(super().should_defer_preflight_to_real_usage(rough_tokens))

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
    agent = _calling_agent(session_id)
    _remember(last_requests, session_id, (agent and weakref.ref(agent), _route_of(agent), request))
    facts = {"model": model, "api": api_mode, "window": windows.get(model), "repeats": agent is not None}
    answer = child.ask("prepare", session_id, request=parts, **facts, **_billing_of(agent, request))
    (uncovered.discard if answer.get("fits") else uncovered.add)(session_id)
    last = last_plans.pop(session_id, None)
    if "error" in answer:
        plan = last.replayed_over(request) if last else None
        child.tell(f"{answer['error']} Requests go out {'with the last valid plan' if plan else 'unchanged'}.")
    else:
        key = answer.get("key")
        plan = Plan(key, list(request[key]), answer["patches"]) if key and answer["patches"] else None
    if plan is None:
        return None
    _remember(last_plans, session_id, plan)
    return {"request": {**request, plan.key: _patched(request[plan.key], plan.patches)}, "source": NAME}


def _billing_of(agent: Any, request: dict[str, Any]) -> dict[str, Any]:
    fields = {**request, **(request.get("extra_body") or {})}
    return {
        "provider": getattr(agent, "provider", None),
        # Hermes sets this flag only for Anthropic's API, so after a fallback it may be stale.
        "oauth": getattr(agent, "_is_anthropic_oauth", None) is True and agent.api_mode == "anthropic_messages",
        "speed": str(fields.get("speed") or fields.get("service_tier") or ""),
    }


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
