from better_compact.core.calibration import Calibration
from better_compact.core.host_state import HostState
from better_compact.core.policy import Reason
from better_compact.engine.breakdown import break_down
from better_compact.engine.outcome import Rewrite
from better_compact.engine.session import Session
from better_compact.formats import apply_patches
from better_compact.formats.conversation import Conversation
from better_compact.formats.detection import format_named
from better_compact.store.folder import FolderStore
from support.opencode_messages import assistant, filler, tool, user

FORMAT = format_named("opencode")
MESSAGES = [
    user("Find the bug"),
    *(assistant(tool("read", filler(n, 100), filePath=f"/p/{n}.py")) for n in range(20)),
    assistant(tool("bash", filler(99, 400), command="make\nall")),
]


def test_tokens_are_shown_by_kind_tool_and_item():
    history = Conversation(FORMAT, MESSAGES).history
    found = break_down(history, overhead=3_000, largest=2)
    assert [share.name for share in found.kinds] == ["tool traffic", "system prompt and tools", "typed text"]
    assert [(share.name, share.items) for share in found.tools] == [("read", 20), ("bash", 1)]
    assert found.largest[0].name == "bash make all"
    assert found.raw == found.sent == history.tokens + 3_000
    assert sum(share.raw for share in found.tools) == found.kinds[0].raw


def test_under_a_plan_the_kinds_add_up_to_what_is_sent(tmp_path):
    session = Session(FolderStore(tmp_path), "s", FORMAT)
    session.conversation.update(MESSAGES)
    conversation, outcome = (
        session.conversation,
        session.prepare(HostState(window=50_000), Reason.MANUAL, rewrite=Rewrite()),
    )
    sent = Conversation(FORMAT, apply_patches(MESSAGES, outcome.patches)).history.tokens
    found = break_down(conversation.history, outcome.plan)
    assert found.sent == sent < found.raw == conversation.history.tokens


def test_figures_follow_the_providers_count():
    history = Conversation(FORMAT, MESSAGES).history
    found = break_down(history, calibration=Calibration(scale=2, hidden=9_000))
    assert found.sent == 2 * history.tokens + 9_000
