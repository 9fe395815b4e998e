"""A bare client, for tests that talk to the server, or to a proxy before it, without a host."""

import json
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPResponse
from typing import Any
from urllib.parse import urlsplit

from .request import Json

PATHS = {
    "anthropic": "/v1/messages",
    "anthropic-count": "/v1/messages/count_tokens",
    "openai-chat": "/v1/chat/completions",
    "openai-responses": "/v1/responses",
}


@dataclass(frozen=True, slots=True)
class Response:
    status: int
    headers: dict[str, str]
    text: str

    @property
    def json(self) -> Json:
        return json.loads(self.text)

    @property
    def events(self) -> list[Json]:
        return [json.loads(line.removeprefix("data: ")) for line in self.text.split("\n") if line.startswith("data: {")]


@contextmanager
def sending(
    url: str,
    protocol: str,
    history: list[Json],
    *,
    headers: Mapping[str, str] | None = None,
    timeout: float = 30,
    **fields: Any,
) -> Iterator[HTTPResponse]:
    """Yield the response unread. Leaving the block hangs up. `fields` go into the body."""
    body = {"model": "scripted", "input" if protocol == "openai-responses" else "messages": history, **fields}
    with closing(HTTPConnection(urlsplit(url).netloc, timeout=timeout)) as connection:
        connection.request(
            "POST", PATHS[protocol], json.dumps(body).encode(), {"content-type": "application/json", **(headers or {})}
        )
        with connection.getresponse() as response:
            yield response


def post(url: str, protocol: str, history: list[Json], **options: Any) -> Response:
    with sending(url, protocol, history, **options) as response:
        headers = {name.lower(): value for name, value in response.getheaders()}
        return Response(response.status, headers, response.read().decode())
