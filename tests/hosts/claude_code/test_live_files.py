"""The real Claude Code: the files in work after a cut."""

import pytest

from support.claude_plugin import ONLY_WHEN_ASKED, Running, calling, install, next_request, shell, then
from support.model_server import Reply, in_order
from support.steps import source

pytestmark = pytest.mark.host
NEWS = "has changed on disk since you saw it"


def test_views_are_checked_later_edits_reach_the_model_and_a_pinned_file_comes_back(claude_code, server, sandbox):
    host = install(claude_code, ONLY_WHEN_ASKED, window=200_000)
    tax, fees = (sandbox.write(sandbox.project / name, "RATE = 19\nLIMIT = 3\n") for name in ("tax.py", "fees.py"))
    spec = sandbox.write(sandbox.project / "docs/rules.py", source(1, 700))
    reads = Reply(calls=[host.tools.read(path) for path in (spec, tax, fees)])
    edit = calling("Edit", file_path=str(tax), old_string="19", new_string="20")
    then(host, [reads, edit, Reply(calls=[shell("sed -i '1i# UNSEEN' tax.py; echo 'RATE = 7' > fees.py")])], 70_000)
    server.note = Reply("The fees are next.\nKeep: fees.py")
    running = Running(host)
    running.say("Work.")
    server.script = in_order()
    running.say("/compact")

    after_the_cut = running.say("Hello.").text
    assert "@@ lines 2-3\nRATE = 20\nLIMIT = 3\n" in after_the_cut and "unconfirmed" not in after_the_cut
    assert f"Changed on disk since you saw them: {tax}, {fees}" in after_the_cut and NEWS not in after_the_cut

    tax.write_text(tax.read_text().replace("LIMIT = 3", "LIMIT = 4471"))
    assert "LIMIT = 4471" in running.say("I changed something.").text
    assert running.say("Still there?").text.count(NEWS) == 1

    def edit_by_hand(_):
        tax.write_text(f"{tax.read_text()}DURING_THE_TURN = 1\n")
        return Reply(calls=[shell("true")])

    server.script = in_order(edit_by_hand)
    assert "DURING_THE_TURN = 1" in running.say("Go on.").text

    server.script = in_order()
    middle = source(1, 700).splitlines()[20]
    assert middle not in running.say("No rules in view.").text
    running.say("/better-compact:pin docs/rules.py")
    assert middle in running.say("And now?").text
    running.close()

    tax.write_text(f"WHILE_IT_WAS_CLOSED = 1\n{tax.read_text()}")
    assert "WHILE_IT_WAS_CLOSED = 1" in next_request(host).text
    assert not server.refusals
