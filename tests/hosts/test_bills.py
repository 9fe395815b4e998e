"""With default settings, a long task in a large window costs less than on the bare host. `pytest -s` says how much."""

import json

import pytest

from support.bills import billed
from support.model_server import Reply

pytestmark = pytest.mark.host
STEPS, WINDOW, PROMPT = 100, 1_000_000, "Read-every-part."


def bill_of(host, run):
    task = host.long_task(10**9)
    host.server.script = lambda request: Reply("Done.") if len(task.calls) == STEPS else task(request)
    bill = billed(host.server, run)
    assert (len(task.calls), task.raw_tokens // 100_000) == (STEPS, 4)
    return bill


def assert_cheaper(host, ours, bare):
    print(f"{host.program}: {ours / bare:.3f} of the bare host's bill")
    assert ours <= 0.7 * bare
    assert host.server.refusals == [] and all(request.is_agent for request in host.server.requests[-STEPS:])


@pytest.mark.parametrize("host", ["pi", "omp", "opencode"], indirect=True)
def test_with_the_plugin(host, sandbox):
    host.configure(window=WINDOW)
    bare = bill_of(host, lambda: host.prompt(PROMPT, timeout=600))
    sandbox.ours("install", host.program)

    assert_cheaper(host, bill_of(host, lambda: host.prompt(PROMPT, timeout=600)), bare)


def test_codex_through_the_proxy(codex, sandbox):
    # Codex cuts a window down to the largest that its catalog allows the model.
    catalog = json.loads(codex.run("debug", "models", "--bundled").stdout)
    catalog["models"] = [{**model, "max_context_window": WINDOW} for model in catalog["models"]]
    path = sandbox.write(codex.config_dir / "catalog.json", catalog)
    codex.configure(window=WINDOW, settings=f"model_catalog_json = {json.dumps(str(path))}")

    bare = bill_of(codex, lambda: codex.run("exec", PROMPT, timeout=600))
    ours = bill_of(codex, lambda: sandbox.run("better-compact", "codex", "--run", "exec", PROMPT, timeout=600))

    assert_cheaper(codex, ours, bare)
