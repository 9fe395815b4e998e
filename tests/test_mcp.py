import base64
import re

import anyio
import pytest
from mcp import ClientSession, StdioServerParameters
from mcp.client.stdio import stdio_client

from better_compact.formats import Conversation, format_named
from better_compact.store import SessionRecord, key_of
from better_compact.store.folder import FolderStore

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


def talk(sandbox, *calls, flags=(), env=None):
    """The tools that the server lists, then its answer to each call."""

    async def run():
        server = StdioServerParameters(
            command="better-compact", args=["mcp", *flags], env=sandbox.env | (env or {}), cwd=sandbox.project
        )
        async with stdio_client(server) as streams, ClientSession(*streams) as client:
            await client.initialize()
            return [(await client.list_tools()).tools, *[await client.call_tool(*call) for call in calls]]

    return anyio.run(run)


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
    [((), {}, False), (("--all",), {}, True), ((), {"CLAUDE_CODE_SESSION_ID": "other"}, True)],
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
    refs = [archive(sandbox, name, folder, f"needle {name}")[0] for name, folder in folders.items()]

    _, *answers = talk(
        sandbox, ("search", {"query": "needle"}), ("recall", {"ref": " ".join(refs)}), flags=flags, env=env
    )

    for answer in answers:
        assert [name for name in folders if f"needle {name}" in text(answer)] == reached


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
