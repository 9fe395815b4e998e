import pytest

from support.model_server import NOTE, Hang, Reply, in_order
from support.notes import assert_handed_over, failures
from support.pi_family import TASK, Rpc, add_extension, install, is_pruned
from support.sandbox import wait_until

pytestmark = pytest.mark.host
both = pytest.mark.parametrize("host", ["pi", "omp"], indirect=True)

_MASKING = """
export default (api) => api.on("context", ({ messages }) => ({
  messages: JSON.parse(JSON.stringify(messages).replaceAll("hunter2", "MASKED")),
}));
"""
_INITIATORS = """
import { appendFileSync } from "node:fs";
export default (api) => api.on("context", ({ messages }) => {
  const last = messages.at(-1);
  if (JSON.stringify(last).includes("[Hand-over request")) appendFileSync("initiators", `${last.attribution}\\n`);
});
"""
"""Oh My Pi tells Copilot who started a request by this field."""


@both
def test_note_and_each_failure(host, server, sandbox):
    server.anthropic.binds_thinking = True
    install(host.configure(window=70_000, model_fields={"id": "claude-opus-5-5"}, settings=_choosing(host)))
    add_extension(host, "a-masking", _MASKING)
    add_extension(host, "initiators", _INITIATORS)
    rpc, task = Rpc(host), host.long_task(75_000, step_tokens=6_000)

    def work():
        task.tokens += 18_000
        rpc.prompt("More.")

    rpc.prompt(f"{TASK} The password is hunter2.")

    assert_handed_over(server)
    if host.program == "omp":
        assert set((sandbox.project / "initiators").read_text().split()) == {"agent"}
    shown, gone, *_ = (each for each in rpc.ui("setWidget") if each["widgetKey"] == "better-compact-note")
    assert "writing its hand-over note" in shown["widgetLines"][0] and not gone.get("widgetLines")

    rpc.command("/better-compact-pause")
    for words, server.note in failures(host.tools.shell("touch ran")).items():
        work()
        asked, told = len(server.note_requests), len(rpc.notices)
        rpc.request("prompt", message="/better-compact")
        rpc.wait(lambda: any(each.startswith("Compacted") for each in rpc.notices[told:]))  # noqa: B023
        assert words in rpc.command("/better-compact-show").partition("no hand-over note of its own")[2]
        assert len(server.note_requests) == asked + 1
    assert not (sandbox.project / "ran").exists()

    # A cut that is asked for during a run is made before its next request, and stopping the run ends the note.
    work()
    server.note, asked = Hang(), len(server.note_requests)
    server.script = in_order(lambda _: rpc.command("/better-compact") and Reply(calls=[host.tools.shell("true")]))
    rpc.request("prompt", message="Once more.")
    rpc.wait(lambda: len(server.note_requests) > asked)
    rpc.request("abort")
    wait_until(lambda: server.note_requests[-1].hung_up)
    rpc.prompt("Go on.")

    assert "it was cancelled" in rpc.command("/better-compact-show")
    assert len(server.note_requests) == asked + 1
    assert server.agent_requests[-1].tokens < server.note_requests[-1].tokens - 10_000
    assert server.agent_requests[-1].text.count(NOTE) == 1
    assert not any(b"hunter2" in request.raw for request in server.requests)

    sandbox.write(host.config_dir / "better-compact.json", {"handover": False})
    server.script = task
    work()
    assert "Compacted" in rpc.command("/better-compact") and len(server.note_requests) == asked + 1
    assert "No hand-over notes: the handover setting is off" in rpc.command("/better-compact-report")
    rpc.close()
    stored = host.session_files()[-1].read_text()
    assert "[Hand-over request" not in stored and "touch ran" not in stored
    assert (server.refusals, rpc.of("extension_error")) == ([], [])


def test_on_copilot_only_the_prompt_counts_as_the_persons_request(pi, server, sandbox):
    models = install(pi.configure(window=24_000, api="openai-completions")).config_dir / "models.json"
    sandbox.write(models, models.read_text().replace('"fake"', '"github-copilot"'))
    pi.long_task(54_000, step_tokens=5_000)

    assert "Done." in pi.prompt(TASK, "--model", "github-copilot/scripted").stdout

    assert_handed_over(server)
    assert is_pruned(server.agent_requests[-1]) and TASK in server.agent_requests[-1].text
    assert server.summary_requests == []
    first, *later = (request.headers.get("x-initiator") for request in server.requests)
    assert (first, set(later)) == ("user", {"agent"})


def _choosing(host):
    model = "claude-opus-5-5"
    return {"defaultModel": model} if host.program == "pi" else {"modelRoles": {"default": f"fake/{model}"}}
