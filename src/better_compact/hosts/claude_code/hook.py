"""What the plugin asks of Python while a session is open. Each call is one run of `better-compact claude --hook`."""

import json
from collections.abc import Callable
from typing import IO, Any

import msgspec

from better_compact.errors import InvalidInput, Warnings
from better_compact.hosts.bridge.protocol import LONGEST_LINE
from better_compact.hosts.claude_code import (
    commands,
    cutting,
    due,
    events,
    plugin_copy,
    seen_files,
    undoing,
)
from better_compact.hosts.claude_code.call import HookCall
from better_compact.hosts.claude_code.events import PROTOCOL, Answer
from better_compact.hosts.claude_code.persistence import hold_for
from better_compact.hosts.retention import tidy
from better_compact.store.folder import FolderStore
from better_compact.store.leases import end_leases


def _end(call: HookCall, event: events.End) -> Answer:
    end_leases(call.store, call.host.process, call.session)
    return {}


_HANDLERS: dict[type[events.Event], Callable[[HookCall, Any], Answer]] = {
    events.End: _end,
    events.Watch: due.between_turns,
    events.BeforeMessage: due.before_message,
    events.BeforeStep: due.before_step,
    events.Compact: cutting.compact,
    events.Archive: cutting.archive,
    events.Command: commands.run,
    events.Offer: commands.offer,
    events.Rewind: undoing.undo_cuts,
    events.CheckFiles: seen_files.news,
    events.RefusedEdit: seen_files.was_read,
}


def answer(given: IO[bytes]) -> str:
    """Never raises: a failure is an answer with an `error`."""
    store = FolderStore()
    try:
        result = _answer(_fields(given.read(LONGEST_LINE + 1)), store)
    except Exception as error:
        result = {"error": Warnings(store.log).explain(error)}
    return json.dumps(result)


def _answer(fields: dict[str, Any], store: FolderStore) -> Answer:
    if fields.get("method") == "hello":
        return {"protocol": PROTOCOL}
    event = _event(fields)
    call = HookCall(event, store)
    if isinstance(event, events.Compact | events.Archive | events.Command):
        _take_up(call)
    result = _HANDLERS[type(event)](call, event)
    if call.host.saves_nothing and store.sessions.get(call.session):
        result["isUnsaved"] = True
    if isinstance(event, events.Watch):
        # Nothing waits for this call, and the recall server, which does the same, may be turned off.
        with Warnings(store.log).surviving():
            tidy(store)
    result["warnings"] = list(dict.fromkeys([*call.source.load().problems, *result.get("warnings", ())]))
    result["offers"] = call.options.offers
    # The host reloads a plugin whose files change, and that must not happen in the middle of a compaction.
    if isinstance(event, events.Watch | events.BeforeMessage | events.BeforeStep) and "compact" not in result:
        plugin_copy.refresh()
    return result


def _take_up(call: HookCall) -> None:
    """Before anything is stored for a session, or read from its archive."""
    if lease := call.lease:
        hold_for(call.host, call.store, lease)
    elif not (call.event.agent_id or call.store.sessions.get(call.session)) and call.file and call.file.holds_our_cuts:
        from better_compact.files.holdings import adopt_file

        # It is a fork, or has come back after its archive went.
        with Warnings(call.store.log).surviving():
            adopt_file(call.store, call.file.path, call.session)


def _fields(call: bytes) -> dict[str, Any]:
    if len(call) > LONGEST_LINE:
        raise InvalidInput(f"The conversation is over {LONGEST_LINE >> 20} MB.")
    try:
        fields = json.loads(call.decode("utf-8", "replace"))
    except (ValueError, RecursionError):
        raise InvalidInput("The plugin's call is not JSON, or nests too deeply.") from None
    if not isinstance(fields, dict):
        raise InvalidInput("The plugin's call is not a JSON object.")
    return fields


def _event(fields: dict[str, Any]) -> events.Event:
    if fields.get("v") != PROTOCOL:
        remedy = "Run `better-compact install claude-code`, or update the plugin, and restart Claude Code."
        if plugin_copy.refresh(is_broken=True):
            remedy = "It has been brought up to date, and works again once Claude Code reloads it or is restarted."
        raise InvalidInput(f"The plugin and the Python package are of different releases. {remedy}")
    try:
        event: events.Event = msgspec.convert(fields, events.AnyEvent)
    except msgspec.ValidationError as error:
        plugin_copy.refresh()
        raise InvalidInput(f"The plugin's call is not one that this release knows: {error}.") from None
    return event
