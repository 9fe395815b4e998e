import pytest

from support.model_server import Reply, in_order, prefix_changes

pytestmark = pytest.mark.host


def test_host_runs_a_tool_call_and_resumes(host, server):
    server.anthropic.binds_thinking = True
    call = host.tools.shell("echo $((6000 * 7))")
    server.script = in_order(Reply("Working.", [call], "I need the shell."), Reply("First answer."))

    assert "First answer." in host.prompt("Multiply").stdout
    assert "Done." in host.prompt("Again", resume=True).stdout

    assert server.refusals == []
    _, after_call, resumed = server.agent_requests
    assert "42000" in after_call.results[0].text
    assert [block.text for block in after_call.of_kind("thinking")] == ["I need the shell."]
    assert after_call.usage.cache_read > 0
    assert "First answer." in resumed.text
    assert prefix_changes(server.agent_requests) == []


def test_long_task_makes_the_host_ask_for_its_own_summary(host, server):
    # Oh My Pi's first choices make no model call.
    options = {"settings": {"compaction": {"methodOrder": ["soft"]}}} if host.program == "omp" else {}
    host.configure(window=70_000, **options)
    task = host.long_task(85_000, step_tokens=6_000)

    assert "Done." in host.prompt("Read every part").stdout

    assert server.summary_requests
    assert prefix_changes(server.agent_requests)
    assert all(any(fact in request.text for request in server.requests) for fact in task.facts[:4])
    assert {refusal.rule for refusal in server.refusals} <= {"too_long"}


def test_terminal_ui_answers_a_prompt(host, server):
    server.script = in_order(Reply(calls=[host.tools.shell("echo $((6000 * 7))")]), Reply("Seen in the terminal."))
    terminal = host.terminal()

    terminal.submit("Hello there")

    terminal.wait_for("Seen in the terminal.")
    asked, after_call = server.agent_requests
    assert "Hello there" in asked.text
    assert "42000" in after_call.results[0].text


@pytest.mark.parametrize(
    ("api", "protocol"), [("openai-completions", "openai-chat"), ("openai-responses", "openai-responses")]
)
def test_real_client_reads_the_openai_streams(pi, server, api, protocol):
    pi.configure(api=api)
    server.script = in_order(Reply("Working.", [pi.tools.shell("echo $((6000 * 7))")], "I need the shell."))

    assert "Done." in pi.prompt("Multiply").stdout

    assert server.refusals == []
    assert server.requests[-1].protocol == protocol
    assert "42000" in server.requests[-1].results[0].text
