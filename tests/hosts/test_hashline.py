"""Oh My Pi's reads and edits by line number, as the files in work follow them."""

import pytest

from better_compact.core.actions import WHOLE_FILE, FileEdit, Read
from better_compact.core.host_state import HostState
from better_compact.core.policy import Reason
from better_compact.engine.outcome import Rewrite
from better_compact.engine.session import Session
from better_compact.formats import apply_patches
from better_compact.formats.tools.hashline import hashline_edits, hashline_read
from better_compact.hosts.pi.format import FORMAT
from better_compact.store.folder import FolderStore
from support.pi_messages import assistant, call, result, steps, user

READ = "[a.py#1A2B]\n1:one\n2:  two\n3:three\n4:four"


def file_after(*patches, read=READ):
    messages = [user("Go"), assistant(call("read", "read", path="a.py")), result("read", read)]
    for at, patch in enumerate(patches):
        messages += [assistant(call(str(at), "edit", input=f"[a.py#1A2B]\n{patch}")), result(str(at), "[a.py#3C4D]")]
    session = Session(FolderStore(), "s", FORMAT)
    session.conversation.update(messages := [*messages, *steps("more")])
    *_, notice = (
        each
        for each in apply_patches(
            messages, session.prepare(HostState(window=200_000), Reason.MANUAL, rewrite=Rewrite()).patches
        )
        if "betterCompact" in each
    )
    _, *lines = notice["content"][0]["text"].partition("\n<file ")[2].partition("\n</file>")[0].split("\n")
    return lines


@pytest.mark.parametrize(
    ("patches", "lines"),
    [
        (["PUT 1.=1:\n+a\n+b\nPUT 3.=4:\n+ c"], ["a", "b", "  two", " c"]),
        (["CUT 2.=3\nPUT >4:\n+\n+end"], ["one", "four", "", "end"]),
        (["PUT <1:\r\n+top\r\n", "PUT 2.=2:\n+1"], ["top", "1", "  two", "three", "four"]),
        (["PUT 2.=2:\n+2\nPUT <2:\n+a\nPUT >1:\n+b"], ["one", "a", "b", "2", "three", "four"]),
    ],
)
def test_numbers_are_those_of_the_file_before_the_call(patches, lines):
    assert file_after(*patches) == [f"@@ lines 1-{len(lines)}", *lines]


@pytest.mark.parametrize("patch", ["PUT 1*:\n+x", "CUT 1.=2 @kept", "PUT >$:\n+x", "MV b.py", "REM"])
def test_edit_that_cannot_be_followed_drops_the_view(patch):
    assert file_after(patch) == []
    assert file_after(patch, "PUT 3.=3:\n+new") == ["@@ lines 3-3", "new"]


def test_edit_that_the_host_warns_of_is_not_trusted():
    assert list(hashline_edits("[a.py#1A2B]\nCUT 1.=1", "[a.py#3C4D]\n1:x\n\nWarnings:\nMoved")) == [FileEdit("a.py")]


def test_lines_that_a_read_skips_are_neither_shown_nor_taken_as_read():
    skipping = "[a.py#1A2B]\n1:def f():\n…\n7:    return 1\n\n[…5ln elided]"

    assert file_after("PUT 1.=1:\n+def g():", read=skipping) == [
        "@@ lines 1-1",
        "def g():",
        "@@ lines 7-7",
        "    return 1",
    ]
    assert hashline_read(skipping, is_ranged=False) == Read("a.py", None)
    assert hashline_read(READ, is_ranged=False) == Read("a.py", WHOLE_FILE)
    assert hashline_read(READ, is_ranged=True) == Read("a.py", range(1, 5))
    assert hashline_read(f"{READ}\n\n[Showing lines 1-4 of 9]", is_ranged=False) == Read("a.py", range(1, 5))
