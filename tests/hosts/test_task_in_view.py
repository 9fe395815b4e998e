"""With default settings, a real host runs a task that was given in a file through several cuts, and still has it."""

import base64
import re

import pytest

from better_compact.core.markup import NOTICE_OPENING
from support.claude_plugin import IMAGE, PICTURE, STREAMING, install, message, text, then
from support.model_server import Reply, prefix_changes

pytestmark = pytest.mark.host
RULES = [f"Rule {n}: rows of kind {n} are written with a header of their own." for n in range(40)]


def assert_in_view_after_cuts(server, task):
    requests = server.agent_requests
    assert len(prefix_changes(requests)) >= 2 and server.refusals == []
    assert NOTICE_OPENING in requests[-1].text and task.facts[0] not in requests[-1].text
    assert [requests[-1].text.count(rule) for rule in RULES] == [1] * len(RULES)


def reading_the_spec(host, tokens):
    spec = host.sandbox.write(host.sandbox.project / "SPEC.md", "\n".join(RULES))
    return then(host, [Reply(calls=[host.tools.read(spec)])], tokens)


@pytest.mark.essential
def test_pi(pi, server, sandbox):
    pi.configure(window=64_000)
    sandbox.ours("install", "pi")
    task = reading_the_spec(pi, 110_000)
    pi.prompt("Implement SPEC.md.")
    assert_in_view_after_cuts(server, task)


@pytest.mark.essential
def test_claude_code_which_also_names_a_picture_that_it_cannot_carry(claude_code, server, sandbox):
    host = install(claude_code, window=100_000)
    host.run(*STREAMING, stdin=message(IMAGE, text("This is the mock-up.")))
    task = reading_the_spec(host, 150_000)
    host.prompt("Implement SPEC.md.", resume=True)
    assert_in_view_after_cuts(server, task)
    ref = re.search(r"an attachment of the user's.*\n\[image/png (bc:\d+)\]", server.agent_requests[-1].text)[1]
    host.prompt(f"/better-compact:pin {ref}", resume=True)
    host.prompt("Does it match?", resume=True)
    assert f"The user pinned {ref}. Recall it before you go on" in server.agent_requests[-1].text
    sandbox.ours("recall", ref, "--output", str(picture := sandbox.project / "back.png"))
    assert picture.read_bytes() == base64.b64decode(PICTURE)
