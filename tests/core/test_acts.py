"""Acts and evidence stay, and what a record shows of a call means what the call meant."""

import json
import re

import pytest

from better_compact.core.history import Kind, Part
from better_compact.formats.detection import format_named
from better_compact.formats.openai_chat import RAW_INPUT
from support.cuts import after_cuts, both_ways, cut_again, every_dialect, extend, view_after
from support.steps import Call, Prompt, Step, chores, log, shell, source

TASK = Prompt("Settle the accounts.")
OK = '{"status": "ok"}'


def refund(order):
    return Call("issue_refund", {"order": f"A-{order}", "cents": 1250}, OK)


@every_dialect
def test_each_act_has_a_line_with_its_arguments_even_if_it_repeats_another(tmp_path, dialect):
    text = view_after(tmp_path, TASK, Step([refund(n) for n in (1, 2, 3)]), refund(3), dialect=dialect)
    assert re.findall(r'issue_refund `order="A-(\d)", cents=1250`', text) == ["1", "2", "3", "3"]


def test_acts_that_differ_only_in_the_middle_of_a_long_argument_are_told_apart(tmp_path):
    letters = [
        Call("send", {"body": f"{log(1, 20)} Pay {name} now. {log(2, 20)}"}, OK) for name in ("Ada", "Ben", "Cy")
    ]
    text = view_after(tmp_path, TASK, *letters)
    assert all(f"Pay {name} now" in text for name in ("Ada", "Ben", "Cy"))


@both_ways
def test_acts_that_have_no_room_are_counted_and_listed(tmp_path, rewritten):
    steps = [Step([refund(10 * n + k) for k in range(10)]) for n in range(30)]
    agent = after_cuts(tmp_path, [TASK, *steps], window=30_000, cuts=2, rewritten=rewritten)
    text = agent.turns[-1].request.text
    counted = sum(map(int, re.findall(r"(\d+) calls? of issue_refund", text)))
    assert counted and counted + text.count("Called issue_refund") == 300
    reachable = agent.reachable(agent.turns[-1])
    assert all(f'order="A-{n}"' in reachable for n in range(300))


@both_ways
def test_an_act_outlasts_the_other_lines_of_its_record(tmp_path, rewritten):
    remarks = [Step([shell("ls", "")], f"Remark {n}. {source(n, 12)}") for n in range(25)]
    text = view_after(tmp_path, TASK, refund(7), *remarks, window=30_000, cuts=4, rewritten=rewritten)
    assert 'order="A-7"' in text and "Remark 0." not in text


@pytest.mark.parametrize(
    ("name", "arguments", "is_act"),
    [
        *(("Bash", {"command": each}, True) for each in ("git push", "./notify ada", "make build deploy", "kill 42")),
        *(("Bash", {"command": each}, True) for each in ("curl -sd a=1 x", "gh api x -f a=1", "pytest && ./ship")),
        *(("Bash", {"command": each}, False) for each in ("git log | head", "go build ./...", "gh pr view 4")),
        *(("Bash", {"command": each}, False) for each in ("curl -fsSL x", "uv run pytest -q", "cat a > b")),
        *((each, {}, True) for each in ("mcp__db__execute", "get_or_create_user", "add_list_member", "markRead")),
        *(("mcp__http__fetch", {"url": "https://x", "method": each}, each == "post") for each in ("post", "GET")),
        *((f"mcp__asana__{each}", {"title": "Ship"}, True) for each in ("task_create", "todo", "task")),
        *((each, {}, False) for each in ("WebFetch", "mcp__linear__list_issues", "github_get_pr_diff", "getUser")),
        *(("Bash", {"command": each}, True) for each in ("npm run test:deploy", "curl https://x/hooks/deploy?key=1")),
        *(("Bash", {"command": each}, False) for each in ("npm run test:unit", "cargo build --release")),
        *(("read_query", {"sql": f"{each} FROM users"}, each == "DELETE") for each in ("DELETE", "SELECT *")),
        ("mcp__docs__find_replace", {}, True),
    ],
)
def test_only_a_call_that_is_known_to_be_harmless_is_no_act(name, arguments, is_act):
    call, result = Part(Kind.CALL, name=name, arguments=arguments), Part(Kind.RESULT, text="ok")
    assert format_named("anthropic").interpret(call, result).is_act is is_act


SCRIPT = f"python3 - <<'EOF'\nimport billing\n{source(1, 40)}\nprint(billing.overdue())\nEOF"


@pytest.mark.parametrize(
    ("calls", "expected"),
    [
        ([shell("cd /p/staging && DB=scratch make reset", "ok")], "`cd /p/staging && DB=scratch make reset`"),
        ([shell("cd /p/staging", ""), shell("make reset", "ok")], "last set was /p/staging\nRan `make reset`"),
        ([Call("shell", {"cmd": "make reset", "workdir": "/p/a"}, "ok")], "last set was /p/a\nRan `make reset`"),
        ([Call("Bash", {"command": "make reset", "env": {"DB": "b"}}, "ok")], '`make reset` (`env={"DB": "b"}`)'),
        ([Call("mcp__prod__bash", {"command": "make reset"}, "ok")], "mcp__prod__bash `make reset`"),
        ([shell("kill 42\nrm -rf build", "ok")], "kill 42\nrm -rf build"),
        ([Call("Grep", {"pattern": "x", "path": "/p/docs"}, "No matches")], '`pattern="x", path="/p/docs"`'),
        ([Call("Bash", {"command": SCRIPT, "description": "Count debtors"}, "4127")], "import billing"),
        ([shell(SCRIPT, "4127")], "print(billing.overdue())\nEOF</call>"),
    ],
)
def test_a_call_keeps_its_folder_environment_scope_and_line_breaks(tmp_path, calls, expected):
    assert expected in view_after(tmp_path, TASK, *calls)


def test_a_command_after_one_in_another_folder_does_not_seem_to_have_run_there(tmp_path):
    calls = Call("shell", {"cmd": "make reset", "workdir": "/p/a"}, "ok"), Call("shell", {"cmd": "make seed"}, "ok")
    assert "last set was the shell's own folder\nRan `make seed`" in view_after(tmp_path, TASK, *calls)


def codex_result(state, output=""):
    return f"Chunk ID: ab12cd\nWall time: 1.0000 seconds\nProcess {state}\nOutput:\n{output}"


STARTED = codex_result("running with session ID 51222", log(1, 40))


@both_ways
@pytest.mark.parametrize(
    "call",
    [
        Call("exec_command", {"cmd": "./index"}, STARTED),
        Call("exec_command", {"cmd": "go test ./..."}, f"Command: zsh -lc '{source(1, 30)}'\n{STARTED}"),
        Call("Bash", {"command": "./index"}, "Command running in background with ID: 51222. Output is in /t/o"),
        Call("Agent", {"description": "Audit"}, f"Async agent launched successfully.\nagentId: 51222 ({log(1, 9)})"),
        Call("terminal", {"command": "./index"}, '{"output": "Background process started", "session_id": "51222"}'),
        Call("bash", {"command": "./index", "async": True}, "Background job 51222 started"),
    ],
)
def test_a_running_process_keeps_its_id(tmp_path, call, rewritten):
    assert "running with the id 51222" in view_after(tmp_path, TASK, call, cuts=2, rewritten=rewritten)


def test_the_stub_of_a_running_process_keeps_its_id(tmp_path):
    step = Step([Call("exec_command", {"cmd": "./index"}, STARTED), Call("TodoWrite", {"todos": []}, "Noted.")])
    assert "[archived: left running with the id 51222" in view_after(tmp_path, TASK, step)


def test_what_a_process_printed_is_shown_with_its_command_and_polls_are_not(tmp_path):
    polls = [codex_result("running with session ID 51222")] * 3 + [codex_result("exited with code 2", "Disk full")]
    calls = [Call("write_stdin", {"session_id": 51222, "chars": ""}, each) for each in polls]
    text = view_after(tmp_path, TASK, Call("exec_command", {"cmd": "./index"}, STARTED), *calls)
    assert "Ran `./index` failed, with <output>Disk full" in text and not re.search("write_stdin|51222", text)


@pytest.mark.parametrize(
    ("script", "command", "is_act"),
    [
        ('const r = await tools.exec_command({cmd: "git push"}); text(r);', "git push", True),
        ('for (const n of [1, 2]) await tools.exec_command({cmd: "ls"});', "for (const n of", False),
        ('await tools.mcp__mail__send({to: "ada"});', "await tools.mcp__mail__send", True),
    ],
)
def test_a_codex_script_is_shown_unless_it_only_runs_one_command(script, command, is_act):
    printed = json.dumps({"chunk_id": "a", "session_id": 7, "output": ""})
    result = Part(Kind.RESULT, text=f"Script completed\nWall time 1.0 seconds\nOutput:\n{printed}")
    action = format_named("codex").interpret(Part(Kind.CALL, name="exec", arguments={RAW_INPUT: script}), result)
    assert action.command.startswith(command) and action.is_act is is_act and action.process.id == "7"


TABLES = {
    "columns": "name      p50     p99\nparse     12.4    48.9\nrender    1520    2210\nstore     0.31    0.77",
    "markdown": "| case | rows |\n|---|---|\n| small | 1520 |\n| large | 98211 |",
    "go": "BenchmarkParse-8   \t  120000\t      9875 ns/op\nBenchmarkStore-8   \t    3000\t    412733 ns/op",
    "prose": "Peak memory was 412.7 MB, and the median request took 18 ms.",
}


@both_ways
@pytest.mark.parametrize("table", TABLES.values(), ids=TABLES)
def test_what_the_turn_measured_stays_until_it_ends(tmp_path, table, rewritten):
    run = shell("go test -bench .", f"{log(1, 200)}\n{table}\n{log(2, 200)}")
    agent = after_cuts(tmp_path, [TASK, run, Prompt("And hurry."), *chores(1)], cuts=3, rewritten=rewritten)
    text = agent.turns[-1].request.text
    assert table in text and "job 1 wrote batch 100 " not in text
    extend(agent, [Step(text="Measured."), Prompt("Now the tests."), shell("go test", "ok")])
    assert table not in cut_again(agent, rewritten=rewritten)


NOISE = "\n".join(f"    trace line {n} of the failure, with some words in it" for n in range(150))
PASSES = "\n".join(f"  ✓ {n} shows error {'x' * (n % 30)}" for n in range(150))


@pytest.mark.parametrize(
    ("command", "failure", "ending"),
    [
        ("npx playwright test", "  ✘ 7 Bob opens it\n    TimeoutError: no row\n      at page.ts:183", "  1 failed"),
        ("pytest | tail -400", "E   assert 3 == 4\ntests/test_a.py:12: AssertionError", "1 failed, 40 passed in 2s"),
        ("cargo test", "thread 'rows' panicked at src/a.rs:9:5:\n  left: 3\n right: 4", "FAILED. 1 failed; 2 ignored"),
    ],
)
def test_the_latest_failure_stays_with_its_cause_and_no_skipped_test_stands_for_it(tmp_path, command, failure, ending):
    run = shell(command, f"{PASSES}\n{failure}\n{NOISE}\n{ending}\n  - 15 Invalid key shows error")
    later = shell("pip install pytest", "Installed"), shell("pytest -k other", "1 passed")
    text = view_after(tmp_path, TASK, run, *later, cuts=2)
    assert failure in text and "Invalid key" not in text and "trace line 100 " not in text


def test_a_failure_that_the_same_command_has_mended_is_not_kept_in_full(tmp_path):
    failure = shell("pytest", f"E   assert 3 == 4\nE   where 3 = rows()\n{NOISE}\n1 failed", failed=True)
    assert "trace line 0 " not in view_after(tmp_path, TASK, failure, shell("pytest", "41 passed"))


def test_a_path_in_the_output_is_nothing_that_the_command_made(tmp_path):
    output = f"{log(1, 12)}\nwrote /t/3535d4da-9e32-4c85-a203-63a84eabcd32/a\nShell cwd was reset to /p"
    assert not re.search("which gave|cwd was reset", view_after(tmp_path, TASK, shell("./convert", output)))


def test_a_call_that_the_host_never_ran_is_no_act_and_leaves_no_line(tmp_path):
    dropped = shell("git push", "<tool_use_error>Sibling tool call errored</tool_use_error>", failed=True)
    assert "git push" not in view_after(tmp_path, TASK, dropped)


def test_a_commits_message_is_quoted_only_where_it_is_that_commits_and_without_its_trailers(tmp_path):
    def commit(name):
        return f'git commit -m "Fix {name}\n\nBecause of {name}.\n\nReviewed-by: someone"'

    one = shell(commit("dates"), "[main 1a2b3c4] Fix dates")
    two = shell(f"{commit('tax')} && {commit('fees')}", "[main 2b3c4d5] Fix tax\n[main 3c4d5e6] Fix fees")
    text = view_after(tmp_path, TASK, one, two)
    assert re.findall(r"Its message went on: (.*)", text) == ["<said>Because of dates.</said>"]


def test_a_plan_that_was_refused_does_not_read_as_approved(tmp_path):
    refused = Call("ExitPlanMode", {"plan": source(1, 20)}, "The plan was rejected.", failed=True)
    assert "ExitPlanMode was refused or failed" in view_after(tmp_path, TASK, refused)


@pytest.mark.parametrize("error", ["bash: cd: api: No such file", "(eval):cd:1: no such file or directory: api"])
def test_a_cd_that_failed_sets_no_folder(tmp_path, error):
    assert "last set was" not in view_after(tmp_path, TASK, shell("cd api; ls", error), shell("make seed", "ok"))


def test_a_failed_test_does_not_outlast_the_pass_that_followed_it(tmp_path):
    failure = shell("pytest tests/a.py", "FAILED test_leap_year", failed=True)
    passes = shell("pytest tests/a.py", "1 passed"), shell("pytest", "40 passed")
    text = view_after(tmp_path, TASK, failure, *passes, cuts=5)
    assert "40 passed" in text and "test_leap_year" not in text


@pytest.mark.parametrize("command", ["rm /p/a.py", "git mv /p/a.py /p/b.py"])
def test_a_file_that_the_agent_removed_is_not_shown(tmp_path, command):
    read = Call("Read", {"file_path": "/p/a.py"}, source(1, 20))
    assert "handle_1_7" not in view_after(tmp_path, TASK, read, shell(command, ""))


def test_a_command_that_printed_nothing_is_told_from_one_whose_output_is_left_out(tmp_path):
    text = view_after(tmp_path, TASK, shell("./audit | grep overdue", ""), shell("./list", "some words\n" * 90))
    assert "`./audit | grep overdue` (no output)\nRan `./list`\n" in text


@pytest.mark.parametrize("indent", [None, 2])
def test_measurements_in_json_stay_with_their_keys(tmp_path, indent):
    series = [{"name": f"service-{n}", "p99": 100.5 + n} for n in range(20)]
    text = view_after(tmp_path, TASK, Call("query_metrics", {"q": "p99"}, json.dumps(series, indent=indent)))
    assert all(f'"name": "{each["name"]}", "p99": {each["p99"]}' in text for each in series)


def test_an_indented_figure_keeps_the_line_that_says_what_was_measured(tmp_path):
    runs = [f"Benchmark of {name}\n  Warmed up.\n  Time: {time} ms" for name, time in (("old", 90.5), ("new", 7.25))]
    text = view_after(tmp_path, TASK, shell("./compare", "\n".join([*runs, "some words\n" * 50])))
    assert re.search(r"of old.*90\.5.*of new.*7\.25", text, re.DOTALL)


def test_a_failure_is_not_passed_off_as_a_measurement(tmp_path):
    calls = shell("./time-it", "Needs version 3.14", failed=True), shell("./other", "No such table", failed=True)
    assert "Measured by `./time-it`, which failed" in view_after(tmp_path, TASK, *calls)


@pytest.mark.parametrize("call", [shell("cargo build 2>&1 | tail -60", ""), Call("run_checks", {}, "")], ids=str)
def test_a_failure_that_no_status_shows_stays_until_it_is_mended(tmp_path, call):
    words = "some words\n" * 50
    output = f"error[E0308]: mismatched types\n --> src/a.rs:9:5\n{words}error: could not compile"
    failure, mended = Call(call.name, call.arguments, output), Call(call.name, call.arguments, words)
    text = view_after(tmp_path / "a", TASK, failure)
    assert "src/a.rs:9:5" in text and " failed" not in text
    assert "src/a.rs:9:5" not in view_after(tmp_path / "b", TASK, failure, mended)


def test_a_process_that_an_unknown_tool_started_keeps_its_id(tmp_path):
    started = Call("start_process", {"program": "./serve"}, "Process started with PID 4411\n" + "some words\n" * 50)
    assert "PID 4411" in view_after(tmp_path, TASK, started)


@pytest.mark.parametrize("tool", ["patch", "mcp__tracker__task"])
def test_an_act_stays_one_though_its_name_is_that_of_a_coding_tool(tmp_path, tool):
    assert f'Called {tool} `order="A-1"`' in view_after(tmp_path, TASK, Call(tool, {"order": "A-1"}, OK))


def test_an_edit_whose_answer_we_cannot_read_is_not_said_to_have_been_made(tmp_path):
    arguments = {"file_path": "/p/a.py", "old_string": "a", "new_string": "b"}
    text = view_after(tmp_path, TASK, Call("Edit", arguments, "Accès refusé"))
    assert "Edit /p/a.py <output>Accès refusé</output>" in text
    assert "May have changed: /p/a.py" in text and "Changed: " not in text


def test_a_record_does_not_repeat_that_the_shell_is_in_the_projects_folder(tmp_path):
    calls = shell("cd /elsewhere && ./make", f"Shell cwd was reset to {tmp_path}"), shell("./send", "Sent.")
    assert "folder last set" not in view_after(tmp_path / "store", TASK, *calls, workspace=tmp_path)


@both_ways
def test_an_act_that_measured_something_outlasts_its_measurement(tmp_path, rewritten):
    table = "\n".join(f"parcel {n} | {n}.25 | 12.50" for n in range(30))
    calls = Call("issue_refund", {"order": "A-1"}, "Paid 12.50"), shell("./ship '<output>'\n./tell", table)
    agent = after_cuts(tmp_path, [TASK, *calls], rewritten=rewritten)
    extend(agent, [Step(text="Done."), Prompt("Go on.")])
    text = cut_again(agent, rewritten=rewritten)
    assert 'Called issue_refund `order="A-1"`' in text and "Ran <call>./ship '<output>'\n./tell</call>" in text
