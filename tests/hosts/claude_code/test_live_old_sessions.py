"""The real Claude Code with the plugin, on sessions that earlier versions wrote."""

import json

import pytest

from better_compact.core.history import Kind
from better_compact.files.reading import read_session
from better_compact.store.folder import FolderStore
from support import corpus
from support.claude_plugin import LIGHT, Running, install, is_pruned, next_request, use_settings, work
from support.closed import contents, items, project_folder, typed

pytestmark = pytest.mark.host
PLAN = {"planFilePath": "/plans/one.md", "planExists": True}


def test_a_mode_that_has_ended_does_not_come_back_and_lines_about_hooks_do_not_crash_the_host(claude_code, server):
    host = install(claude_code, LIGHT)
    work(host, 70_000)
    path = host.session_files()[-1]
    entries = [json.loads(line) for line in path.read_text().splitlines()]
    reminders = [each for each in entries if each.get("attachment", {}).get("type") == "total_tokens_reminder"]
    entering, leaving, hook = reminders[1], reminders[3], reminders[-1]
    for entry in (entering, leaving, hook):
        del entry["rendered"], entry["attachment"]
    entering["attachment"] = {"type": "plan_mode", "reminderType": "full", "isSubAgent": False, **PLAN}
    leaving["attachment"] = {"type": "plan_mode_exit", **PLAN}
    hook |= {"type": "system", "content": "Running PostToolUse:Edit...", "isMeta": False, "level": "info"}
    path.write_text("".join(json.dumps(entry) + "\n" for entry in entries))

    running = Running(host, "--continue")
    running.say("/compact")
    request = running.say("And now?")
    assert is_pruned(request) and not server.refusals
    assert "Plan mode is active" not in request.text


@pytest.mark.parametrize("name", corpus.names("claude-code/*")[::4])
def test_a_recorded_session_loses_nothing_and_resumes_the_same(claude_code, server, sandbox, name):
    host = install(claude_code, window=1_000_000, model="claude-opus-4-6[1m]")
    use_settings(host, automatic=False)
    path, folder = corpus.unpack(name, sandbox.root), project_folder(host.config_dir, sandbox.project)
    folder.mkdir(parents=True)
    path = path.rename(folder / f"{read_session(path).session}.jsonl")
    prompts, calls = typed(path), [item for item in items(path) if item.kind is Kind.CALL]

    running = Running(host, "--resume", path.stem)
    before = running.say("One.")
    running.say("/compact")
    after = running.say("Two.")
    running.close()
    # The host words some tools differently in print mode.
    live, resumed = (
        [each.identity for each in sent.blocks if each.kind != "tool"] for sent in (after, next_request(host))
    )
    assert after.tokens < before.tokens and resumed[: len(live)] == live
    assert [prompt for prompt in prompts if prompt.strip() not in after.text] == []
    in_view, archive = set(contents(path)), FolderStore(sandbox.state).archive
    assert all(call.content in in_view or archive.text(call.ref) == call.content for call in calls)
    assert not server.refusals and not server.summary_requests
