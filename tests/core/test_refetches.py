"""What counts as fetched again after a cut, under a replayed plan and in a history that the cut rewrote."""

import pytest

from better_compact.core.host_state import HostState
from better_compact.core.ledger import Cut
from better_compact.core.options import Options
from better_compact.core.policy import Reason
from better_compact.core.refetches import Way, tally
from better_compact.core.timing import Moment
from better_compact.engine.outcome import Rewrite
from better_compact.engine.refetches import Refetches, newest_call
from better_compact.engine.session import Session
from better_compact.formats import apply_patches
from better_compact.formats.anthropic import FORMAT
from better_compact.store import key_of
from better_compact.store.folder import FolderStore
from support.steps import Call, chores, edit, log, read, shell, source

REF = "bc:" + "1" * 18
APP, RECENT, TESTS = read("/p/app.py", seed=1), read("/p/recent.py", 1, 5), shell("pytest", log(900, 30))
STATUS, HISTORY = shell("git status", log(901, 20)), shell("git log", log(902, 40))
SHORT_LINES = shell("cat IDS", "\n".join(map(str, range(300))))
UNREAD = "<tool_use_error>File has not been read yet. Read it first before writing to it.</tool_use_error>"


def messages_of(*steps, start=0):
    messages = []
    for number, step in enumerate(steps, start):
        calls = {f"t{number}_{n}": call for n, call in enumerate(step if isinstance(step, list) else [step])}
        uses = [{"type": "tool_use", "id": id, "name": c.name, "input": c.arguments} for id, c in calls.items()]
        results = [
            {"type": "tool_result", "tool_use_id": id, "content": c.output, "is_error": c.failed}
            for id, c in calls.items()
        ]
        messages += [{"role": "assistant", "content": uses}, {"role": "user", "content": results}]
    return messages


def refused(path):
    return Call("Edit", edit(path, "a", "b").arguments, UNREAD, failed=True)


@pytest.fixture(params=["replayed", "folded", "stubbed"])
def after_a_cut(request, tmp_path):
    """Makes these calls after a cut, and gives the history with its refetches."""
    filler = [step.calls[0] for step in chores(30)]
    # The last read of app.py is in the tail, and was made before the cut.
    old = [APP, TESTS, STATUS, HISTORY, SHORT_LINES, STATUS, *filler, read("/p/app.py", 55, 60, seed=1), RECENT]
    history = [{"role": "user", "content": "Run the jobs."}, *messages_of(*old)]
    store = FolderStore(tmp_path)
    session = Session(store, "s", FORMAT, options=Options(may_fold=request.param != "stubbed"))
    session.conversation.update(history)
    cut = Cut(0, "manual", 0, 0, 0, 0, newest_call=newest_call(session.conversation.history))
    host = HostState(window=200_000)
    if request.param == "replayed":
        session.prepare(host, Reason.MANUAL, moment=Moment.MESSAGE)
    else:
        history = apply_patches(history, session.prepare(host, Reason.MANUAL, rewrite=Rewrite()).patches)

    def play(*steps):
        session.conversation.update([*history, *messages_of(*steps, start=100)])
        now = session.conversation.history
        return now, Refetches(store, "s").since(cut, now, session.status(host).plan)

    return play


@pytest.mark.parametrize(
    ("call", "way"),
    [
        (APP, Way.READ),
        (read("/p/app.py", 10, 20, seed=1), Way.READ),
        (shell("cat app.py", source(1, 60)), Way.READ),
        (SHORT_LINES, Way.READ),
        (shell("git log | head -20", log(902, 20)), Way.COMMAND),
        (shell("grep -n handle app.py", "\n".join(f"app.py:9:{x}" for x in source(1, 9).split("\n"))), Way.COMMAND),
        (TESTS, Way.COMMAND),
        (Call("mcp__plugin_better-compact_archive__recall", {"ref": REF}, "text"), Way.RECALL),
        (Call("better_compact_recall", {"query": "batch"}, "hits"), Way.SEARCH),
        (Call("recall", {"ref": REF}, "text"), Way.RECALL),
        (shell(f"better-compact recall {REF}", "text"), Way.RECALL),
        (shell("better-compact search batch", "hits"), Way.SEARCH),
        (shell(f"grep batch ~/.better-compact/transcripts/{key_of('s')}.txt", "hits"), Way.SEARCH),
        (refused("/p/app.py"), Way.REFUSED_EDIT),
    ],
)
def test_call_that_brings_back_what_was_removed_is_a_refetch(after_a_cut, call, way):
    _, refetches = after_a_cut(call)
    assert [refetch.way for refetch in refetches] == [way]


def test_new_work_is_no_refetch(after_a_cut):
    _, refetches = after_a_cut(
        RECENT,
        read("/p/copy_of_app.py", seed=1),
        read("/p/app.py", 61, 120, seed=1),
        shell("./job 500", log(500, 60)),
        STATUS,
        refused("/p/never_read.py"),
        Call("mcp__memory__recall", {"query": "batch"}, "hits"),
        edit("/p/app.py", source(1, 1), "pass"),
        TESTS,
    )
    assert refetches == []


def test_what_is_back_in_view_is_fetched_again_only_once(after_a_cut):
    _, refetches = after_a_cut(APP, APP)
    assert len(refetches) == 1


def test_only_a_step_that_does_nothing_else_costs_a_request(after_a_cut):
    history, refetches = after_a_cut([APP, HISTORY], [TESTS, shell("./job 500", log(500, 5))])
    counted = tally(history, refetches)
    assert (counted.calls, counted.requests) == (3, 1)
    # The lines of app.py that were still in view are not charged.
    assert 0.9 < counted.tokens / sum(history.items[refetch.item].tokens for refetch in refetches) < 1
