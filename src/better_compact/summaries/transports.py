"""Side models behind HTTP. They are async, so that a cancelled call closes its connection and stops being billed."""

import json
import math
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar
from urllib.parse import urlsplit

from better_compact.core.text import one_line
from better_compact.errors import InvalidInput
from better_compact.summaries.exchange import SummaryError, SummaryReply, SummaryRequest, reply_from

LARGEST_BODY = 8_000_000
_CONNECT_SECONDS = 15
_ANTHROPIC_VERSION = "2026-10-21"
_INPUT_COUNTS = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")
_PROVIDERS_LOOKS = ("web_search_call", "file_search_call")


class HttpModel(ABC):
    official_url: ClassVar[str]
    key_variable: ClassVar[str]

    def __init__(self, model: str, *, base_url: str | None = None, api_key: str | None = None) -> None:
        """The provider's usual key is read from the environment only for the provider's own server."""
        self.model = model
        self.base_url = (base_url or self.official_url).rstrip("/")
        if not (isinstance(model, str) and model):
            raise InvalidInput("A side model needs a name, such as the one that its server lists.")
        if not _is_url(self.base_url):
            raise InvalidInput("A side model's base URL must be like https://host/path, with no password in it.")
        self._is_official = urlsplit(self.base_url)[:2] == urlsplit(self.official_url)[:2]
        self._key = (api_key or (os.environ.get(self.key_variable, "") if self._is_official else "")).strip()
        if self._is_official and not self._key:
            raise InvalidInput(f"The side model {model} needs a key. Set {self.key_variable}.")
        if not (self._key.isascii() and self._key.isprintable()):
            raise InvalidInput("The side model's key holds characters that no key has. Copy it again.")
        self._authorization = {"authorization": f"Bearer {self._key}"} if self._key else {}

    @abstractmethod
    async def __call__(self, request: SummaryRequest) -> SummaryReply: ...

    async def _post(self, path: str, headers: Mapping[str, str], body: Mapping[str, Any]) -> SummaryReply:
        import httpx2

        url, data = self.base_url + path, bytearray()
        try:
            async with (
                httpx2.AsyncClient(timeout=httpx2.Timeout(None, connect=_CONNECT_SECONDS)) as client,
                client.stream("POST", url, headers=headers, json=body) as response,
            ):
                async for chunk in response.aiter_bytes():
                    data += chunk
                    if len(data) > LARGEST_BODY:
                        raise SummaryError(f"{url} sent more than {LARGEST_BODY:,} bytes", status=400)
        except httpx2.HTTPError as error:
            raise SummaryError(f"cannot reach {url} ({str(error) or type(error).__name__})") from None
        if not response.is_success:
            message = f"{url} answered {response.status_code}: {self._complaint(data)}"
            raise SummaryError(message, status=response.status_code, retry_after=_retry_after(response.headers))
        try:
            return reply_from({"model": self.model, **answer_in([json.loads(data)])})
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise SummaryError(f"{url} sent something other than a reply: {self._complaint(data)}") from None

    def _complaint(self, data: bytearray) -> str:
        text = data.decode(errors="replace")
        try:
            error = json.loads(text)["error"]
            text = str(error["message"] if isinstance(error, dict) else error)
        except (ValueError, LookupError, TypeError, RecursionError):
            pass
        return one_line(text.replace(self._key, "[key]") if self._key else text, 200)


class AnthropicModel(HttpModel):
    """A model behind Anthropic's Messages API."""

    official_url = "https://api.anthropic.com"
    key_variable = "ANTHROPIC_API_KEY"

    async def __call__(self, request: SummaryRequest) -> SummaryReply:
        body: dict[str, Any] = {
            "model": self.model,
            "max_tokens": request.max_tokens,
            "system": request.system,
            "messages": [{"role": "user", "content": request.prompt}],
        }
        if request.effort != "inherit":
            body["output_config"] = {"effort": request.effort}
        headers = {"anthropic-version": _ANTHROPIC_VERSION, **self._authorization}
        if self._key and not self._is_official:
            # The key's older header, which is all that some imitations of the API read.
            headers["x-api-key"] = self._key
        return await self._post("/messages" if self.base_url.endswith("/v1") else "/v1/messages", headers, body)


class OpenAIModel(HttpModel):
    """A model behind OpenAI's chat completions, or any server that imitates them."""

    official_url = "https://api.openai.com/v1"
    key_variable = "OPENAI_API_KEY"
    _refuses_max_tokens = False

    async def __call__(self, request: SummaryRequest) -> SummaryReply:
        # Reasoning models refuse the old name of the limit, and some local servers ignore the new one.
        new_name = self._is_official or self._refuses_max_tokens
        body: dict[str, Any] = {
            "model": self.model,
            "messages": [{"role": "system", "content": request.system}, {"role": "user", "content": request.prompt}],
            "max_completion_tokens" if new_name else "max_tokens": request.max_tokens,
        }
        if request.effort != "inherit":
            body["reasoning_effort"] = request.effort
        try:
            return await self._post("/chat/completions", self._authorization, body)
        except SummaryError as error:
            if new_name or error.too_long or error.status != 400 or "max_completion_tokens" not in str(error):
                raise
            self._refuses_max_tokens = True
            return await self(request)


def answer_in(events: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """What `reply_from` reads, from a stream of events or one whole body, in any of the three APIs.

    Raises ValueError, LookupError, TypeError or AttributeError for what is no reply.
    """
    texts: list[str] = []
    items: list[Any] = []
    usage: dict[str, Any] = {}
    stop = None
    if not (len(events) > 1 or {"content", "choices", "output"} & events[0].keys()):
        raise ValueError("not a reply")
    for event in events:
        body = event.get("response") or (event["message"] if event.get("type") == "message_start" else event)
        usage |= {name: count for name, count in (body.get("usage") or {}).items() if count}
        if "choices" in body:
            for choice in body["choices"][:1]:
                said = choice.get("delta") or choice.get("message") or {}
                texts.append(_text_in(said.get("content")))
                items += [{"type": "tool_call"}] if said.get("tool_calls") else []
                stop = choice.get("finish_reason") or stop
        elif event.get("type") == "response.output_item.done":
            items.append(event["item"])
        elif "response" in event or "output" in body:
            # ChatGPT's backend does not repeat the items in its last event.
            items, stop = body.get("output") or items, body.get("status") or str(event.get("type")).partition(".")[2]
        else:
            said = event["delta"] if isinstance(event.get("delta"), dict) else body
            texts.append(said["text"] if said.get("type") == "text_delta" else _text_in(said.get("content")))
            stop = said.get("stop_reason") or stop
    texts += (_text_in(item["content"]) for item in items if item["type"] == "message")
    if any(item["type"].endswith("_call") and item["type"] not in _PROVIDERS_LOOKS for item in items):
        stop = "tool_calls"
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
    return {
        "text": "".join(texts),
        "stop_reason": stop or ("the stream ended early" if len(events) > 1 else None),
        "input_tokens": usage.get("prompt_tokens") or sum(usage.get(count, 0) for count in _INPUT_COUNTS),
        "cached_tokens": usage.get("cache_read_input_tokens", details.get("cached_tokens", 0)) if usage else None,
        "output_tokens": usage.get("completion_tokens") or usage.get("output_tokens"),
    }


def _text_in(content: str | list[Any] | None) -> str:
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content or ())


def _is_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0 and not parts.username
    except ValueError:
        return False


def _retry_after(headers: Mapping[str, str]) -> float | None:
    from email.utils import mktime_tz, parsedate_tz

    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        try:
            seconds = float(headers.get(name, "")) * unit
        except ValueError:
            continue
        if 0 <= seconds < math.inf:
            return seconds
    date = parsedate_tz(headers.get("retry-after", ""))
    return max(mktime_tz(date) - time.time(), 0) if date else None
