"""What the plugin asks of Python while a session is open. Each call is one run of `better-compact claude --hook`."""

import json
from collections.abc import Callable
from typing import IO, Any

from better_compact.errors import InvalidInput, Warnings
from better_compact.hosts.bridge.protocol import LONGEST_LINE, Request
from better_compact.hosts.claude_code import commands, compaction, timing
from better_compact.hosts.claude_code.view import HookCall
from better_compact.store.folder import FolderStore

PROTOCOL = 2
_SPOKEN = (1, PROTOCOL)

_METHODS: dict[str, Callable[[HookCall], dict[str, Any]]] = {
    "hello": lambda call: {"protocol": PROTOCOL},
    "compact": compaction.compact,
    "archive": compaction.archive,
    "watch": timing.due_between_turns,
    "message": timing.due_before_message,
    "step": timing.due_during_turn,
    "status": commands.status,
    "preset": commands.preset,
    "max-tokens": commands.max_tokens,
    "offer": commands.offer,
    "pin": commands.pin,
    "unpin": commands.unpin,
}


def answer(given: IO[bytes]) -> str:
    """Never raises: a failure is `{"error": text}`. `warnings` are for the person too."""
    store = FolderStore()
    try:
        call = HookCall(Request(_fields(given.read(LONGEST_LINE + 1))), store)
        result = _METHODS[call.request.need("method", str)](call)
        result["warnings"] = list(dict.fromkeys([*call.source.load().problems, *result.get("warnings", ())]))
        result |= {"offers": True} if call.settings.options.offers else {}
    except Exception as error:
        result = {"error": Warnings(store.log).explain(error)}
    return json.dumps(result)


def _fields(call: bytes) -> dict[str, Any]:
    if len(call) > LONGEST_LINE:
        raise InvalidInput(f"The conversation is over {LONGEST_LINE >> 20} MB.")
    try:
        fields = json.loads(call.decode("utf-8", "replace"))
    except (ValueError, RecursionError):
        raise InvalidInput("The plugin's call is not JSON, or nests too deeply.") from None
    if not isinstance(fields, dict) or fields.get("v") not in _SPOKEN or fields.get("method") not in _METHODS:
        raise InvalidInput(
            "The plugin and the Python package are of different releases. "
            "Run `better-compact install claude-code`, or update the plugin, and restart Claude Code."
        )
    return fields
