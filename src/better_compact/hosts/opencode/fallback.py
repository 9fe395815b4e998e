"""OpenCode's own compaction, which stays on as a last resort. No plan is made from what it shows us."""

from dataclasses import replace
from typing import Any

from better_compact.engine.one_shot import compact_once
from better_compact.engine.planning import archive_whole, new_record
from better_compact.engine.policy import Reason
from better_compact.formats.conversation import Conversation, apply_patches
from better_compact.formats.opencode import FORMAT
from better_compact.hosts.bridge.protocol import Request
from better_compact.hosts.opencode.plugin import RECALL_TOOL
from better_compact.hosts.opencode.situation import Situation
from better_compact.store.sessions import SessionRecord


def context(situation: Situation, request: Request) -> dict[str, Any]:
    """Lines for its summary's prompt, and whether to call `summary_input`."""
    if not (record := _record(situation, request)):
        return {"context": []}
    transcript = situation.session.live.store.archive.transcript_path(record.transcript)
    line = (
        "End the summary with this note, word for word: The full earlier conversation is archived. "
        f"To get any of it back, call {RECALL_TOOL} with a query, or grep {transcript}"
    )
    return {"context": [line]}


def summary_input(situation: Situation, request: Request) -> dict[str, Any]:
    """Archive all that the summary will replace. Under plans it may have grown to many windows, so make it fit one."""
    live, model = situation.session.live, situation.model
    if not (record := _record(situation, request)):
        return {}
    conversation = Conversation(FORMAT, request.need("messages", list))
    archive_whole(live.store, record, conversation.history.items)
    room = model.native_threshold or model.window
    if not room or conversation.history.tokens <= room // 2:
        return {}
    policy = replace(situation.policy, target_tokens=room // 2)
    outcome = compact_once(live.store, conversation, policy, session=live.id, reason=Reason.OVERFLOW)
    return {"messages": apply_patches(conversation.messages, outcome.patches)}


def _record(situation: Situation, request: Request) -> SessionRecord | None:
    """None where we keep out of it. A session that our plans let outgrow the window stays ours to rescue."""
    live = situation.session.live
    record = live.store.sessions.get(live.id)
    is_welcome = situation.is_served and situation.settings.permission != "deny"
    if not (is_welcome or (record and record.plans)):
        return None
    return record or new_record(live.id, request.need("project", str))
