"""Oh My Pi overwrites some old results in its history. A plan must go on fitting, or pruned content would return.

The refs of the results within each plan are kept in the session's own entries, so they outlive restarts and forks.
"""

from contextlib import suppress

from better_compact.core.plan import Plan
from better_compact.errors import UnknownRef
from better_compact.formats import Message
from better_compact.hosts.bridge.child import Mirror
from better_compact.hosts.bridge.peer import Peer
from better_compact.store import EVERYWHERE
from better_compact.summaries.exchange import Cancellation

_REFS_VERSION = 1


def as_planned(session: Mirror, message: Message, peer: Peer) -> Message:
    """The result as it stood when a plan took it in."""
    if "prunedAt" not in message:
        return message
    if (record := session.store.sessions.get(session.id)) and not record.is_only_copy:
        session.store.sessions.update(record, lambda stored: stored._replace(is_only_copy=True))
    if ref := _recorded(session, peer).get(_key(message)):
        with suppress(UnknownRef):
            # Only we write these entries, and only of results that this very history had. A fork's are its parent's.
            return {**message, "content": session.store.archive.text(ref, EVERYWHERE)}
    return message


def refs_entry(session: Mirror, plan: Plan | None, peer: Peer) -> dict[str, object] | None:
    """What a plan adds to the record, if anything."""
    if plan is None or session.state.get("noted") is plan:
        return None
    session.state["noted"] = plan
    conversation, recorded = session.conversation, _recorded(session, peer)
    refs = {
        _key(conversation.messages[item.result_place.message]): item.body.ref
        for item in conversation.history.items[: plan.stop]
        if item.result_place
    }
    fresh = {key: ref for key, ref in refs.items() if recorded.get(key) != ref}
    recorded.update(fresh)
    return {"version": _REFS_VERSION, "refs": fresh} if fresh else None


def _recorded(session: Mirror, peer: Peer) -> dict[str, str]:
    if "refs" not in session.state:
        entries = peer.call("recordedRefs", {"session": session.id}, Cancellation())
        known = [entry["refs"] for entry in entries if entry.get("version") == _REFS_VERSION]
        session.state["refs"] = {key: ref for refs in known for key, ref in refs.items()}
    refs: dict[str, str] = session.state["refs"]
    return refs


def _key(result: Message) -> str:
    """Some providers repeat call ids."""
    return f"{result['toolCallId']}@{result.get('timestamp')}"
