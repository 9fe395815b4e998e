import json
import re
import sys

import pytest

from better_compact.hosts.opencode.host import RECALL_TOOL
from better_compact.store.folder import FolderStore
from support.model_server import Reply, ToolCall, in_order, prefix_changes
from support.model_server.request import unmarked

pytestmark = pytest.mark.host
PROMPT = "Read-every-part,-and-keep-the-checksums-in-mind."


def uncached(messages):
    return list(map(unmarked, messages))


def test_one_prompt_of_twice_the_window_then_restart_and_fork(installed, server, sandbox):
    task = installed.long_task(140_000)
    ending = in_order(
        Reply(calls=[ToolCall(RECALL_TOOL, {"query": "checksum of part 0 is"})]),
        lambda request: Reply(
            calls=[
                ToolCall(RECALL_TOOL, {"ref": re.search(r"bc:\d+", request.results[-1].text)[0], "query": "checksum"})
            ]
        ),
    )

    def script(request):
        reply = task(request) if task.raw_tokens < task.tokens else Reply("Done.")
        return ending(request) if reply.text == "Done." else reply

    server.script = script
    run = installed.prompt(PROMPT, timeout=400)

    requests = server.agent_requests
    assert "Done." in run.stdout and task.raw_tokens >= 140_000
    assert (server.refusals, server.summary_requests) == ([], [])
    assert max(request.tokens for request in requests) <= 70_000
    assert all(request.user_texts[0] == PROMPT for request in requests)
    cuts = prefix_changes(requests)
    assert 2 <= len(cuts) == run.stderr.count("Compacted from")
    assert all(requests[at].tokens < requests[at - 1].tokens * 0.6 for at in cuts)

    before_recall, after_search, after_ref = requests[-3:]
    assert task.facts[0] not in before_recall.text
    assert task.facts[0] in after_search.results[-1].text and task.facts[0] in after_ref.results[-1].text
    [recall] = [block.raw for block in requests[0].of_kind("tool") if block.name == RECALL_TOOL]
    assert not recall["input_schema"].get("required")

    [record] = FolderStore(sandbox.state).sessions.all()
    stored = json.loads(installed.run("export", record.id).stdout)["messages"]
    outputs = [part["state"]["output"] for message in stored for part in message["parts"] if part["type"] == "tool"]
    assert all(fact in output for fact, output in zip(task.facts, outputs[:-2], strict=True))
    assert [message["info"]["role"] for message in stored].count("user") == 1

    installed.prompt("Again", resume=True)
    installed.prompt("Elsewhere", "--session", record.id, "--fork")
    # A fork has another set of tools, which is OpenCode's doing.
    last, resumed, forked = (request.body["messages"] for request in server.agent_requests[len(requests) - 1 :])
    assert uncached(forked[: len(resumed)]) == uncached(resumed) and uncached(resumed[: len(last)]) == uncached(last)
    assert len(list(FolderStore(sandbox.state).sessions.all())) == 2


def test_without_python_requests_go_out_unchanged_and_the_person_is_told_once(installed, server):
    pin = installed.config_dir / "better-compact/installed.mjs"
    pin.write_text(pin.read_text().replace(sys.executable, "/missing/python").replace('"better-compact",', '"gone",'))
    server.script = in_order(*(Reply(calls=[installed.tools.shell(f"echo {n}")]) for n in range(2)))

    run = installed.prompt("Go")

    assert "Done." in run.stdout and len(server.agent_requests) == 3
    assert run.stderr.count("Better Compact:") == 1 and "better-compact doctor" in run.stderr
