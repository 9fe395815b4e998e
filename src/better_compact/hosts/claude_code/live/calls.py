"""One call from the plugin: a JSON object in, and a JSON object out."""

import json
import time
from collections.abc import Callable
from typing import IO, Any

from better_compact.errors import BetterCompactError, InvalidInput
from better_compact.hosts.bridge.protocol import LONGEST_LINE, Request
from better_compact.hosts.claude_code.live import commands, compaction, watch
from better_compact.hosts.claude_code.live.situation import Situation
from better_compact.store import Store

PROTOCOL = 1
_METHODS: dict[str, Callable[[Situation], dict[str, Any]]] = {
    "hello": lambda situation: {"protocol": PROTOCOL},
    "compact": compaction.compact,
    "archive": compaction.archive,
    "watch": lambda situation: watch.between_turns(situation, time.time()),
    "message": lambda situation: watch.before_message(situation, time.time()),
    "status": lambda situation: commands.status(situation, time.time()),
    "preset": commands.preset,
}


def answer(call: IO[bytes]) -> str:
    """Never raises: a failure is `{"error": text}`. `warnings` are for the person too."""
    try:
        situation = Situation(Request(_fields(call.read(LONGEST_LINE + 1))), Store())
        result = _METHODS[situation.request.need("method", str)](situation)
        result["warnings"] = [*situation.source.load().problems, *result.get("warnings", ())]
    except BetterCompactError as error:
        result = {"error": str(error)}
    except Exception as error:
        result = {"error": f"{error!r:.300}. Please report this."}
    return json.dumps(result)


def _fields(call: bytes) -> dict[str, Any]:
    if len(call) > LONGEST_LINE:
        raise InvalidInput(f"The conversation is over {LONGEST_LINE >> 20} MB.")
    try:
        fields = json.loads(call.decode("utf-8", "replace"))
    except (ValueError, RecursionError):
        raise InvalidInput("The plugin's call is not JSON, or nests too deeply.") from None
    if not isinstance(fields, dict) or fields.get("v") != PROTOCOL or fields.get("method") not in _METHODS:
        raise InvalidInput(
            "The plugin and the Python package are of different releases. "
            "Run `better-compact install claude-code`, or update the plugin, and restart Claude Code."
        )
    return fields
