"""The task stays: what was fetched because a prompt names it, and what the person attached or ran."""

import re

import pytest

from support import opencode_messages as opencode
from support.claude_plugin import IMAGE
from support.cuts import after_cuts, both_ways, cut_again, every_dialect, extend, view_after
from support.dialects import AnthropicDialect
from support.host_dialects import ClaudeCodeDialect, CodexDialect, OpenCodeDialect, PiDialect
from support.steps import Call, Prompt, Step, chores, edit, log, shell, source

RULES = "\n".join(f"Rule {word}: rows of that kind have a header of their own." for word in "ABCDEFGHIJKL")
PAGE = "0f1e2d3c4b5a69788796a5b4c3d2e1f0"


def fetch(tool, **arguments):
    return Call(tool, arguments, RULES)


@every_dialect
def test_a_file_that_the_prompt_names_stays_as_it_was_read(tmp_path, dialect):
    events = Prompt("Implement SPEC.md."), fetch("Read", file_path="/p/SPEC.md")
    request = after_cuts(tmp_path, events, dialect, cuts=2).turns[-1].request
    assert request.results[0].text == RULES and request.text.count("Rule G") == 1


@pytest.mark.parametrize(
    ("prompt", "call"),
    [
        ("请实现SPEC.md里的内容", fetch("Read", file_path="/p/SPEC.md")),
        ("Follow the readme.", fetch("Read", file_path="/p/README.md")),
        ("Do what is in docs/tasks/.", fetch("Read", file_path="/p/docs/tasks/one.md")),
        ("Do docs\\My Plan.md", fetch("Read", file_path="C:/p/docs/My Plan.md")),
        ("Make test_rows.py pass.", fetch("Read", file_path="/p/test_rows.py")),
        ("See brief.pdf", shell("pdftotext brief.pdf - | head -300", RULES)),
        ("https://example.invalid/acme/shop/issues/41", shell("gh api repos/acme/shop/issues/41/comments", RULES)),
        ("Fix #41.", fetch("mcp__github__get_issue", repo="shop", issue_number=41)),
        ("Implement openapi.yaml.", fetch("mcp__github__get_file_contents", repo="shop", file="api/openapi.yaml")),
        ("Do eng-7.", fetch("jira_getTicket", key="ENG-7")),
        ("As in https://www.example.invalid/a%20b/#top.", fetch("WebFetch", url="https://example.invalid/a%20b")),
        (f"https://example.invalid/Rows-{PAGE}", fetch("mcp__wiki__fetch", id="0f1e2d3c-4b5a-6978-8796-a5b4c3d2e1f0")),
        ("Review 9f3c2ab.", shell("git show 9f3c2ab", RULES)),
        ("Implement spec.html", shell("bat spec.html", RULES)),
        ("Implement spec.typ", shell("cat notes.py; some-viewer --plain ./spec.typ", RULES)),
        ("Port rows.py.", shell("Get-Content C:\\p\\rows.py", RULES)),
        ("Do TASK.", shell("less docs/TASK", RULES)),
        ("Do SPEC.md.", fetch("Grep", pattern=".", path="/p/SPEC.md")),
        ("Do spec.html.", shell("w3m -dump spec.html; ls missing", RULES, failed=True)),
        ("Do api.yaml.", shell("yq . api.yaml", f'{RULES}\nOn a bad row, answer {{"status": "error"}}.')),
        ("Do brief.docx.", shell(f"python - <<EOF\n{'import docx; ' * 50}\nshow('brief.docx')\nEOF", RULES * 3)),
        ("Do bd-a3f8.", shell("bd show bd-a3f8", RULES)),
        ("Bearbeite Vorgang 88123.", fetch("hole_vorgang", nummer=88123)),
        ("Work on ticket 41.", fetch("mcp__desk__get", id=41)),
        ("https://example.invalid/d/1Ab_dE-GhIj/edit", fetch("mcp__drive__read", fileId="1Ab_dE-GhIj")),
        ('Build what the page "Row export" says.', fetch("mcp__wiki__get_page", title="Row export")),
    ],
)
def test_the_task_stays_however_it_was_named_and_fetched(tmp_path, prompt, call):
    assert call.output in [each.text for each in after_cuts(tmp_path, [Prompt(prompt), call]).turns[-1].request.results]


@pytest.mark.parametrize(
    ("prompt", "call"),
    [
        ("Implement OLD_SPEC.md.", fetch("Read", file_path="/p/SPEC.md")),
        ("Fix #41.", shell("./job 41", RULES)),
        ("Fix #41.", shell("gh issue view 410", RULES)),
        ("Do ENG-7.", fetch("mcp__linear__get_issue", id="ENG-77")),
        ("Do ENG-7.", fetch("Grep", pattern="ENG-7")),
        ("Is the readme up to date?", shell("rg -n rows README.md rows.py", RULES)),
        ("Make 10 rows.", fetch("mcp__db__list_rows", limit=10)),
        ("Make test_rows.py pass.", shell("pytest test_rows.py", RULES)),
        ("See https://example.invalid/a", fetch("WebFetch", url="https://example.invalid/b")),
    ],
)
def test_what_the_prompt_does_not_name_is_work(tmp_path, prompt, call):
    results = after_cuts(tmp_path, [Prompt(prompt), call]).turns[-1].request.results
    assert call.output not in [each.text for each in results]


@pytest.mark.parametrize(
    ("prompt", "first", "copy"),
    [
        ("Fix #41.", shell("gh issue view 41 > /tmp/body.txt", ""), "/tmp/body.txt"),
        ("See brief.pdf.", shell("pdftotext brief.pdf", ""), "/p/brief.txt"),
        ("Do https://example.invalid/a.", shell("curl -so page.html https://example.invalid/a", ""), "/p/page.html"),
        ("Fix #41.", shell("gh issue view 41", f"Too large. Saved to /tmp/b7.txt\n{log(1, 30)}"), "/tmp/b7.txt"),
    ],
)
def test_a_task_that_went_into_a_file_first_stays(tmp_path, prompt, first, copy):
    request = after_cuts(tmp_path, [Prompt(prompt), first, fetch("Read", file_path=copy)]).turns[-1].request
    assert RULES in [each.text for each in request.results]


def test_looks_at_the_task_do_not_take_the_place_of_its_pages(tmp_path):
    looks = [shell(f"{program} spec.html", "spec.html") for program in ("ls", "file", "wc", "stat", "du")]
    pages = [shell(f"bat -r {page}01:{page}99 spec.html", f"Page {page}\n{RULES}") for page in range(7)]
    text = view_after(tmp_path, Prompt("Implement spec.html."), *looks, *pages)
    assert all(page.output in text for page in pages)


def test_a_search_of_the_task_leaves_once_its_file_is_edited(tmp_path):
    events = Prompt("Do SPEC.md."), shell("rg -n Rule SPEC.md", RULES), edit("/p/SPEC.md", "Rule C:", "Done C:")
    assert "Rule C:" not in view_after(tmp_path, *events)


def test_code_that_an_unknown_program_printed_leaves_once_it_is_edited(tmp_path):
    events = Prompt("Port rows.py."), shell("bat rows.py", RULES), edit("/p/rows.py", "Rule C:", "Done C:")
    assert "Rule C:" not in view_after(tmp_path, *events)


@both_ways
def test_the_task_outlasts_later_prompts_and_only_its_newest_copy_stays(tmp_path, rewritten):
    spec, later = fetch("Read", file_path="/p/SPEC.md"), [Step(text="Part done."), Prompt("Go on.")]
    text = view_after(
        tmp_path, Prompt("Implement SPEC.md."), spec, *later, spec, *later * 4, cuts=3, rewritten=rewritten
    )
    assert text.count(RULES) == 1


@both_ways
def test_a_task_that_the_agent_ticks_off_is_shown_as_it_stands(tmp_path, rewritten):
    events = [Prompt("Work through TODO.md."), fetch("Read", file_path="/p/TODO.md")]
    events += [edit("/p/TODO.md", "Rule C:", "Done C:")]
    events += [Call("Write", {"file_path": f"/p/m{n}.py", "content": source(n, 150)}, "Created") for n in range(12)]
    text = view_after(tmp_path, *events, cuts=3, rewritten=rewritten)
    assert RULES.replace("Rule C:", "Done C:") in text and "Rule C:" not in text


def test_a_task_that_changed_on_disk_keeps_only_the_lines_that_stand(tmp_path):
    spec = tmp_path / "SPEC.md"
    spec.write_text(RULES)
    agent = after_cuts(
        tmp_path / "home", [Prompt("Do SPEC.md."), fetch("Read", file_path=str(spec))], workspace=tmp_path
    )
    assert RULES in agent.turns[-1].request.text
    spec.write_text(RULES.replace("Rule C:", "Never C:"))
    text = cut_again(agent)
    assert "Rule G:" in text and "Rule C:" not in text and "Never C:" not in text


def test_a_task_over_its_budget_leaves_its_name_and_a_ref(tmp_path):
    spec = shell("gh issue view 41", log(1, 700))
    agent = after_cuts(tmp_path, [Prompt("Fix #41."), spec], window=30_000, cuts=2)
    text = agent.turns[-1].request.text
    assert "job 1 wrote batch 350 " not in text
    assert agent.compactor.recall(re.search(r"`gh issue view 41` (bc:\d+)", text)[1]) == spec.output


def as_typed(dialect, text):
    return dialect().prompt(text)


RAN = f"{log(1, 20)}\nKeyError: 'tenant'"
OWN_COMMANDS = {
    ClaudeCodeDialect: as_typed(ClaudeCodeDialect, f"<bash-stdout>{RAN}</bash-stdout><bash-stderr></bash-stderr>"),
    CodexDialect: as_typed(CodexDialect, f"<user_shell_command>\n{RAN}\n</user_shell_command>"),
    AnthropicDialect: [
        {
            "role": "user",
            "content": [{"type": "text", "text": each} for each in ("Hi.", f"<bash-stdout>{RAN}</bash-stdout>")],
        }
    ],
    PiDialect: [{"role": "bashExecution", "command": "./run", "output": RAN, "content": []}],
    OpenCodeDialect: [
        {
            **opencode.user(""),
            "parts": [{"type": "text", "text": "The following tool was executed by the user", "synthetic": True}],
        },
        opencode.assistant({**opencode.tool("bash", RAN, command="./run"), "callID": "own"}),
    ],
}


@pytest.mark.parametrize("dialect", OWN_COMMANDS, ids=lambda each: each.__name__)
def test_the_output_of_the_persons_own_command_stays(tmp_path, dialect):
    agent = after_cuts(tmp_path, [Prompt("Fix that.")], dialect, before=OWN_COMMANDS[dialect], cuts=2)
    assert repr(RAN)[1:-1].replace("'", "") in repr(agent.turns[-1].result.messages).replace("\\'", "").replace("'", "")


def test_the_picture_of_a_prompt_outlasts_a_loops_screenshots(tmp_path):
    agent = after_cuts(tmp_path, [Prompt("Start.")], window=40_000)
    mock_up = {**IMAGE, "source": {**IMAGE["source"], "data": "bW9jay11cA=="}}
    agent.history += [{"role": "user", "content": [mock_up, {"type": "text", "text": "Match this."}]}]
    for n in range(12):
        extend(agent, chores(1, lines=2, start=n))
        agent.history += [
            {"role": "user", "content": [{**IMAGE, "source": {**IMAGE["source"], "data": f"shot{n:04}"}}]}
        ]
    cut_again(agent)
    sent = repr(agent.turns[-1].result.messages)
    assert "bW9jay11cA==" in sent and "shot0000" not in sent
