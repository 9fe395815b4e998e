"""Recall and search for any MCP client, over standard input and output."""

from collections.abc import Mapping
from functools import partial
from importlib.metadata import version
from typing import Any

import anyio
from mcp import types
from mcp.server import ServerRequestContext
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server

from better_compact.engine import recall
from better_compact.errors import BetterCompactError, InvalidInput
from better_compact.hosts import all_hosts
from better_compact.store import Store

_INSTRUCTIONS = (
    "Better Compact archives older tool output and steps, and leaves refs (bc: and digits) in their place. "
    "`recall` returns exactly what a ref stands for, and `search` finds archived content by its words."
)
_READ_ONLY = types.ToolAnnotations(
    read_only_hint=True, destructive_hint=False, idempotent_hint=True, open_world_hint=False
)
_RECALL = types.Tool(
    name=recall.TOOL_NAME,
    description=recall.TOOL_DESCRIPTION,
    input_schema=recall.TOOL_PARAMETERS,
    annotations=_READ_ONLY,
)
_SEARCH = types.Tool(
    name="search",
    description="Search what was archived from this project's conversations. Each match has a ref for `recall`.",
    input_schema={
        "type": "object",
        "properties": {
            "query": {"type": "string", "description": "Words or an exact string"},
            "page": {"type": "integer", "description": "Which page of matches, counting from 1"},
        },
        "required": ["query"],
    },
    annotations=_READ_ONLY,
)


def serve(store: Store, project: str | None) -> None:
    """Run until the client closes standard input. With no `project`, searches cover the whole store."""

    async def list_tools(context: ServerRequestContext[Any], params: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=[_RECALL, _SEARCH])

    async def call_tool(context: ServerRequestContext[Any], call: types.CallToolRequestParams) -> types.CallToolResult:
        return await anyio.to_thread.run_sync(partial(_answer, store, project, call))

    server = Server(
        "better-compact",
        version=version("better-compact"),
        instructions=_INSTRUCTIONS,
        on_list_tools=list_tools,
        on_call_tool=call_tool,
    )

    async def run() -> None:
        async with stdio_server() as (incoming, outgoing):
            await server.run(incoming, outgoing, server.create_initialization_options())

    anyio.run(run)


def _answer(store: Store, project: str | None, call: types.CallToolRequestParams) -> types.CallToolResult:
    session = _calling_session(call.meta or {}) if project else None
    try:
        if call.name not in (_RECALL.name, _SEARCH.name):
            raise InvalidInput(f"There is no tool {call.name!r}. Use {_RECALL.name} or {_SEARCH.name}.")
        text, pictures = recall.run_tool_call(store, call.arguments or {}, project=project, session=session)
    except BetterCompactError as error:
        return types.CallToolResult(content=[_text(str(error))], is_error=True)
    images = [types.ImageContent(type="image", data=held.data, mime_type=held.media_type) for held in pictures]
    return types.CallToolResult(content=[_text(text), *images])


def _text(text: str) -> types.TextContent:
    # The SDK cannot write half of an emoji, which JavaScript hosts leave in tool output.
    return types.TextContent(type="text", text=text.encode("utf-8", "backslashreplace").decode())


def _calling_session(meta: Mapping[str, Any]) -> str | None:
    """Where the client names its session, that one is searched even if it began in another folder."""
    return next(filter(None, (host.mcp_session(meta) for host in reversed(all_hosts()))), None)
