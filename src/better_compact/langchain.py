"""Compaction and recall for LangChain's `create_agent`. Needs the extra: pip install 'better-compact[langchain]'."""

import asyncio
import logging
import os
import threading
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

try:
    from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse
    from langchain.tools import ToolRuntime
    from langchain_core.exceptions import ContextOverflowError
    from langchain_core.messages import AnyMessage, HumanMessage
    from langchain_core.tools import BaseTool, StructuredTool
    from langchain_core.utils.function_calling import convert_to_openai_tool
except ImportError as error:
    raise ImportError("The middleware needs LangChain: pip install -U 'better-compact[langchain]'") from error

from better_compact.engine import recall
from better_compact.engine.last_resort import last_valid_patches
from better_compact.engine.live import LiveSession
from better_compact.engine.models import window_of
from better_compact.engine.policy import TOOL_WAY_BACK, Policy, Reason
from better_compact.errors import BetterCompactError, InvalidInput
from better_compact.formats.base import Message, Patches
from better_compact.formats.langchain import FIELDS, FORMAT
from better_compact.history.text import ref_of, to_bytes
from better_compact.history.tokens import overhead_tokens
from better_compact.ladder.presets import Preset, preset_named
from better_compact.store import Store
from better_compact.store.sessions import BRANCH_MARK
from better_compact.summaries.exchange import Transport
from better_compact.summaries.summarizer import Summarizer, as_summarizer

__all__ = ["BetterCompactMiddleware"]

_CONVERSATIONS_IN_MEMORY = 64
_PLACE = "place"
_log = logging.getLogger("better_compact")


@dataclass
class _Conversation:
    live: LiveSession
    lock: threading.Lock = field(default_factory=threading.Lock)
    usage: int | None = None
    """What the provider counted of the last request."""


class BetterCompactMiddleware(AgentMiddleware[Any, Any]):
    """Compacts what is sent to the model, and adds the `recall` tool. The agent's state keeps every message.

    A failure to compact never fails the agent: it is logged once, and the last valid plan is used, or none.
    """

    def __init__(
        self,
        *,
        window: int | None = None,
        preset: str | Preset = "light",
        cache_ttl: float | None = None,
        home: str | os.PathLike[str] | None = None,
        summarizer: Summarizer | Transport | None = None,
    ) -> None:
        """The options are those of `Compactor`. Without a `window`, that of each request's model is used."""
        super().__init__()
        if window is not None and not (isinstance(window, int) and window > 0):
            raise InvalidInput(f"window must be a positive number of tokens, or None, not {window!r}.")
        if cache_ttl is not None and not (isinstance(cache_ttl, int | float) and cache_ttl >= 0):
            raise InvalidInput(f"cache_ttl must be 0 or more seconds, or None, not {cache_ttl!r}.")
        preset = preset if isinstance(preset, Preset) else preset_named(preset)
        self._policy = Policy(window=window or 0, preset=preset, cache_ttl=cache_ttl, way_back=TOOL_WAY_BACK)
        self._store, self._summarizer = Store(home), as_summarizer(summarizer)
        self._conversations: OrderedDict[str, _Conversation] = OrderedDict()
        self._lock = threading.Lock()
        self._told: set[str] = set()
        self.tools = [_recall_tool(self._store)]

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ModelResponse[Any]:
        outgoing = self._prepared(request)
        try:
            response = handler(outgoing)
        except ContextOverflowError:
            deeper = self._prepared(request, Reason.OVERFLOW)
            if deeper.messages == outgoing.messages:
                raise
            response = handler(deeper)
        return self._observed(request, response)

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]]
    ) -> ModelResponse[Any]:
        outgoing = await asyncio.to_thread(self._prepared, request)
        try:
            response = await handler(outgoing)
        except ContextOverflowError:
            deeper = await asyncio.to_thread(self._prepared, request, Reason.OVERFLOW)
            if deeper.messages == outgoing.messages:
                raise
            response = await handler(deeper)
        return self._observed(request, response)

    def _prepared(self, request: ModelRequest[Any], reason: Reason | None = None) -> ModelRequest[Any]:
        with self._failing_open():
            conversation, patches = self._conversation_of(request), None
            with conversation.lock:
                live, usage, conversation.usage = conversation.live, conversation.usage, None
                live.conversation.update([_fields_of(at, message) for at, message in enumerate(request.messages)])
                with self._failing_open():
                    outcome = live.prepare(self._policy_for(request), now=time.time(), usage=usage, reason=reason)
                    patches = outcome.patches
                    for warning in outcome.report.warnings:
                        self._warn_once(warning, warning)
                patches = last_valid_patches(live) if patches is None else patches
            return request.override(messages=_patched(request.messages, patches))
        return request

    def _observed(self, request: ModelRequest[Any], response: ModelResponse[Any]) -> ModelResponse[Any]:
        with self._failing_open():
            counts = (getattr(message, "usage_metadata", None) for message in response.result)
            self._conversation_of(request).usage = next((each["input_tokens"] for each in counts if each), None)
        return response

    def _policy_for(self, request: ModelRequest[Any]) -> Policy:
        names = (getattr(request.model, key, None) for key in ("model_name", "model", "model_id"))
        model = next((name for name in names if isinstance(name, str)), None)
        profile = getattr(request.model, "profile", None) or {}
        tools = [convert_to_openai_tool(tool) if isinstance(tool, BaseTool) else tool for tool in request.tools]
        return replace(
            self._policy,
            window=self._policy.window or profile.get("max_input_tokens") or window_of(model),
            model=model,
            overhead=overhead_tokens(request.system_prompt, tools),
        )

    def _conversation_of(self, request: ModelRequest[Any]) -> _Conversation:
        session = _session_of(request.runtime, request.state.get("messages") or request.messages)
        with self._lock:
            conversation = self._conversations.pop(session, None)
            self._conversations[session] = conversation = conversation or _Conversation(
                LiveSession(self._store, session, FORMAT, summarizer=self._summarizer)
            )
            if len(self._conversations) > _CONVERSATIONS_IN_MEMORY:
                self._conversations.popitem(last=False)[1].live.cancel_summaries()
        return conversation

    @contextmanager
    def _failing_open(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = str(error) if isinstance(error, BetterCompactError) else f"Compaction failed ({error!r})."
            self._warn_once(f"{cause} Requests go out with the last valid plan, or unchanged.", type(error).__name__)

    def _warn_once(self, warning: str, topic: str) -> None:
        if topic not in self._told:
            self._told.add(topic)
            _log.warning(warning)


def _session_of(runtime: Any, messages: Sequence[AnyMessage]) -> str:
    """A subagent shares its parent's thread, and an agent with no checkpointer has none. Each has a first message."""
    thread = getattr(getattr(runtime, "execution_info", None), "thread_id", None) or "langchain"
    opening = "".join(message.id or message.text for message in messages[:1])
    return f"{thread}{BRANCH_MARK}{ref_of(to_bytes(opening)).removeprefix('bc:')}"


def _fields_of(place: int, message: AnyMessage) -> Message:
    return {_PLACE: place, "role": message.type, **{key: value for key, value in message if key in FIELDS}}


def _patched(messages: Sequence[AnyMessage], patches: Patches) -> list[AnyMessage]:
    def revived(fields: Message) -> AnyMessage:
        if _PLACE not in fields:
            return HumanMessage(fields["content"])
        changed: Message = {key: fields[key] for key in ("content", "tool_calls") if key in fields}
        return messages[fields[_PLACE]].model_copy(update=changed)

    return [new for at, old in enumerate(messages) for new in (map(revived, patches[at]) if at in patches else [old])]


def _recall_tool(store: Store) -> BaseTool:
    def run(runtime: ToolRuntime[Any, Any], **arguments: Any) -> str:
        session = _session_of(runtime, runtime.state["messages"])
        return recall.answer_tool_call(store, arguments, session=session)[0]

    return StructuredTool(
        name=recall.TOOL_NAME, description=recall.TOOL_DESCRIPTION, args_schema=recall.TOOL_PARAMETERS, func=run
    )
