"""The real Claude Code, on sessions that were compacted while it was closed."""

import json
import shlex
import shutil
import uuid
from collections import Counter

import pytest

from better_compact.core.history import Kind
from better_compact.files.reading import read_session
from support import corpus
from support.claude_plugin import is_pruned, rewind_list
from support.closed import SESSION, contents, items, output_of, project_folder, recorded, saved, typed
from support.model_server import Hang, Reply, ToolCall, in_order
from support.sandbox import wait_until

pytestmark = pytest.mark.host
MODES = pytest.mark.parametrize("flags", [(), ("--aggressive",)], ids=["default", "aggressive"])


def folder_of(host):
    return project_folder(host.config_dir, host.sandbox.project)


def adopted(host, name):
    """A recorded session, as one of the host's own."""
    host.configure(window=1_000_000, model="claude-opus-4-6[1m]")
    path = corpus.unpack(name, host.sandbox.root)
    folder_of(host).mkdir(parents=True, exist_ok=True)
    return path.rename(folder_of(host) / f"{read_session(path).session}.jsonl")


def resumed(host, path, prompt="Go on"):
    """The first request, which must be neither refused nor a summary."""
    earlier = len(host.server.agent_requests)
    host.run("-p", prompt, "--resume", path.stem)
    assert not host.server.refusals and not host.server.summary_requests
    return host.server.agent_requests[earlier]


def assert_it_sends_what_we_read(host, path, prompt="Go on"):
    read = items(path)
    request = resumed(host, path, prompt)
    assert [call.raw["id"] for call in request.calls] == [item.part.call_id for item in read if item.result]
    sent = request.text
    expected = (item.body.text for item in read if item.kind in (Kind.PROMPT, Kind.RECORD) or "bc:" in item.body.text)
    assert [text for text in expected if text.strip() not in sent] == []
    return request


def message_tokens(request):
    fixed = len(request.body["tools"]) + sum(
        "x-anthropic-billing" not in part["text"] for part in request.body["system"]
    )
    return sum(block.tokens for block in request.blocks[fixed:])


def worked(host, *replies, model="claude-sonnet-4-5"):
    """A session of the host's own making: `replies`, and then enough work to push them out of the tail."""
    project, session = host.sandbox.project, str(uuid.uuid4())
    reads = [host.tools.read(host.sandbox.write(project / f"{n}.txt", output_of(f"file{n}"))) for n in range(8)]
    steps = (Reply("Reading", reads[at : at + 2], thinking=f"Next are {at} and {at + 1}") for at in range(0, 8, 2))
    host.configure(model=model).server.script = in_order(*replies, *steps)
    host.prompt("Read everything", "--session-id", session)
    return folder_of(host) / f"{session}.jsonl"


def resumed_twice_over(host, path, flags):
    """The first request after the first compaction."""
    prompts, requests = typed(path), []
    for prompt in ("First follow-up", "Second follow-up"):
        host.sandbox.ours("claude", *flags)
        requests.append(assert_it_sends_what_we_read(host, path, prompt))
        prompts.append(prompt)
        sent = requests[-1].text
        assert [text for text in prompts if text.strip() not in sent] == []
    return requests[0]


def test_recorded_sessions_resume_twice_over_and_what_is_left_of_the_large_ones(claude_code):
    """The default keeps every call whole, so the agent's edits and scripts stay. Only folding takes those."""
    names = [name for name in corpus.names("claude-code/*") if isinstance(name, str)] or pytest.skip("no corpus")
    sent = Counter()
    for path in (adopted(claude_code, name) for name in names):
        original = path.read_bytes()
        tokens = {"before": message_tokens(resumed(claude_code, path)) if len(original) > 1_000_000 else 0}
        for mode, flags in (("default", ()), ("aggressive", ("--aggressive",))):
            path.write_bytes(original)
            shutil.rmtree(claude_code.sandbox.state, ignore_errors=True)
            tokens[mode] = message_tokens(resumed_twice_over(claude_code, path, flags))
        sent.update(tokens if tokens["before"] > 100_000 else {})
        claude_code.server.requests.clear()
        path.unlink()
    print({mode: round(tokens / sent["before"], 3) for mode, tokens in sent.items()})
    assert sent["aggressive"] <= sent["before"] / 3 and sent["default"] <= sent["before"] * 2 / 3


@MODES
def test_its_own_session_resumes_with_bound_thinking_and_is_restored(claude_code, flags):
    claude_code.server.anthropic.binds_thinking = True
    path = worked(claude_code, model="claude-opus-5-6")
    claude_code.sandbox.ours("claude", "--keep-tokens", "8000", *flags)
    sent = assert_it_sends_what_we_read(claude_code, path, "A later turn").text
    assert "file0 line 100" not in sent and "file7 line 100" in sent and "plain-text transcript" in sent
    claude_code.sandbox.ours("restore", path.stem)
    claude_code.server.anthropic.binds_thinking = False
    sent = resumed(claude_code, path).text
    assert "file0 line 100" in sent and "A later turn" in sent and "Archive record" not in sent


@MODES
@pytest.mark.parametrize("ends_in_thought", [False, True])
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


@MODES
def test_half_a_last_line_and_settings_before_the_boundary(claude_code, flags):
    recorder = recorded("one", "two", "three", folder=claude_code.sandbox.project)
    settings = {"type": "custom-title", "customTitle": "my-title", "sessionId": SESSION}
    recorder.entries.insert(0, settings)
    path = saved(recorder, folder_of(claude_code))
    path.write_bytes(recorder.data() + b'{"type":"assistant","uuid":"torn","message":{"conte')
    claude_code.sandbox.ours("claude", *flags)
    claude_code.run("-p", "Go on", "--resume", "my-title")
    (request,) = claude_code.server.agent_requests
    assert "Please do one" in request.text and "one-0 line 100" not in request.text and not request.refusal
    claude_code.sandbox.ours("restore", SESSION)
    assert "one-0 line 100" in resumed(claude_code, path, "Again").text and typed(path)[-2:] == ["Go on", "Again"]


@pytest.mark.parametrize("is_compacted", [False, True])
def test_the_model_is_not_told_that_its_view_of_a_pruned_file_is_current(claude_code, is_compacted):
    path = worked(claude_code)
    if is_compacted:
        claude_code.sandbox.ours("claude", "--keep-tokens", "3000")
    edit = {
        "file_path": str(claude_code.sandbox.project / "0.txt"),
        "old_string": "line 7 ",
        "new_string": "line seven ",
    }
    claude_code.server.script = in_order(Reply(calls=[ToolCall("Edit", edit)]))
    resumed(claude_code, path)
    assert ("current" in claude_code.server.agent_requests[-1].results[-1].text) != is_compacted


def test_a_mentioned_file_stays_in_what_it_sends(claude_code):
    claude_code.sandbox.write(claude_code.sandbox.project / "notes.txt", output_of("note"))
    claude_code.prompt("Look at @notes.txt")
    claude_code.server.script = in_order(*(Reply(calls=[claude_code.tools.shell(f"seq {n}")]) for n in (3000, 9)))
    claude_code.prompt("Count", resume=True)
    (path,) = claude_code.session_files()
    assert "note line 100" in claude_code.server.agent_requests[-1].text
    claude_code.sandbox.ours("claude", "--keep-tokens", "0")
    sent = assert_it_sends_what_we_read(claude_code, path).text
    assert "note line 100" in sent and "Look at @notes.txt" in sent and "\n1500\n" not in sent


@MODES
def test_after_its_own_compaction_the_summary_stays(claude_code, flags):
    path = worked(claude_code)
    claude_code.prompt("/compact", resume=True)
    (summary,) = contents(path, Kind.RECORD)
    claude_code.server.requests.clear()
    claude_code.server.script = in_order(Reply(calls=[claude_code.tools.shell("seq 3000")]))
    resumed(claude_code, path)
    assert json.loads(claude_code.sandbox.ours("claude", "--keep-tokens", "0", "--json", *flags).stdout)["compacted"]
    assert summary.strip() in assert_it_sends_what_we_read(claude_code, path).text


def test_a_running_session_is_refused_until_it_is_killed(claude_code):
    path = worked(claude_code)
    earlier = len(claude_code.server.requests)
    claude_code.server.script = in_order(Hang())
    process = claude_code.sandbox.start(claude_code.executable, "-p", "Wait", "--resume", path.stem)
    wait_until(lambda: len(claude_code.server.requests) > earlier)
    assert f"is open (pid {process.pid})" in claude_code.sandbox.ours("claude", check=False).stderr
    process.kill()
    process.wait()
    assert list(claude_code.config_dir.glob("sessions/*.json"))
    assert "To undo" in claude_code.sandbox.ours("claude", "--keep-tokens", "3000").stdout


@MODES
def test_resume_reopens_it_in_the_terminal_where_rewind_still_has_the_code(claude_code, flags):
    claude_code.sandbox.env["CLAUDE_CODE_ENABLE_SDK_FILE_CHECKPOINTING"] = "1"
    new = claude_code.sandbox.project / "new.txt"
    worked(claude_code, Reply(calls=[ToolCall("Write", {"file_path": str(new), "content": "written\n"})]))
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
    assert rewind_list(terminal) == [("Read everything", "new.txt +1"), ("Go on", "No code changes")]
    terminal.press("Up", "Up", "Enter")
    terminal.wait_for("Restore code and conversation")
    terminal.press("Enter")
    wait_until(lambda: not new.exists(), 60, terminal.capture)
