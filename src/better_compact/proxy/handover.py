"""Repeats a conversation's last request for a hand-over note. The client sees nothing of that exchange."""

import asyncio
from collections.abc import Mapping
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

import httpx2

from better_compact.engine.handover import TIMEOUT
from better_compact.errors import InvalidInput
from better_compact.formats.answers import EventReader
from better_compact.proxy.codings import Unpacker, with_readable_codings
from better_compact.proxy.upstream import RawHeaders, Upstream, stated_patience
from better_compact.summaries.exchange import Cancellation, SummaryError, SummaryReply, reply_from
from better_compact.summaries.summarizer import awaited
from better_compact.summaries.transports import LARGEST_BODY, answer_in

_ABOUT_ONE_BODY = (b"content-encoding", b"idempotency-key", b"x-idempotency-key")
"""Under the client's key for its own request, the provider would give the note as the answer to that one too."""
_SHARE_OF_PATIENCE = 0.5


@dataclass(frozen=True)
class Repeater:
    """It asks with the path and the credentials of the request that is waiting."""

    upstream: Upstream
    target: bytes
    headers: RawHeaders = field(repr=False)
    loop: asyncio.AbstractEventLoop
    cancellation: Cancellation = field(default_factory=Cancellation)
    """Cancelled when the client leaves."""

    def ask(self, body: bytes, cancellation: Cancellation) -> SummaryReply:
        """It blocks, so it is called from another thread than the loop's."""
        return awaited(self._ask(body), cancellation, self.loop)

    async def _ask(self, body: bytes) -> SummaryReply:
        # The client's own request must still be answered before it gives up.
        seconds = min((stated_patience(self.headers) or 2 * TIMEOUT) * _SHARE_OF_PATIENCE, TIMEOUT)
        headers = [(name, value) for name, value in with_readable_codings(self.headers) if name not in _ABOUT_ONE_BODY]
        # No failure quotes the provider or the network, whose words can hold a key.
        try:
            async with (
                asyncio.timeout(seconds),
                aclosing(await self.upstream.send("POST", self.target, headers, body)) as response,
            ):
                if not response.is_success:
                    raise SummaryError(f"the provider answered {response.status_code}", status=response.status_code)
                unpack = Unpacker(response.headers.get("content-encoding"), LARGEST_BODY)
                reader = _Events(response.headers.get("content-type", ""))
                async for chunk in response.aiter_raw():
                    reader.feed(unpack(chunk))
            reader.finish()
            return reply_from(answer_in(reader.events))
        except TimeoutError:
            raise SummaryError(f"no reply in {seconds:g} s") from None
        except httpx2.TransportError as error:
            raise SummaryError(f"the upstream did not answer ({type(error).__name__})") from None
        except (InvalidInput, ValueError, LookupError, TypeError, AttributeError):
            raise SummaryError("the provider sent something other than a reply") from None


class _Events(EventReader):
    def __init__(self, content_type: str) -> None:
        super().__init__(content_type)
        self.events: list[Mapping[str, Any]] = []

    def _read(self, event: Any) -> None:
        if isinstance(event, dict):
            self.events.append(event)
