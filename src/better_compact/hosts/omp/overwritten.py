"""Oh My Pi overwrites some old results in its history. A plan must go on fitting, or pruned content would return.

The refs of the results within each plan are kept in the session's own entries, so they outlive restarts and forks.
"""

from contextlib import suppress

from better_compact.errors import UnknownRef
from better_compact.formats.base import Message
from better_compact.hosts.bridge.peer import Peer
from better_compact.hosts.bridge.sessions import Session
from better_compact.plan.model import Plan
from better_compact.summaries.cancellation import Cancellation

VERSION = 1


def as_planned(session: Session, message: Message, peer: Peer) -> Message:
    """The result as it stood when a plan took it in."""
    if "prunedAt" in message and (ref := _recorded(session, peer).get(_key(message))):
        with suppress(UnknownRef):
            return {**message, "content": session.live.store.archive.text(ref)}
    return message


def entry_for(session: Session, plan: Plan | None, peer: Peer) -> dict[str, object] | None:
    """What a plan adds to the record, if anything."""
    if plan is None or session.state.get("noted") is plan:
        return None
    session.state["noted"] = plan
    conversation, recorded = session.live.conversation, _recorded(session, peer)
    refs = {
        _key(conversation.messages[item.result_place.message]): item.body.ref
        for item in conversation.history.items[: plan.stop]
        if item.result_place
    }
    fresh = {key: ref for key, ref in refs.items() if recorded.get(key) != ref}
    recorded.update(fresh)
    return {"version": VERSION, "refs": fresh} if fresh else None


def _recorded(session: Session, peer: Peer) -> dict[str, str]:
    if "refs" not in session.state:
        entries = peer.call("recordedRefs", {"session": session.live.id}, Cancellation())
        known = [entry["refs"] for entry in entries if entry.get("version") == VERSION]
        session.state["refs"] = {key: ref for refs in known for key, ref in refs.items()}
    refs: dict[str, str] = session.state["refs"]
    return refs


def _key(result: Message) -> str:
    """Some providers repeat call ids."""
    return f"{result['toolCallId']}@{result.get('timestamp')}"
