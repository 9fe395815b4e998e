"""All that is taken from a request's headers. No credential is."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from better_compact.engine.policy import Policy
from better_compact.formats import format_named
from better_compact.formats.base import Format
from better_compact.formats.codex.items import WAY_BACK as CODEX_WAY_BACK
from better_compact.formats.http.request import Api

_SESSION_HEADERS = ("x-better-compact-session", "thread-id", "x-claude-code-session-id")
_UNFIT_FOR_A_NAME = re.compile(r"[^A-Za-z0-9_.:-]")


class Client(NamedTuple):
    format: Format
    session: str
    """What it calls its session, if anything. Subagents may share their parent's name."""
    way_back: str
    has_long_window: bool


def client_of(api: Api, headers: Mapping[str, str]) -> Client:
    is_codex = api.format == "openai-responses" and "x-codex-turn-metadata" in headers
    session = next(filter(None, map(headers.get, _SESSION_HEADERS)), "")
    return Client(
        format=format_named("codex" if is_codex else api.format),
        session=_UNFIT_FOR_A_NAME.sub("_", session[:100]),
        way_back=CODEX_WAY_BACK if is_codex else Policy.way_back,
        has_long_window="context-1m" in headers.get("anthropic-beta", ""),
    )
