"""OpenCode's own kinds of traffic, through each API that it speaks."""

import base64
import re

import pytest

from better_compact.hosts.opencode.host import RECALL_TOOL
from support.claude_plugin import archived
from support.closed import output_of
from support.model_server import Reply, ToolCall, in_order, prefix_changes

pytestmark = pytest.mark.host
PICTURE = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
SKILL = f"---\nname: release\ndescription: How to release\n---\n{output_of('skill', 100)}\n"


def todo(content):
    return ToolCall("todowrite", {"todos": [{"content": content, "status": "pending", "priority": "high"}]})


def pictures_in(request):
    return sum(block.images for block in request.blocks)


@pytest.mark.parametrize(
    ("sdk", "model"),
    [("@ai-sdk/anthropic", "claude-opus-5-6"), ("@ai-sdk/openai-compatible", "other"), ("@ai-sdk/openai", "gpt-5.2")],
)
def test_a_skill_a_todo_list_a_failure_and_a_picture(installed, server, sandbox, sdk, model):
    installed.configure(window=70_000, sdk=sdk, model=model)
    server.anthropic.binds_thinking = True
    sandbox.write(installed.config_dir / "skills/release/SKILL.md", SKILL)
    (picture := sandbox.project / "shot.png").write_bytes(base64.b64decode(PICTURE))
    failing = installed.tools.shell("seq 1500; echo 'error: the lease' 'ran out'; exit 3")
    looking = installed.tools.read(picture)
    calls = [[ToolCall("skill", {"name": "release"}), todo("Old plan")], [failing, looking], [todo("Newest plan")]]
    opening = [Reply("Setting out", each, thinking="First things first") for each in calls]
    task, recalls = installed.long_task(95_000, step_tokens=6_000), []

    def script(request):
        if request.is_agent and opening:
            return opening.pop(0)
        if recalls or not request.is_agent:
            return in_order()(request)
        if (reply := task(request)).calls:
            return reply
        recalls.append(re.search(r"(bc:\d+) read shot.png", "\n".join(archived(request, sandbox.state).values()))[1])
        return Reply(calls=[ToolCall(RECALL_TOOL, {"ref": recalls[0]})])

    server.script = script
    run = installed.prompt("Release", timeout=400)

    requests = server.agent_requests
    assert "Done." in run.stdout and (server.refusals, server.summary_requests) == ([], [])
    cuts = prefix_changes(requests)
    assert 1 <= len(cuts) == run.stderr.count("Compacted from")
    assert all("Newest plan" in request.text and "skill line 50" in request.text for request in requests[3:])
    assert re.search("failed, ending <output>[^<]*the lease ran out", requests[-1].text)
    assert list(map(pictures_in, (requests[cuts[0] - 1], *requests[-2:]))) == [1, 0, 1]
