"""Rules that follow the model that a request names, whatever dialect it is in."""

import re
from collections.abc import Callable
from itertools import pairwise

from .request import Json, Refusal, Request

GPT_5_INPUT_LIMIT = 272_000


def _is(request: Request, names: str) -> bool:
    return bool(re.search(names, str(request.body.get("model"))))


def binds_thinking(request: Request) -> bool:
    return _is(request, r"claude-[a-z]+-(5[.-][1-9]|[6-9])\b")


def needs_all_reasoning(request: Request) -> bool:
    return _is(request, "deepseek") and bool(request.tool_names)


def input_limit(request: Request) -> int | None:
    return GPT_5_INPUT_LIMIT if _is(request, r"gpt-5(\.2|\.3-codex|\.4-mini)?$") else None


def check_every_reply_reasons(messages: list[Json], has_reasoning: Callable[[Json], object]) -> None:
    if not all(has_reasoning(message) for message in messages if message["role"] == "assistant"):
        raise Refusal(
            "missing_reasoning", "The `reasoning_content` in the thinking mode must be passed back to the API."
        )


def roles_alternate(request: Request) -> bool:
    return _is(request, "stral")


def check_roles_alternate(messages: list[Json]) -> None:
    for before, message in pairwise(messages):
        if (before["role"], message["role"]) == ("tool", "user"):
            raise Refusal("user_after_tool", "Unexpected role 'user' after role 'tool'")
        if before["role"] == message["role"] == "user":
            raise Refusal("user_after_user", "Conversation roles must alternate user/assistant/user/assistant/...")
