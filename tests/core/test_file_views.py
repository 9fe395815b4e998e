"""A file is shown as it is, or is marked as unconfirmed, or is left out."""

import json

import pytest

from better_compact import Compactor
from support.steps import Call, edit, shell
from support.views import cut, history_of, lines_in, looks, read_of, views_in

P = "/p/tax.py"
TWO_FUNCTIONS = (
    "def net(x):\n    total = round(x)\n    return total\n\ndef gross(x):\n    total = round(x)\n    return total\n"
)


def shown(*calls, path=P, **options):
    """The file's lines by number, and whether they are unconfirmed."""
    view = views_in(cut(calls, **options)).get(path)
    return (lines_in(view), "note" in view.attributes) if view else ({}, False)


def numbered(text):
    return dict(enumerate(text.splitlines(), 1))


def patch(*lines, output="Success. Updated the following files:\nM /p/tax.py"):
    text = "\n".join(["*** Begin Patch", f"*** Update File: {P}", *lines, "*** End Patch"])
    return Call("apply_patch", {"input": text}, output)


@pytest.mark.parametrize(
    "command",
    [
        "git log --format=%s",
        "git -C /p status --short && git diff | head -50",
        "wc tax.py 2>&1",
        "grep -rn 'a > b; rm x' . 2>/dev/null | sort | uniq -c",
        "for f in *.py; do wc -l $f; done",
        'echo "$(git rev-parse HEAD)"',
        "find . -name '*.py'",
    ],
)
def test_a_step_that_is_known_to_leave_files_alone_casts_no_doubt(command):
    assert shown(read_of(P, "RATE = 19\n"), shell(command, "")) == ({1: "RATE = 19"}, False)


@pytest.mark.parametrize(
    "later",
    [
        *(
            shell(command, "")
            for command in (
                "bun run lint:fix",
                "git commit -m 'Its hooks may format'",
                "git -C /p reset --hard",
                "grep -rl RATE . | xargs sed -i s/RATE/VAT/",
                "echo 'RATE = 21' > tax.py",
                "ls $(./fix)",
                "ls `./fix`",
                "find . -name '*.py' -delete",
                "sort -o tax.py tax.py",
                "sed -n 'w tax.py' other.py",
                "cat <<EOF\n$(./fix)\nEOF",
                "ls 'an unclosed quote",
            )
        ),
        Call("Task", {"description": "Tidy up"}, "Done."),
        Call("mcp__ide__rename_symbol", {"name": "RATE"}, "Done."),
        Call("Read", {"file_path": P}, "File does not exist.", failed=True),
        Call("Edit", edit(P, "19", "20").arguments, "File has been modified since read.", failed=True),
        Call("Grep", {"pattern": "x"}, f"none\n<system-reminder>\nNote: {P} was modified.\n</system-reminder>"),
        edit("tax.py", "19", "20"),
        "The person may have edited it before typing this.",
    ],
    ids=repr,
)
def test_any_other_step_does_and_the_record_says_so_once(later):
    notice = cut([read_of(P, "RATE = 19\n"), read_of("/p/other.py", "X = 1\n"), later])
    assert views_in(notice)[P].attributes["note"] == "unconfirmed"
    assert notice.count("may have changed") == 1


def test_a_read_confirms_a_file_again():
    assert shown(read_of(P, "RATE = 19\n"), shell("./fix", ""), read_of(P, "RATE = 21\n")) == ({1: "RATE = 21"}, False)


@pytest.mark.parametrize(
    "answer",
    [
        "An error occurred while running the tool.",
        "No replacement was performed. Multiple occurrences of old_str",
        f"[Errno 13] Permission denied: '{P}'",
        "The file has not been updated.",
        "Replaced 0 occurrences",
        "User rejected the tool call",
        '{"success": false, "error": "Could not find a match"}',
    ],
)
def test_an_edit_that_failed_with_no_flag_is_not_applied(answer):
    notice = cut([read_of(P, "RATE = 19\n"), Call("edit_file", edit(P, "19", "99").arguments, answer)])
    assert lines_in(views_in(notice)[P]) == {1: "RATE = 19"}


@pytest.mark.parametrize(
    "answer",
    [
        "",
        "ok",
        "The file /p/errors/no.py has been updated successfully. (no need to Read it back)",
        "Successfully replaced 1 block(s) in tax.py.",
        "Edit applied successfully.\n\nLSP errors detected in this file",
        json.dumps({"success": True, "diff": "-raise Error\n+failed = 1"}),
    ],
)
def test_an_edit_that_worked_is_applied(answer):
    made = Call("edit_file", edit(P, "19", "99").arguments, answer)
    assert shown(read_of(P, "RATE = 19\n"), made) == ({1: "RATE = 99"}, False)


@pytest.mark.parametrize("answer", ["Queued for review.", "Datei gesperrt", "Would update 1 file"])
def test_an_edit_whose_answer_says_neither_drops_the_view(answer):
    assert shown(read_of(P, "RATE = 19\n"), Call("edit_file", edit(P, "19", "99").arguments, answer))[0] == {}


def test_an_edit_by_a_relative_path_reaches_the_view_that_holds_its_text():
    assert shown(read_of(P, "RATE = 19\n"), edit("tax.py", "19", "20")) == ({1: "RATE = 20"}, True)
    assert shown(read_of(P, "RATE = 19\n"), Call("Write", {"file_path": "tax.py", "content": "x"}, "ok"))[0] == {}


def test_lines_that_a_file_repeats_do_not_move_those_read_before():
    repeated = "".join(f"    check_the_row_once_more({n})\n" for n in range(3))
    first, second = f"def one():\n    a()\n{repeated}    b()\n", f"def two():\n    c()\n{repeated}    d()\n"
    expected = numbered(first) | {number + 49: line for number, line in numbered(second).items()}
    assert shown(read_of(P, first, first=1), read_of(P, second, first=50))[0] == expected


def test_a_dry_run_changes_nothing():
    arguments = {"path": P, "edits": [{"oldText": "19", "newText": "99"}], "dryRun": True}
    assert shown(read_of(P, "RATE = 19\n"), Call("edit_file", arguments, "Done")) == ({1: "RATE = 19"}, False)


@pytest.mark.parametrize(
    "unplaced",
    [
        edit(P, "round(x)", "floor(x)"),
        edit(P, "a line that it never had", "another"),
        patch("@@ def missing():", "-    total = round(x)", "+    total = x"),
        patch("@@", "+a line with no context"),
        Call("write_file", {"path": P, "content": "more\n", "mode": "append"}, "ok"),
    ],
)
def test_an_edit_that_cannot_be_placed_drops_the_view(unplaced):
    assert P not in views_in(cut([read_of(P, TWO_FUNCTIONS), unplaced]))


def test_an_edit_in_unread_lines_takes_their_numbers_from_all_below():
    head, rest = read_of(P, "one\ntwo\n", first=1), read_of(P, "fifty\n", first=50)
    assert shown(head, rest, edit(P, "twenty", "twenty\nand a half")) == ({1: "one", 2: "two"}, True)


def test_an_edit_that_runs_past_the_lines_read_is_placed_by_those_it_shares():
    known = "def gross(price, rate_in_percent):"
    made = edit(P, f"{known}\n    pass\n    return", f"{known}\n    check()\n    tax()\n    return")
    assert shown(read_of(P, f"{known}\n", first=7), made)[0] == {7: known, 8: "    check()", 9: "    tax()"}


@pytest.mark.parametrize(
    ("hunks", "changed"),
    [
        (["@@ def gross(x):", "-    total = round(x)", "+    total = x"], [6]),
        (["@@", "-    total = round(x)", "+    total = x"], [2]),
        (["@@", " def gross(x):", "@@", "-    total = round(x)", "+    total = x"], [6]),
        (["@@", "-    total = round(x)", "+    total = x"] * 2, [2, 6]),
    ],
)
def test_a_hunk_goes_where_apply_patch_puts_it(hunks, changed):
    expected = numbered(TWO_FUNCTIONS) | dict.fromkeys(changed, "    total = x")
    assert shown(read_of(P, TWO_FUNCTIONS), patch(*hunks)) == (expected, False)


@pytest.mark.parametrize(
    "text", ["id\tname\n101\tann\n102\tbob\n", "CODES = {\n    404: 'missing',\n}\n", "7: a\n8: b\n"]
)
def test_a_files_own_numbers_are_not_taken_for_line_numbers(text):
    assert shown(shell(f"cat {P}", text)) == (numbered(text), False)
    assert shown(Call("read", {"path": P}, text))[0] in ({}, numbered(text))


@pytest.mark.parametrize(
    "call",
    [
        Call(
            "read", {"filePath": P}, f"<path>{P}</path>\n<type>file</type>\n<content>\n1: a\n2:  b\n\n(End)\n</content>"
        ),
        Call("read_file", {"path": P}, json.dumps({"content": "1|a\n2| b", "total_lines": 2, "truncated": False})),
        Call("read_file", {"path": P}, "1|a\n2| b"),
        Call("terminal", {"command": f"cat {P}"}, json.dumps({"output": "a\n b", "exit_code": 0, "error": None})),
        Call("exec_command", {"cmd": f"nl -ba {P}"}, "Process exited with code 0\nOutput:\n     1\ta\n     2\t b\n"),
        Call("exec_command", {"cmd": f"cat {P}"}, "Command: zsh -lc cat\nChunk ID: 1\nWall time: 0\nOutput:\na\n b\n"),
        shell(f"sed -n 1p {P}; echo ---; sed -n '2,9p' {P}", "a\n---\n b"),
        shell(f"cat {P}", "a\r\n b\r\nShell cwd was reset to /p"),
    ],
    ids=["opencode", "hermes", "hermes-unwrapped", "hermes-shell", "codex", "older-codex", "two-ranges", "crlf"],
)
def test_a_hosts_frame_is_not_part_of_the_file(call):
    assert shown(call)[0] == {1: "a", 2: " b"}


@pytest.mark.parametrize(
    "call",
    [
        shell(f"sed -n 90,99p {P}", "(Bash completed with no output)"),
        shell(f"cat {P} other.py", "a\nb"),
        shell(f"git status; cat {P}", "clean\nb"),
        Call("read_file", {"path": P}, "An error occurred while running the tool."),
    ],
)
def test_other_output_is_not_shown_as_the_file(call):
    assert shown(call)[0] == {}


@pytest.mark.parametrize(
    "spelling", [r"C:\code\tax.py", "C:/code/tax.py", r"c:\Code\Tax.py", r"C:\code\lib\..\tax.py", "/c/code/tax.py"]
)
def test_a_windows_file_is_one_file_however_it_is_spelled(spelling):
    views = views_in(cut([read_of(r"C:\code\tax.py", "RATE = 19\n"), edit(spelling, "19", "21")]))
    assert {path: lines_in(view) for path, view in views.items()} == {"C:/code/tax.py": {1: "RATE = 21"}}


def test_a_skill_on_windows_stays_and_only_its_newest_copy():
    copies = [
        Call("Read", {"file_path": path}, f"{text} " * 99)
        for path, text in ((r"C:\skills\ship\SKILL.md", "Older"), ("C:/skills/ship/SKILL.md", "Newer"))
    ]
    for calls, kept in ((copies[:1], "Older"), (copies, "Newer")):
        sent = json.dumps(Compactor(window=200_000).prepare(history_of([*calls, *looks()]), force=True).messages)
        assert [word for word in ("Older", "Newer") if f"{word} " * 99 in sent] == [kept]
