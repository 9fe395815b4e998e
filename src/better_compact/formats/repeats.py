"""Which requests cannot go out again with a question, as that for a hand-over note does."""

from collections.abc import Mapping
from typing import Any

HELD_BY_THE_PROVIDER = "the provider holds the conversation, so the question would stay in it"
FORCES_A_CALL = "the request forces a tool call, so the model could not answer in words"
FIXES_THE_SHAPE = "the request fixes the shape of the answer, so the model could not answer in words"
RUNS_AT_THE_PROVIDER = "the provider runs some of the tools itself, so a call in the answer would be carried out"

FIELDS = (
    "previous_response_id",
    "conversation",
    "thread",
    "background",
    "tool_choice",
    "function_call",
    "response_format",
    "output_format",
    "output_config",
    "text",
    "mcp_servers",
    "tools",
)
"""Those of a request that bear on it, in any of the three APIs."""

_ACTING_TOOLS = ("mcp", "code_execution", "code_interpreter")
"""A provider's search only looks."""


def why_not_repeatable(fields: Mapping[str, Any]) -> str:
    """Empty for a request that can."""
    if any(map(fields.get, ("previous_response_id", "conversation", "thread"))):
        return HELD_BY_THE_PROVIDER
    if fields.get("background"):
        return "the request runs in the background"
    if _forces_a_call(fields.get("tool_choice") or fields.get("function_call")):
        return FORCES_A_CALL
    nested = (_field(fields.get(name), "format") for name in ("output_config", "text"))
    shapes = (fields.get("response_format"), fields.get("output_format"), *nested)
    if any(shape and _field(shape, "type") != "text" for shape in shapes):
        return FIXES_THE_SHAPE
    tools = fields.get("tools")
    if fields.get("mcp_servers") or any(map(_acts_at_the_provider, tools if isinstance(tools, list) else ())):
        return RUNS_AT_THE_PROVIDER
    return ""


def _forces_a_call(choice: object) -> bool:
    if _field(choice, "type") == "allowed_tools":
        return bool(_field(_field(choice, "allowed_tools") or choice, "mode") == "required")
    return bool(choice) and (_field(choice, "type") or choice) not in ("auto", "none")


def _acts_at_the_provider(tool: object) -> bool:
    place = _field(_field(tool, "environment"), "type")
    return str(_field(tool, "type")).startswith(_ACTING_TOOLS) or str(place).startswith("container")


def _field(value: object, name: str) -> Any:
    return value.get(name) if isinstance(value, Mapping) else None
