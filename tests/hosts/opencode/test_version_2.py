"""What only the real OpenCode 2 has: stored messages of another shape than its requests, and side questions."""

import base64
import random
import re
import struct
import zlib

import pytest

from better_compact.files.reading import read_session
from better_compact.formats.conversation import Conversation
from better_compact.hosts.opencode.database import sessions_in
from better_compact.hosts.opencode.format import FORMAT
from better_compact.hosts.opencode.host import RECALL_TOOL
from support.model_server import Reply, ToolCall, in_order, prefix_changes
from support.opencode_server import serve

pytestmark = pytest.mark.host
PROMPT = "Read every part, and keep the checksums in mind."
NOTICE = "[Archive record from Better Compact"


@pytest.fixture
def installed(opencode2, sandbox):
    opencode2.configure(window=70_000)
    sandbox.ours("install", "opencode")
    sandbox.write(opencode2.config_dir / "better-compact.json", {"compaction": {"preset": "light"}})
    return opencode2


def picture(side):
    """Noise, so that it is large enough to be stored apart from its message."""
    noise = random.Random(side)
    rows = b"".join(b"\0" + noise.randbytes(3 * side) for _ in range(side))
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0), b"IDAT" + zlib.compress(rows), b"IEND"]
    framed = (struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def test_a_command_and_a_closed_session_see_what_a_request_holds(installed, server, sandbox):
    """A plan that was made from the stored messages is replayed on the request's own."""
    project, shell, read = sandbox.project, installed.tools.shell, installed.tools.read
    sandbox.write(project / "notes.txt", "The notes.\n")
    sandbox.write(project / "sub/AGENTS.md", "Be brief in sub.")
    sandbox.write(project / "sub/a.txt", "a")
    sandbox.write(project / ".opencode/skills/tidy/SKILL.md", "---\nname: tidy\ndescription: Tidies\n---\nBe tidy.")
    for side in (200, 201):
        (project / f"{side}.png").write_bytes(picture(side))
    served = serve(installed)
    session = served.new_session()
    calls = [
        shell("echo no; exit 3"),
        read("absent"),
        read("201.png"),
        read("sub/a.txt"),
        ToolCall("skill", {"id": "tidy"}),
    ]
    server.script = in_order(Reply("Looking.", calls, "Where to start?"))
    files = [{"uri": (project / name).as_uri(), "name": name} for name in ("notes.txt", "sub", "200.png")]
    served.say(session, "Look at these.", files=files, skills=[{"id": "tidy"}])
    served.run(session, "shell", command="echo mine")
    task = installed.long_task(30_000, step_tokens=6_000)
    served.say(session, PROMPT)
    assert not prefix_changes(server.agent_requests)
    asked = len(server.agent_requests)

    size = int(re.search(r"Compacted from [\d,]+ to ([\d,]+)", served.command(session))[1].replace(",", ""))

    assert "system prompt and tools" in served.command(session, "context") and len(server.agent_requests) == asked
    server.script = in_order()
    served.say(session, "Go on.")
    request = server.requests[-1]
    assert task.facts[0] not in request.text and "Be brief in sub." in request.text
    assert abs(request.tokens - size) < size / 4
    assert len(list(sandbox.state.glob("plans/*"))) == 1 and server.refusals == []
    served.post(f"/session/{session}/generate", prompt="And what is left?")
    assert not prefix_changes([request, server.requests[-1]])

    export = sandbox.write(project / "export.json", served.export(session))
    [path] = sessions_in(installed.database, project)
    stored, exported = (Conversation(FORMAT, read_session(each).messages).history for each in (path, export))
    assert list(stored.digests()) == list(exported.digests())
    assert base64.b64encode(picture(200)).decode() in [a.data for i in stored.items for a in i.part.attachments]

    sandbox.ours("compact", export, "--window", "20000")
    served.http.delete(f"/session/{session}")
    sandbox.ours("uninstall", "opencode")
    served.kill()
    installed.run("session", "import", "--standalone", export)
    installed.prompt("Once more.", "--session", session)
    request = server.requests[-1]
    assert NOTICE in request.text and "Look at these." in request.text and task.facts[0] not in request.text
    assert RECALL_TOOL not in [tool.name for tool in request.of_kind("tool")] and server.refusals == []
