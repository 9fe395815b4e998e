"""What `keep` names stays within a budget, and what the agent fetched again stays through the next cut."""

import json

import pytest

from better_compact import Compactor, InvalidInput
from better_compact.settings import SettingsSource
from support.cuts import after_cuts, both_ways, cut_again, extend, view_after
from support.steps import Call, Prompt, edit, log, shell, source

TASK = Prompt("Tidy up.")
SCHEMA = log(1, 40)


@pytest.mark.parametrize(
    ("pattern", "call", "stays"),
    [
        ("describe_table", Call("mcp__db__describe_table", {"table": "a"}, SCHEMA), True),
        ("mcp__DB__*", Call("mcp__db__describe_table", {"table": "a"}, SCHEMA), True),
        ("mcp__wiki__*", Call("mcp__db__describe_table", {"table": "a"}, SCHEMA), False),
        ("*.sql", Call("Read", {"file_path": "/p/db/a.sql"}, SCHEMA), True),
        ("db/**/*.sql", shell("cd /p && cat db/a.sql", SCHEMA), True),
        ("db/", Call("Read", {"file_path": "C:\\p\\db\\new\\a.sql"}, SCHEMA), True),
        ("/db/", Call("Read", {"file_path": "/p/db/a.sql"}, SCHEMA), True),
        ("app/[id]/*.sql", Call("Read", {"file_path": "/p/app/[id]/a.sql"}, SCHEMA), True),
        ("db/*.sql", Call("Read", {"file_path": "/p/mydb/a.sql"}, SCHEMA), False),
    ],
)
def test_the_results_of_a_listed_tool_or_path_stay(tmp_path, pattern, call, stays):
    request = after_cuts(tmp_path, [TASK, call], keep=[pattern], cuts=2).turns[-1].request
    assert (SCHEMA in [each.text for each in request.results]) is stays


def test_a_listed_file_that_the_agent_has_changed_is_shown_as_it_stands(tmp_path):
    read = Call("Read", {"file_path": "/p/a.sql"}, source(1, 40))
    text = view_after(tmp_path, TASK, read, edit("/p/a.sql", "handle_1_7(", "renamed("), keep=["*.sql"], cuts=2)
    assert source(1, 40).replace("handle_1_7(", "renamed(") in text and "handle_1_7(" not in text


def test_only_the_newest_listed_results_stay_if_all_would_not_fit(tmp_path):
    calls = [Call("query", {"page": n}, log(n, 100)) for n in range(40)]
    request = after_cuts(tmp_path, [TASK, *calls], keep=["query"], window=30_000).turns[-1].request
    assert calls[-1].output in request.text and calls[0].output not in request.text and request.tokens < 15_000


@pytest.mark.parametrize("keep", ["*.md", [""], [3], ["a"] * 201])
def test_anything_but_a_short_list_of_patterns_is_refused(tmp_path, keep):
    with pytest.raises(InvalidInput, match="keep must be a list"):
        Compactor(window=10_000, home=tmp_path, keep=keep)
    (tmp_path / "settings.json").write_text(json.dumps({"keep": keep}))
    assert "keep must be a list" in SettingsSource(home=tmp_path).load().problems[0]


def test_the_setting_reaches_the_engine(tmp_path):
    (tmp_path / "settings.json").write_text('{"keep": ["docs/", "query"]}')
    assert SettingsSource(home=tmp_path).load().settings.options.keep == ("docs/", "query")


@both_ways
def test_what_was_fetched_again_stays_through_the_next_cut_and_no_longer(tmp_path, rewritten):
    manual = shell("man rows", source(1, 40))
    agent = after_cuts(tmp_path, [TASK, manual], rewritten=rewritten)
    assert manual.output not in agent.turns[-1].request.text
    extend(agent, [manual])
    assert manual.output in cut_again(agent, rewritten=rewritten)
    assert manual.output not in cut_again(agent, rewritten=rewritten, start=3_000)
