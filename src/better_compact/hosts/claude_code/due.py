"""Asks the session whether the plugin is to start a compaction, and puts its decision in the plugin's terms."""

from dataclasses import replace

from better_compact.core.policy import Reason
from better_compact.core.timing import Decision, Moment
from better_compact.engine.outcome import Rewrite
from better_compact.hosts.claude_code.call import HookCall
from better_compact.hosts.claude_code.cutting import REASONS, is_exposed, size_after
from better_compact.hosts.claude_code.events import BeforeMessage, BeforeStep, Due, Watch
from better_compact.hosts.claude_code.undoing import rewind_hint
from better_compact.hosts.claude_code.view import view_of_file, wait_for_results

_CAUSES = {reason: cause for cause, reason in REASONS.items()}


def between_turns(call: HookCall, event: Watch) -> Due:
    if not call.has_run:
        return {"quietUntil": 0, "rewindHint": "" if event.ran_on else rewind_hint(call)}
    if not _may_be_due(call):
        return {}
    idle = _decision(call, Moment.IDLE if event.status == "idle" else Moment.BUSY)
    if idle.cut:
        return {"compact": _CAUSES[idle.cut]}
    due, message = Due(), _decision(call, Moment.MESSAGE)
    if message.cut or message.at:
        due["quietUntil"] = (message.at or 0) * 1000
    if idle.at:
        due["askAt"] = idle.at * 1000
    return due


def before_message(call: HookCall, event: BeforeMessage) -> Due:
    # The threshold that is lowered for a message is the subagents' too.
    moment = Moment.BUSY if event.busy else Moment.MESSAGE
    reason = _decision(call, moment).cut if _may_be_due(call) else None
    return {"compact": _CAUSES[reason]} if reason else {}


def before_step(call: HookCall, event: BeforeStep) -> Due:
    """Before a request of the main conversation or a subagent's."""
    # Only a subagent's file tells its model, and so its window.
    reads_file = event.agent_id or _may_be_due(call)
    if reads_file:
        wait_for_results(call, event.calls)
    if reads_file and (reason := _decision(call, Moment.STEP).cut):
        return {"compact": _CAUSES[reason]}
    view = view_of_file(call) if reads_file else None
    # The plugin compares these sizes with its own count, so they are worked out from that.
    status = call.open().status(call.state(view))
    due, wait = Due(), status.next_cut(Moment.BUSY)
    if wait.limit:
        due["limit"] = wait.limit
    if wait.at and status.cache.lifetime:
        due["pauseMs"] = status.cache.lifetime * 1000
    if wait.above and wait.requests:
        due["askAbove"], due["askAfter"] = wait.above, wait.requests
    return due


def _may_be_due(call: HookCall) -> bool:
    """Whether even a cold cache could make a cut due. The host's count alone tells, so no file is read."""
    # Where the host has no count, or an old record may be open to the classifier, only the file tells.
    if call.event.tokens is None or call.event.is_classified:
        return True
    return call.open().status(replace(call.state(), cache_expiry=0)).next_cut(Moment.MESSAGE).cut is not None


def _decision(call: HookCall, moment: Moment) -> Decision:
    view = view_of_file(call)
    if view is None:
        return Decision()
    # No setting and no subagent holds this up. Where the person wants no cut, the rewrite removes nothing.
    # It waits for a message, unless the host's automatic compaction is off and no message can start it.
    waits = isinstance(call.event, Watch) and moment is not Moment.MESSAGE
    if is_exposed(call, view) and (not waits or (moment is Moment.IDLE and call.event.threshold is None)):
        return Decision(cut=Reason.HISTORY_CHANGE)
    rewrite = Rewrite(dry_run=True, size_after=lambda outcome: size_after(call, view, outcome))
    return call.open(view).prepare(call.state(view), moment=moment, rewrite=rewrite).decision
