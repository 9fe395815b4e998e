"""The one server that the proxy talks to."""

import re
from collections.abc import Iterable
from urllib.request import getproxies_environment, proxy_bypass

import httpx2

from better_compact.errors import InvalidInput

RawHeaders = list[tuple[bytes, bytes]]

_ONE_HOP = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer transfer-encoding "
    b"upgrade".split()
)
_HOST = re.compile(rb"[\w.:-]+")
_LOOPBACK_HOST = re.compile(r"localhost|127(?:\.\d+){3}|::1")
_OURS_TO_SET = frozenset({b"host", b"content-length", b"expect"})
_OURS_TO_READ = b"x-better-compact-"
_CONNECT_SECONDS = 30
_SILENT_SECONDS = 600
"""The official SDKs wait as long."""
_CLIENTS_TIMEOUTS = (b"x-stainless-timeout", b"x-stainless-read-timeout")
"""Anthropic's and OpenAI's SDKs say in these how long they are willing to wait."""


def end_to_end(headers: Iterable[tuple[bytes, bytes]]) -> RawHeaders:
    """The headers that are not about one connection."""
    named = [(name.lower(), value) for name, value in headers]
    listed = {each.strip() for name, value in named if name == b"connection" for each in value.lower().split(b",")}
    return [(name, value) for name, value in named if name not in _ONE_HOP and name not in listed]


class Upstream:
    def __init__(self, url: str, timeout: float | None = None) -> None:
        """`timeout` is the longest silence in seconds, before an answer or within it."""
        self._timeout = timeout
        try:
            self.url = httpx2.URL(url)
        except (httpx2.InvalidURL, UnicodeError):
            self.url = httpx2.URL()
        is_plain = not (self.url.userinfo or self.url.query or self.url.fragment) and 0 <= (self.url.port or 0) < 2**16
        if not (self.url.scheme in ("http", "https") and _HOST.fullmatch(self.url.raw_host) and is_plain):
            raise InvalidInput("The upstream must be like https://api.anthropic.com, with no password or query in it.")
        self._base = self.url.raw_path.rstrip(b"/")
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=32)
        try:
            # A bare transport follows no redirect, keeps no cookie and adds no header.
            self._transport = httpx2.AsyncHTTPTransport(limits=limits, proxy=_network_proxy(self.url))
        except (ValueError, ImportError, httpx2.InvalidURL):
            # Not the error's own words, which could quote a password.
            raise InvalidInput(
                f"The proxy in {self.url.scheme.upper()}_PROXY or ALL_PROXY cannot be used. Give one like "
                f"http://proxy.example:3128, or add {self.url.host} to NO_PROXY."
            ) from None

    async def send(self, method: str, target: bytes, headers: RawHeaders, body: bytes) -> httpx2.Response:
        """Returns once the headers have come. The caller closes the response."""
        # People write /v1 in the upstream, in the client's base URL, or in both.
        if self._base.endswith(b"/v1") and target.startswith(b"/v1/"):
            target = target.removeprefix(b"/v1")
        silence = self._timeout or max(_SILENT_SECONDS, stated_patience(headers))
        timeouts = httpx2.Timeout(silence, connect=_CONNECT_SECONDS)
        request = httpx2.Request(
            method,
            self.url,
            headers=[
                (name, value)
                for name, value in end_to_end(headers)
                if name not in _OURS_TO_SET and not name.startswith(_OURS_TO_READ)
            ],
            content=body,
            extensions={"target": self._base + target, "timeout": timeouts.as_dict()},
        )
        return await self._transport.handle_async_request(request)


def stated_patience(headers: RawHeaders) -> int:
    """The seconds that a client says it will wait, or 0."""
    stated = (re.match(rb"\d{1,6}", value) for name, value in headers if name.lower() in _CLIENTS_TIMEOUTS)
    return max((int(seconds[0]) for seconds in stated if seconds), default=0)


def _network_proxy(url: httpx2.URL) -> str | None:
    """The one that the environment names. A key in plain text, meant for this machine, never leaves it."""
    if url.scheme == "http" and _LOOPBACK_HOST.fullmatch(url.host):
        return None
    proxies = getproxies_environment()
    chosen = proxies.get(url.scheme) or proxies.get("all")
    if not chosen or proxy_bypass(url.netloc.decode()):
        return None
    return chosen if "://" in chosen else f"http://{chosen}"
