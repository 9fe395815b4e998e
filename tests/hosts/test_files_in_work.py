"""Each real host reads and edits files in its own shapes. After a cut, the model sees them as they are on disk."""

import re

import pytest

from better_compact.core.markup import FILES_IN_WORK
from support.hosts.hermes import Hermes
from support.model_server import LongTask, Reply, ToolCall, in_order

pytestmark = pytest.mark.host
SOURCE = "".join(f"def step_{n}(row):\n" + "".join(f"    row += {n}{k}\n" for k in range(5)) + "\n" for n in range(60))
OLD, NEW = "    row += 21\n    row += 22\n", "    row = checked(row)\n"
LAST, ADDED = "def step_4(row):\n", "@cached\n@traced\n"


def edit(host, path, request):
    """Two changes, the first of which moves the lines of the second."""
    changes = [(OLD, NEW), (LAST, ADDED + LAST)]
    if host.program == "pi":
        edits = [{"oldText": old, "newText": new} for old, new in changes]
        return [ToolCall("edit", {"path": str(path), "edits": edits})]
    if host.program == "opencode":
        return [ToolCall("edit", {"filePath": str(path), "oldString": old, "newString": new}) for old, new in changes]
    header = request.results[-1].text.partition("\n")[0]
    patch = f"{header}\nPUT 17.=18:\n+{NEW}PUT <29:\n+@cached\n+@traced\n"
    return [ToolCall("edit", {"i": "Checking rows", "input": patch})]


def lines_shown(request, name):
    (shown,) = re.findall(
        rf'<file path="[^"]*{name}"[^\n]*>\n(.*?)\n</file>', request.text.split(FILES_IN_WORK)[1], re.DOTALL
    )
    _, *parts = re.split(r"^@@ lines (\d+)-\d+\n", f"{shown}\n", flags=re.MULTILINE)
    runs = zip(map(int, parts[::2]), parts[1::2], strict=True)
    return {number: line for first, text in runs for number, line in enumerate(text.splitlines(), first)}


def reads_and_then_changes(host, sandbox):
    source = sandbox.write(sandbox.project / "rows.py", SOURCE[:300])
    change = host.tools.shell(f"sed -i -e '1i# Formatted' -e 's/+= 01/-= 1/' {source}")
    opening = in_order(Reply(calls=[host.tools.read(source)]), Reply(calls=[change]))
    task = LongTask(host.tools, sandbox.project, 70_000, step_tokens=6_000)
    host.server.script = lambda request: (
        reply if request.is_agent and (reply := opening(request)).calls else task(request)
    )
    # With a note, a file that no edit of this turn has changed is shown only if the note names it.
    host.server.note = Reply("Keep: rows.py")
    sandbox.write(sandbox.state / "settings.json", {"maxTokens": 45_000})
    return source


def assert_was_checked(request, source):
    on_disk = dict(enumerate(source.read_text().splitlines(), 1))
    assert lines_shown(request, "rows.py") == {n: line for n, line in on_disk.items() if n not in (1, 4)}
    assert f"Changed on disk since you saw them: {source}" in request.text


def test_hermes_has_its_files_checked(server, sandbox):
    hermes = Hermes(sandbox, server).configure(window=200_000)
    sandbox.ours("install", "hermes")
    source = reads_and_then_changes(hermes, sandbox)
    hermes.prompt("Work.")
    assert_was_checked(server.agent_requests[-1], source)


def test_codex_has_its_files_checked_behind_its_own_proxy(codex, server, sandbox):
    source = reads_and_then_changes(codex.configure(window=200_000), sandbox)
    sandbox.run("better-compact", "codex", "--run", "exec", "Work.")
    assert_was_checked(server.agent_requests[-1], source)


@pytest.mark.parametrize("host", ["pi", "omp", "opencode"], indirect=True)
def test_edited_file_is_shown_as_it_stands_and_an_attachment_keeps_its_name(host, server, sandbox):
    sandbox.ours("install", host.program)
    sandbox.write(sandbox.state / "settings.json", {"maxTokens": 45_000})
    source = sandbox.write(sandbox.project / "rows.py", SOURCE)
    sandbox.write(
        sandbox.project / "SPEC.md", "".join(f"Rule {n}: every row is checked {n} times.\n" for n in range(900))
    )
    # Oh My Pi leaves the bodies out of a plain read, and refuses to edit lines that it has not shown.
    reads = [source, f"{source}:12-32"] if host.program == "omp" else [source]
    task = LongTask(host.tools, sandbox.project, 60_000, step_tokens=6_000)
    opening = in_order(
        *(Reply(calls=[host.tools.read(path)]) for path in reads),
        lambda request: Reply(calls=edit(host, source, request)),
        Reply(calls=[host.tools.shell(f"sed -i '1i# Formatted' {source}")]),
    )
    server.script = lambda request: reply if (reply := opening(request)).calls else task(request)

    host.prompt("Follow @SPEC.md", *(["-f", "SPEC.md"] if host.program == "opencode" else []))

    last, on_disk = server.agent_requests[-1], source.read_text()
    assert on_disk == "# Formatted\n" + SOURCE.replace(OLD, NEW).replace(LAST, ADDED + LAST)
    shown = lines_shown(last, "rows.py")
    assert shown.items() <= dict(enumerate(on_disk.split("\n"), 1)).items()
    assert {NEW.rstrip(), "@cached", "@traced", LAST.rstrip()} <= set(shown.values())
    assert server.refusals == [] and "unconfirmed" not in last.text
    # pi leaves it to the model to read a file that is mentioned.
    if host.program != "pi":
        assert "Rule 150:" in server.agent_requests[0].text and "Rule 150:" not in last.text
        ref = re.search(r"SPEC\.md[^\n]*?(bc:\d{18})", last.text)[1]
        assert "Rule 150:" in sandbox.ours("recall", ref).stdout
