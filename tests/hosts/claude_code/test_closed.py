"""The real Claude Code, on sessions that were compacted while it was closed."""

import json
import shlex
import shutil
import uuid

import pytest

from better_compact.core.history import Kind
from support.claude_plugin import calling, is_pruned, rewind_list
from support.closed import SESSION, contents, items, output_of, project_folder, recorded, saved, typed
from support.model_server import Hang, Reply, ToolCall, in_order
from support.sandbox import wait_until

pytestmark = pytest.mark.host
MODES = pytest.mark.parametrize("flags", [(), ("--aggressive",)], ids=["default", "aggressive"])


def folder_of(host):
    return project_folder(host.config_dir, host.sandbox.project)


def resumed(host, path, prompt="Go on", name=None):
    """The first request, which must be neither refused nor a summary."""
    earlier = len(host.server.agent_requests)
    host.run("-p", prompt, "--resume", name or path.stem)
    assert not host.server.refusals and not host.server.summary_requests
    return host.server.agent_requests[earlier]


def assert_it_sends_what_we_read(host, path, prompt="Go on", name=None):
    read = items(path)
    request = resumed(host, path, prompt, name)
    assert [call.raw["id"] for call in request.calls] == [item.part.call_id for item in read if item.result]
    sent = request.text
    expected = (item.body.text for item in read if item.kind in (Kind.PROMPT, Kind.RECORD) or "bc:" in item.body.text)
    assert [text for text in expected if text.strip() not in sent] == []
    return request


def worked(host, *replies, model="claude-sonnet-4-5"):
    """A session of the host's own making: `replies`, and then enough work to push them out of the tail."""
    project, session = host.sandbox.project, str(uuid.uuid4())
    reads = [host.tools.read(host.sandbox.write(project / f"{n}.txt", output_of(f"file{n}"))) for n in range(8)]
    steps = (Reply("Reading", reads[at : at + 2], thinking=f"Next are {at} and {at + 1}") for at in range(0, 8, 2))
    host.configure(model=model).server.script = in_order(*replies, *steps)
    host.prompt("Read everything", "--session-id", session)
    return folder_of(host) / f"{session}.jsonl"


@MODES
def test_its_own_session_resumes_with_bound_thinking_a_title_and_half_a_last_line_and_is_restored(claude_code, flags):
    claude_code.server.anthropic.binds_thinking = True
    path = worked(claude_code, model="claude-opus-5-6")
    title = json.dumps({"type": "custom-title", "customTitle": "my-title", "sessionId": path.stem})
    path.write_text(f"{title}\n{path.read_text()}" + '{"type":"assistant","uuid":"torn","message":{"conte')
    claude_code.sandbox.ours("claude", "--keep-tokens", "8000", *flags)
    sent = assert_it_sends_what_we_read(claude_code, path, "A later turn", name="my-title").text
    assert "file0 line 100" not in sent and "file7 line 100" in sent and "plain-text transcript" in sent
    claude_code.sandbox.ours("restore", path.stem)
    claude_code.server.anthropic.binds_thinking = False
    sent = resumed(claude_code, path).text
    assert "file0 line 100" in sent and "A later turn" in sent and "Archive record" not in sent
    assert typed(path) == ["Read everything", "A later turn", "Go on"]


@pytest.mark.parametrize(("flags", "ends_in_thought"), [((), True), (("--aggressive",), False)])
def test_a_session_that_was_full_resumes_without_the_hosts_own_compaction(claude_code, flags, ends_in_thought):
    recorder = recorded(*(f"task{n}" for n in range(12)), folder=claude_code.sandbox.project)
    recorder.entries[-1]["message"]["usage"] = {"input_tokens": 199_000, "output_tokens": 5}
    if ends_in_thought:
        recorder.prompt("One more thing")
        recorder.reply(thinking="Cut off here")
    path = saved(recorder, folder_of(claude_code))
    claude_code.sandbox.env["DISABLE_AUTO_COMPACT"] = "1"
    assert "too long" in claude_code.run("-p", "Go on", "--resume", SESSION, check=False).stdout
    claude_code.sandbox.ours("claude", *flags)
    del claude_code.sandbox.env["DISABLE_AUTO_COMPACT"]
    assert resumed(claude_code, path).tokens < 80_000


def test_a_session_that_stays_large_is_reopened_on_the_long_context_model(claude_code):
    recorder = recorded("one", folder=claude_code.sandbox.project, model="claude-opus-4-6")
    for step in range(100):
        recorder.reply(output_of(f"talk{step}"))
    saved(recorder, folder_of(claude_code))
    claude_code.configure(window=1_000_000)
    del claude_code.sandbox.env["CLAUDE_CODE_AUTO_COMPACT_WINDOW"]
    _, *arguments = shlex.split(claude_code.sandbox.ours("claude").stdout.partition("To carry on: ")[2])
    claude_code.run("-p", "Go on", *arguments)
    (request,) = claude_code.server.agent_requests
    assert request.tokens > 200_000 and not claude_code.server.summary_requests
    assert request.body["model"] == "claude-opus-4-6" and "context-1m" in request.headers["anthropic-beta"]


def test_the_model_is_not_told_that_its_view_of_a_pruned_file_is_current(claude_code):
    path = worked(claude_code)
    claude_code.sandbox.ours("claude", "--keep-tokens", "8000")
    pruned, whole = (str(claude_code.sandbox.project / name) for name in ("0.txt", "7.txt"))
    edit = {"old_string": "line 7 ", "new_string": "line seven "}
    claude_code.server.script = in_order(*(calling("Edit", file_path=each, **edit) for each in (pruned, whole)))
    resumed(claude_code, path)
    assert ["current" in result.text for result in claude_code.server.agent_requests[-1].results[-2:]] == [False, True]


def test_the_hosts_summary_and_a_mentioned_file_stay_in_what_it_sends(claude_code, server, sandbox):
    path = worked(claude_code)
    claude_code.prompt("/compact", resume=True)
    (summary,) = contents(path, Kind.RECORD)
    server.requests.clear()
    sandbox.write(sandbox.project / "notes.txt", output_of("note"))
    server.script = in_order(*(Reply(calls=[claude_code.tools.shell(f"seq {n}")]) for n in (3000, 9)))
    assert "note line 100" in resumed(claude_code, path, "Look at @notes.txt").text
    original = path.read_bytes()
    for flags in ((), ("--aggressive",)):
        path.write_bytes(original)
        shutil.rmtree(sandbox.state, ignore_errors=True)
        assert json.loads(sandbox.ours("claude", "--keep-tokens", "0", "--json", *flags).stdout)["compacted"]
        sent = assert_it_sends_what_we_read(claude_code, path).text
        assert summary.strip() in sent and "note line 100" in sent and "\n1500\n" not in sent


def test_a_running_session_is_refused_until_it_is_killed(claude_code):
    path = saved(recorded("one", folder=claude_code.sandbox.project), folder_of(claude_code))
    claude_code.server.script = in_order(Hang())
    process = claude_code.sandbox.start(claude_code.executable, "-p", "Wait", "--resume", path.stem)
    wait_until(lambda: claude_code.server.requests)
    assert f"is open (pid {process.pid})" in claude_code.sandbox.ours("claude", check=False).stderr
    process.kill()
    process.wait()
    assert list(claude_code.config_dir.glob("sessions/*.json"))
    assert "To undo" in claude_code.sandbox.ours("claude", "--keep-tokens", "3000").stdout


@MODES
@pytest.mark.essential
def test_resume_reopens_it_in_the_terminal_where_rewind_still_has_the_code(claude_code, flags):
    claude_code.sandbox.env["CLAUDE_CODE_ENABLE_SDK_FILE_CHECKPOINTING"] = "1"
    new = claude_code.sandbox.project / "new.txt"
    # It is large, so that its step is folded with no flag too.
    worked(claude_code, Reply(calls=[ToolCall("Write", {"file_path": str(new), "content": "written " * 900})]))
    terminal = claude_code.sandbox.terminal("better-compact", "claude", "--resume", "--keep-tokens", "3000", *flags)
    assert "Read everything" in terminal.wait_for(claude_code.ready_text)
    claude_code.server.script = in_order(Reply("Carried on"))
    terminal.submit("Go on")
    terminal.wait_for("Carried on")
    sent = claude_code.server.agent_requests[-1].text
    assert (
        "Read everything" in sent
        and is_pruned(claude_code.server.agent_requests[-1])
        and not claude_code.server.refusals
    )
    assert not any(call.name == "Write" for call in claude_code.server.agent_requests[-1].calls)
    assert rewind_list(terminal) == [("Read everything", "new.txt +1"), ("Go on", "No code changes")]
    terminal.press("Up", "Up", "Enter")
    terminal.wait_for("Restore code and conversation")
    terminal.press("Enter")
    wait_until(lambda: not new.exists(), 60, terminal.capture)
