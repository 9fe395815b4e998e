"""A session that grew past its window under plans opens on the real host alone, and its archive goes after it.

OpenCode and Hermes are tested in their own folders, which have such a session at hand.
"""

import pytest

from support.hosts import Codex, Omp, Pi
from support.model_server import in_order
from support.pi_family import entries

pytestmark = pytest.mark.host
TASK, WINDOW = "Read every part, and never rename parse_row.", 40_000
OUTGROWN = 55_000


def goes_on(host, task):
    asked, host.server.script = len(host.server.requests), in_order()
    host.prompt("And now?", resume=True)
    (request,) = host.server.requests[asked:]
    assert host.server.refusals == [] and request.tokens < WINDOW * 0.7
    assert TASK in request.text and task.facts[0] not in request.text and request.user_texts[-1].count("And now?") == 1
    assert task.facts[0] in host.sandbox.ours("search", task.facts[0]).stdout


def test_uninstall_compacts_it_once(sandbox, server):
    pi = Pi(sandbox, server).configure(window=WINDOW)
    sandbox.ours("install", "pi")
    task = pi.long_task(OUTGROWN, step_tokens=6_000)
    pi.prompt(TASK)

    assert "It is compacted now" in sandbox.ours("uninstall", "pi").stdout
    assert "outgrown" not in sandbox.ours("uninstall", "pi").stdout
    sandbox.ours("restore", "--all")

    goes_on(pi, task)


def test_oh_my_pi_has_stored_the_cuts(sandbox, server):
    omp = Omp(sandbox, server).configure(window=WINDOW)
    sandbox.ours("install", "omp")
    task = omp.long_task(OUTGROWN, step_tokens=6_000)
    omp.prompt(TASK)
    sandbox.ours("uninstall", "omp")
    stored = entries(omp, "compaction")[-1]["summary"]

    goes_on(omp, task)
    assert stored in server.agent_requests[-1].text


def test_codex_resumes_without_the_proxy(sandbox, server):
    codex = Codex(sandbox, server).configure(window=WINDOW)
    task = codex.long_task(OUTGROWN, step_tokens=6_000)

    assert "It is compacted now" in sandbox.run("better-compact", "codex", "--run", "exec", TASK).stderr

    goes_on(codex, task)
