"""Tells whether a Claude subscription pays, which no session's file says. No credential is read.

The status line imports this on every redraw, so it imports next to nothing.
"""

# ruff: noqa: PTH111, PTH118, PTH123

import json
import os
from typing import Any

_OTHER_PAYERS = ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_USE_BEDROCK", "CLAUDE_CODE_USE_VERTEX")
_ASKS_FOR_A_LONG_CACHE = (
    "ENABLE_PROMPT_CACHING_1H",
    "ENABLE_PROMPT_CACHING_1H_BEDROCK",
    "CLAUDE_CODE_PROMPT_CACHE_TTL",
    "promptCacheTtl",
)


def has_subscription(*, got_long_cache: bool) -> bool:
    """Only a subscriber gets the one-hour cache unasked. Otherwise the kind of login tells."""
    folder, home = os.environ.get("CLAUDE_CONFIG_DIR"), os.path.expanduser("~")
    settings = _object_in(os.path.join(folder or os.path.join(home, ".claude"), "settings.json"))
    variables = {**os.environ, **(settings["env"] if type(settings.get("env")) is dict else {})}
    is_set = {name for name, value in (settings | variables).items() if value and value not in ("0", "false", "5m")}
    if got_long_cache and is_set.isdisjoint(_ASKS_FOR_A_LONG_CACHE):
        return True
    if "apiKeyHelper" in is_set or not is_set.isdisjoint(_OTHER_PAYERS):
        return False
    if "CLAUDE_CODE_OAUTH_TOKEN" in is_set:
        return True
    state = _object_in(os.path.join(folder or home, ".claude.json"))
    account = state.get("oauthAccount")
    # A login to the Console has an account too, and is billed by the token.
    is_by_the_token = "primaryApiKey" in state or type(account) is not dict
    return not is_by_the_token and "subscription" in str(state["oauthAccount"].get("billingType") or "subscription")


def _object_in(path: str) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            value = json.load(file)
    except (OSError, ValueError, RecursionError):
        return {}
    return value if type(value) is dict else {}
