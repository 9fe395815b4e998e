import base64
import re
from unittest import mock

import anyio
import pytest
from mcp import Client, StdioServerParameters

from better_compact.formats.conversation import Conversation
from better_compact.formats.detection import format_named
from better_compact.mcp import server_for
from better_compact.store import SessionRecord, key_of
from better_compact.store.folder import FolderStore
from better_compact.store.ids import branch_id, stored_id

PICTURE = base64.b64encode(b"\x89PNG a picture").decode()
LONG = "\n".join(f"line {number} of the long output" for number in range(2_000))


def archive(sandbox, session, project, *outputs):
    """Archive one call for each output, and return the refs of the results."""
    messages = []
    for number, output in enumerate(outputs):
        call = {"type": "tool_use", "id": f"c{number}", "name": "bash", "input": {"command": f"step {number}"}}
        result = {"type": "tool_result", "tool_use_id": f"c{number}", "content": output}
        messages += [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    items = Conversation(format_named("anthropic"), messages).history.items
    store, record = FolderStore(sandbox.state), SessionRecord(session, key_of(session), str(project))
    store.archive.add(record.transcript, items)
    store.sessions.put(record)
    return [item.result.ref for item in items]


def talk(sandbox, *calls, flags=("--session", "one"), env=None, own_process=False):
    """The tools that the server lists, then its answer to each call."""

    async def run(server):
        async with Client(server) as client:
            answers.extend([(await client.list_tools()).tools, *[await client.call_tool(*call) for call in calls]])

    answers = []
    if own_process:
        command = {"command": "better-compact", "args": ["mcp", *flags], "cwd": sandbox.project}
        anyio.run(run, StdioServerParameters(**command, env=sandbox.env))
        return answers
    with (
        mock.patch("better_compact.mcp.serve", lambda *given: anyio.run(run, server_for(*given))),
        mock.patch("better_compact.hosts.retention.tidy_in_background"),
    ):
        sandbox.ours("mcp", *flags, env=env)
    return answers


def text(answer):
    return answer.content[0].text


def test_a_client_gets_exact_text_pages_ranges_and_pictures(sandbox):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PICTURE}}
    short, long, pictured, cut = archive(sandbox, "one", sandbox.project, "é\r\n  two ", LONG, [image], "cut \ud83d")
    transcripts = {path: path.read_bytes() for path in (sandbox.state / "transcripts").iterdir()}

    tools, whole, lines, picture, half, *pages = talk(
        sandbox,
        ("recall", {"ref": short}),
        ("recall", {"ref": long, "start_line": 2, "end_line": 3}),
        ("recall", {"ref": pictured}),
        ("recall", {"ref": cut}),
        *[("recall", {"ref": long, "page": page}) for page in (1, 2, 3, 4)],
        own_process=True,
    )

    assert {tool.name: tool.annotations.read_only_hint for tool in tools} == {"recall": True, "search": True}
    assert text(whole) == "é\r\n  two "
    assert text(lines) == "line 1 of the long output\nline 2 of the long output"
    assert (picture.content[1].mime_type, picture.content[1].data) == ("image/png", PICTURE)
    assert text(half) == r"cut \ud83d"
    assert "".join(re.sub(r"\n\[Page \d of 4.*\]$", "", text(page)) for page in pages) == LONG
    assert {path: path.read_bytes() for path in (sandbox.state / "transcripts").iterdir()} == transcripts


def test_search_is_paged_and_reaches_every_match(sandbox):
    refs = archive(sandbox, "one", sandbox.project, *(f"needle {number}" for number in range(15)))

    _, first, second, third = talk(sandbox, *[("search", {"query": "needle", "page": page}) for page in (1, 2, 3)])

    assert "page 2" in text(first)
    assert sorted(re.findall(r"bc:\d+", text(first) + text(second))) == sorted(refs)
    assert third.is_error


@pytest.mark.parametrize(
    ("flags", "env", "found"),
    [(("--project", "."), {}, False), (("--all",), {}, True), ((), {"CLAUDE_CODE_SESSION_ID": "other"}, True)],
)
def test_search_keeps_to_the_project_and_the_calling_session(sandbox, flags, env, found):
    (ref,) = archive(sandbox, "other", sandbox.root / "elsewhere", "a needle")

    _, answer = talk(sandbox, ("search", {"query": "needle"}), flags=flags, env=env)

    assert (ref in text(answer)) is found


@pytest.mark.parametrize(
    ("flags", "env", "reached"),
    [
        ((), {"CLAUDE_CODE_SESSION_ID": "mine"}, ["mine"]),
        (("--session", "mine"), {}, ["mine"]),
        (("--project", "."), {"CLAUDE_CODE_SESSION_ID": "mine"}, ["mine", "beside"]),
    ],
)
def test_a_named_session_reaches_no_other_unless_the_person_says_so(sandbox, flags, env, reached):
    folders = {"mine": sandbox.project, "beside": sandbox.project, "far": sandbox.root / "elsewhere"}
    folders["above"] = sandbox.project.parent
    refs = [archive(sandbox, name, folder, f"needle {name}")[0] for name, folder in folders.items()]

    _, *answers = talk(
        sandbox, ("search", {"query": "needle"}), ("recall", {"ref": " ".join(refs)}), flags=flags, env=env
    )

    for answer in answers:
        assert [name for name in folders if f"needle {name}" in text(answer)] == reached


def test_a_client_that_names_no_session_reaches_none_and_is_told_how_to_choose(sandbox):
    (ref,) = archive(sandbox, "one", sandbox.project, "a needle")

    _, *answers = talk(sandbox, ("search", {"query": "needle"}), ("recall", {"ref": ref}), flags=())

    assert all(each.is_error and "--project" in text(each) and "needle" not in text(each) for each in answers)


def test_mistakes_are_explained_and_create_nothing(sandbox):
    _, *answers = talk(
        sandbox,
        ("recall", {"ref": "bc:123"}),
        ("recall", {"ref": "../../etc/passwd"}),
        ("recall", {}),
        ("recall", {"ref": "bc:1", "page": "many"}),
        ("erase", {}),
    )

    assert all(answer.is_error for answer in answers)
    causes = ["Nothing is archived", "Nothing is archived", "nothing to search for", "whole number", "no tool"]
    assert [cause in text(answer) for cause, answer in zip(causes, answers, strict=True)] == [True] * 5
    assert not sandbox.state.exists()


def test_any_two_ids_are_two_sessions(sandbox):
    ids = ["ann@example.com", "ann_example.com", "default", branch_id("default", "x")]
    for number, id in enumerate(ids):
        archive(sandbox, stored_id(id), sandbox.project, f"needle {number}")

    for number, id in enumerate(ids):
        _, answer = talk(sandbox, ("search", {"query": "needle"}), flags=("--session", id))
        assert re.findall(r"needle (\d)", text(answer)) == [str(number)]
