"""Recall and search for any MCP client, over standard input and output."""

import glob
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import anyio
from mcp import types
from mcp.server import ServerRequestContext
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server

from better_compact import __version__
from better_compact.engine import recall
from better_compact.errors import BetterCompactError, InvalidInput
from better_compact.files.holdings import adopt_file
from better_compact.hosts import Host, all_hosts
from better_compact.store import EVERYWHERE, Scope, Store
from better_compact.store.ids import stored_id

_INSTRUCTIONS = (
    "Better Compact archives older tool output and steps, and leaves refs (bc: and digits) in their place. "
    "`recall` returns exactly what a ref stands for, and `search` finds archived content by its words."
)
_NO_SESSION = (
    "This client does not say which session is calling, so nothing archived is in reach. The user can choose what is: "
    "add --session ID, --project DIR or --all to `better-compact mcp` in the client's settings."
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
    description="Search what was archived from this conversation. Each match has a ref for `recall`.",
    input_schema={
        "type": "object",
        "properties": {
            "query": {"type": "string", "description": "A question, words or an exact string"},
            **recall.FILTER_PARAMETERS,
            "page": {"type": "integer", "description": "Which page of matches, counting from 1"},
        },
        "required": ["query"],
    },
    annotations=_READ_ONLY,
)


class Reach(NamedTuple):
    """What the person lets the tools reach. By default, only what the calling session has seen."""

    project: str | None = None
    session: str | None = None
    everywhere: bool = False


def serve(store: Store, reach: Reach) -> None:
    """Run until the client closes standard input."""
    server = server_for(store, reach)

    async def run() -> None:
        async with stdio_server() as (incoming, outgoing):
            await server.run(incoming, outgoing, server.create_initialization_options())

    anyio.run(run)


def server_for(store: Store, reach: Reach) -> Server[Any]:
    async def list_tools(context: ServerRequestContext[Any], params: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=[_RECALL, _SEARCH])

    async def call_tool(context: ServerRequestContext[Any], call: types.CallToolRequestParams) -> types.CallToolResult:
        return await anyio.to_thread.run_sync(partial(_answer, store, reach, call))

    return Server(
        "better-compact",
        version=__version__,
        instructions=_INSTRUCTIONS,
        on_list_tools=list_tools,
        on_call_tool=call_tool,
    )


def _answer(store: Store, reach: Reach, call: types.CallToolRequestParams) -> types.CallToolResult:
    try:
        if call.name not in (_RECALL.name, _SEARCH.name):
            raise InvalidInput(f"There is no tool {call.name!r}. Use {_RECALL.name} or {_SEARCH.name}.")
        text, pictures = recall.run_tool_call(store, call.arguments or {}, _scope(store, reach, call.meta or {}))
    except BetterCompactError as error:
        return types.CallToolResult(content=[_text(str(error))], is_error=True)
    images = [types.ImageContent(type="image", data=held.data, mime_type=held.media_type) for held in pictures]
    return types.CallToolResult(content=[_text(text), *images])


def _text(text: str) -> types.TextContent:
    # The SDK cannot write half of an emoji, which JavaScript hosts leave in tool output.
    return types.TextContent(type="text", text=text.encode("utf-8", "backslashreplace").decode())


def _scope(store: Store, reach: Reach, meta: Mapping[str, Any]) -> Scope:
    if reach.everywhere:
        return EVERYWHERE
    named = _calling_session(store, meta) if reach.session is None else reach.session
    if named is None and reach.project is None:
        raise InvalidInput(_NO_SESSION)
    return recall.scope_of(store, project=reach.project, session=None if named is None else stored_id(named))


def _calling_session(store: Store, meta: Mapping[str, Any]) -> str | None:
    for host in reversed(all_hosts()):
        if session := host.mcp_session(meta):
            if not ((record := store.sessions.get(session)) and record.is_whole):
                _adopt(store, host, session)
            return session
    return None


def _adopt(store: Store, host: Host, session: str) -> None:
    """A fork of a compacted file holds its parent's refs before the store has heard of it."""
    files = (path for folder in host.session_folders() for path in folder.rglob(f"*{glob.escape(session)}.jsonl"))
    if "/" not in session and (path := next(files, None)):
        with suppress(InvalidInput):
            adopt_file(store, path)
