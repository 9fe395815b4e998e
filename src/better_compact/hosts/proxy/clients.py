"""All that is taken from a request's headers. No credential is."""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from better_compact.engine.policy import Policy
from better_compact.formats import format_named
from better_compact.formats.base import Format
from better_compact.formats.codex.items import WAY_BACK as CODEX_WAY_BACK
from better_compact.formats.http.request import Api
from better_compact.hosts.proxy.own_compaction import claude_code_threshold, codex_threshold, no_threshold

_CODEX_HEADER, _CLAUDE_CODE_HEADER = "x-codex-turn-metadata", "x-claude-code-session-id"
_SESSION_HEADERS = ("x-better-compact-session", "thread-id", _CLAUDE_CODE_HEADER)
_UNFIT_FOR_A_NAME = re.compile(r"[^A-Za-z0-9_.:-]")


class Client(NamedTuple):
    format: Format
    session: str
    """What it calls its session, if anything. Subagents may share their parent's name."""
    way_back: str
    has_long_window: bool
    threshold: Callable[[str | None, int], int | None]
    """Where it would start its own compaction, given the model and any stated window."""


def client_of(api: Api, headers: Mapping[str, str]) -> Client:
    is_codex = api.format == "openai-responses" and _CODEX_HEADER in headers
    is_claude_code = _CLAUDE_CODE_HEADER in headers
    session = next(filter(None, map(headers.get, _SESSION_HEADERS)), "")
    return Client(
        format=format_named("codex" if is_codex else api.format),
        session=_UNFIT_FOR_A_NAME.sub("_", session[:100]),
        way_back=CODEX_WAY_BACK if is_codex else Policy.way_back,
        has_long_window="context-1m" in headers.get("anthropic-beta", ""),
        threshold=codex_threshold if is_codex else claude_code_threshold if is_claude_code else no_threshold,
    )
