import json
import re
import sqlite3
from contextlib import closing

import pytest

from better_compact.files.reading import read_session
from better_compact.hosts.codex.locks import writer_lock
from support import corpus
from support.model_server import Hang, Reply, ToolCall, Usage, in_order, prefix_changes
from support.proxy import reachable_from
from support.rollouts import Rollout
from support.sandbox import NO_HOSTS, wait_until
from support.steps import log

pytestmark = pytest.mark.host


def compact(codex, *arguments, **options):
    return codex.sandbox.ours("codex", "--keep-tokens", "3000", *arguments, **options)


def work(codex, tokens=35_000):
    task = codex.long_task(tokens, step_tokens=4_500)
    codex.prompt("Read every part. Ask before you edit.")
    codex.server.script = in_order()
    (rollout,) = codex.session_files()
    return task, rollout, read_session(rollout).session


def sent_on(codex, verb, session):
    codex.run("exec", verb, session, f"Now {verb}.")
    return codex.server.agent_requests[-1]


@pytest.mark.essential
def test_resumes_forks_and_restores_a_compacted_session(codex, server):
    task, rollout, session = work(codex)
    full = server.agent_requests[-1]
    sent_on(codex, "fork", session)
    early_fork = read_session(codex.session_files()[-1]).session
    before = rollout.read_bytes()

    report = json.loads(compact(codex, session, "--json").stdout)

    assert rollout.read_bytes().startswith(before)
    resumed = sent_on(codex, "resume", session)
    assert resumed.tokens < full.tokens * 0.6
    assert resumed.tokens == pytest.approx(report["tokens_after"], rel=0.1)
    assert "Read every part. Ask before you edit." in resumed.user_texts
    assert resumed.text.count("<environment_context>") == full.text.count("<environment_context>")
    assert task.facts[0] not in resumed.text
    assert all(fact in reachable_from(resumed.text, codex.sandbox.state) for fact in task.facts)
    assert prefix_changes([resumed, sent_on(codex, "resume", session)]) == []
    forked = sent_on(codex, "fork", session)
    late_fork = read_session(codex.session_files()[-1]).session
    assert prefix_changes([resumed, forked]) == []
    assert prefix_changes([full, sent_on(codex, "resume", early_fork)]) == []

    codex.sandbox.ours("restore", session)

    restored = sent_on(codex, "resume", session)
    assert prefix_changes([full, restored]) == []
    assert restored.user_texts.count("Now resume.") == 3
    assert "Archive record" not in restored.text
    assert prefix_changes([forked, sent_on(codex, "resume", late_fork)]) == []
    assert server.refusals == server.summary_requests == []
    with closing(sqlite3.connect(codex.config_dir / "thread_history_1.sqlite")) as index:
        query = "SELECT rollout_byte_offset FROM thread_turns WHERE thread_id = ?"
        offsets = [offset for (offset,) in index.execute(query, [session])]
    assert [b'"task_started"' in rollout.read_bytes()[at:].partition(b"\n")[0] for at in offsets] == [True] * 4


def test_fork_is_compacted_without_touching_its_parent_and_again_later(codex, server):
    task, parent, session = work(codex, 25_000)
    sent_on(codex, "fork", session)
    fork, before = read_session(codex.session_files()[-1]).session, parent.read_bytes()

    compact(codex)
    once = sent_on(codex, "resume", fork)
    compact(codex, "--aggressive", "--keep-tokens", "0")
    twice = sent_on(codex, "resume", fork)

    assert parent.read_bytes() == before
    assert task.facts[0] not in once.text
    assert twice.tokens < once.tokens
    assert twice.text.count("[Archive record from Better Compact") == 1
    assert all(fact in reachable_from(twice.text, codex.sandbox.state) for fact in task.facts)
    assert server.refusals == []


def test_full_session_with_a_torn_last_line_is_not_summarized_on_resuming(codex, server):
    codex.configure(window=60_000)
    _, rollout, session = work(codex, 44_000)
    server.script = in_order(Reply("Nearly full.", usage=Usage(56_000)))
    sent_on(codex, "resume", session)
    with rollout.open("ab") as file:
        file.write(b'{"timestamp":"2026-01-01T00:00:00.000Z","ordinal":9')

    compact(codex)

    assert "Archive record" in sent_on(codex, "resume", session).text
    assert "Archive record" in sent_on(codex, "fork", session).text
    assert server.refusals == server.summary_requests == []


def test_code_mode_session_keeps_its_tools_and_supersedes_a_repeated_read(codex, server):
    codex.configure(model="gpt-6-sol")
    names = ["a.txt", "b.txt", "c.txt", "d.txt", "a.txt"]
    for seed, name in enumerate(names[:4]):
        codex.sandbox.write(codex.sandbox.project / name, log(seed, 300))
    script = 'const r = await tools.exec_command({{cmd: "cat {}", login: false}});\ntext(r.output);'
    server.script = in_order(
        *(Reply(calls=[ToolCall("exec", script.format(name))], thinking="Next.") for name in names)
    )
    codex.prompt("Read them all.")
    full = server.agent_requests[-1]

    report = json.loads(compact(codex, "--json").stdout)

    codex.prompt("Again.", resume=True)
    resumed = server.agent_requests[-1]
    assert report["stages"]["superseded reads"] > 3_000
    assert resumed.tokens < full.tokens - 9_000
    assert resumed.tool_names == full.tool_names != []
    assert [block.text for block in resumed.blocks if block.role == "developer"] == [
        block.text for block in full.blocks if block.role == "developer"
    ]
    assert server.refusals == []


def test_neither_side_writes_while_the_other_holds_the_lock(codex, server):
    _, rollout, session = work(codex, 15_000)
    with writer_lock(codex.config_dir, session):
        assert codex.run("exec", "resume", session, "Locked out.", check=False).returncode != 0
    server.script = in_order(Hang())
    codex.sandbox.start(codex.executable, "exec", "resume", session, "Hold on.")
    wait_until(lambda: isinstance(server.requests[-1].answer, Hang), 90)

    refused = compact(codex, check=False)

    assert "is open in Codex" in refused.stderr
    assert b'"compacted"' not in rollout.read_bytes()
    assert "Dry run" in compact(codex, "--dry-run").stdout


def test_resume_opens_the_terminal_and_the_model_recalls_over_mcp(codex, server):
    codex.sandbox.env["BETTER_COMPACT_HOME"] = str(codex.sandbox.root / "elsewhere")
    # Codex does not otherwise wait for a server that is slow to start.
    codex.configure(settings="mcp_optional_startup_grace_ms = 60000")
    codex.sandbox.ours("install", "codex")
    task, _, _ = work(codex, 20_000)

    def recall(request):
        ref = re.search(r"bc:\d+", request.results[0].text)[0]
        namespace = re.search(r"mcp__\w+", next(text for text in request.user_texts if "Archive record" in text))[0]
        return Reply(calls=[ToolCall("recall", {"ref": ref}, namespace=namespace)])

    server.script = in_order(recall, Reply("Recalled it."))
    terminal = codex.sandbox.terminal("better-compact", "codex", "--keep-tokens", "3000", "--resume")
    terminal.wait_for(codex.ready_text)
    terminal.submit("What was the first checksum?")

    terminal.wait_for("Recalled it.")
    assert task.facts[0] in server.agent_requests[-1].results[-1].text
    assert "reaches Python" in codex.sandbox.ours("doctor", env=NO_HOSTS, check=False).stdout


def test_long_outputs_stay_as_codex_cuts_them(codex, server):
    _, rollout, session = work(codex, 20_000)
    lines = [json.loads(line) for line in rollout.read_text().splitlines()]
    outputs = [line["payload"] for line in lines if line["payload"].get("type") == "function_call_output"]
    outputs[0]["output"] = "数据 and more\n" * 9_000
    outputs[1]["output"] = [{"type": "input_text", "text": log(seed, 1_000)} for seed in range(4)]
    rollout.write_text("".join(json.dumps(line) + "\n" for line in lines))
    cut_by_codex = sent_on(codex, "resume", session)

    compact(codex)
    codex.sandbox.ours("restore", session)

    assert cut_by_codex.text.count("tokens truncated") == 2
    assert prefix_changes([cut_by_codex, sent_on(codex, "resume", session)]) == []


def test_turn_that_an_older_release_rolled_back_stays_gone(codex, server):
    rollout = Rollout(paginated=False, cwd=codex.sandbox.project).prompt("Kept.").work(12).prompt("Regretted.").work(2)
    rollout.event("thread_rolled_back", num_turns=1).prompt("Instead.").work(2).write(codex.config_dir)
    before = sent_on(codex, "resume", rollout.id)

    compact(codex)

    after = sent_on(codex, "resume", rollout.id)
    assert [call.call_id for call in after.calls] == [call.call_id for call in before.calls]
    assert [text in after.user_texts for text in ("Kept.", "Regretted.", "Instead.")] == [True, False, True]
    assert after.tokens < before.tokens - 5_000


@pytest.mark.parametrize("name", corpus.names("codex/*")[:1])
def test_older_rollout_resumes_with_the_history_that_we_wrote(codex, server, name):
    unpacked = corpus.unpack(name, codex.config_dir / "sessions/2026/01/01")
    session = read_session(unpacked).session
    # Leaving a model of code mode makes Codex summarize, and one that it has forgotten makes it cut outputs shorter.
    codex.configure(window=1_000_000, model=max(read_session(unpacked).model, "gpt-5.5"))
    rollout = unpacked.rename(unpacked.with_name(f"rollout-2026-01-01T00-00-00-{session}.jsonl"))
    # Codex resumes a session only with the provider that began it.
    rollout.write_bytes(re.sub(rb'("model_provider(?:_id)?": ?)"openai"', rb'\1"fake"', rollout.read_bytes()))
    full = sent_on(codex, "resume", session)
    assert [call.call_id for call in full.calls] == call_ids(rollout)

    compact(codex, session, "--aggressive")

    resumed = sent_on(codex, "resume", session)
    assert [call.call_id for call in resumed.calls] == call_ids(rollout)
    assert resumed.tokens < full.tokens / 2
    codex.sandbox.ours("restore", session)
    assert prefix_changes([full, sent_on(codex, "resume", session)]) == []
    assert server.refusals == []


def call_ids(rollout):
    items = [line["payload"] for line in read_session(rollout).messages]
    return [item["call_id"] for item in items if item["type"] in ("function_call", "custom_tool_call")]
