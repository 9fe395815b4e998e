"""What the plugin is told to move out of view, for one past or another."""

import json
import time
from datetime import UTC, datetime
from pathlib import Path

import pytest

from better_compact.core.descriptions import called_for, short_line
from better_compact.hosts.claude_code import listings, trimming
from better_compact.hosts.claude_code.evidence import History
from support.claude_history import (
    add_agent,
    add_past,
    add_session,
    add_skill,
    attachment,
    description,
    prompt,
    reply,
    skill_list,
    write_old,
)

TOOLS = ["Read", "Edit", "Bash", "AskUserQuestion", "Skill", "Agent", "ToolSearch", "Workflow", "Monitor"]
SKILLS = {"audit": "zeppelins", "deploy": "narwhals", "kit:lint": "ocelots"}


@pytest.fixture
def config(throwaway_home):
    return throwaway_home / ".claude"


@pytest.fixture
def ask(config, tmp_path):
    def ask(method, session="new", **fields):
        place = {"session": session, "project": str(tmp_path), "file": str(config / f"projects/-here/{session}.jsonl")}
        answer = json.loads(trimming.answer(json.dumps({"method": method, **place, **fields}).encode()))
        assert "error" not in answer, answer
        return answer

    return ask


@pytest.fixture
def choose(ask):
    return lambda **fields: ask("choose", **{"tools": TOOLS, "commands": list(SKILLS), "hasBegun": False, **fields})


@pytest.fixture
def unused(choose):
    return lambda **fields: {name for names in choose(**fields)["choice"]["unused"].values() for name in names}


@pytest.mark.parametrize("past", [{"sessions": 9, "requests": 50}, {"requests": 19}, {"days": 31}])
def test_without_evidence_nothing_changes(config, choose, past):
    add_past(config, **past)
    choice = choose()["choice"]
    assert choice["unused"] == {} and "10 sessions and 200 requests" in choice["reason"]


def test_forks_and_the_lines_of_one_reply_are_no_further_evidence(config, unused):
    first, *_ = [add_session(config, *[reply()] * 2, requests=21) for _ in range(9)]
    write_old(first.with_stem("fork"), first.read_text(), days=1)
    assert not unused()
    add_session(config, requests=1)
    assert not unused()
    add_session(config, requests=1)
    assert unused() == {"Workflow", "Monitor", *SKILLS}


@pytest.mark.parametrize(
    ("use", "name"),
    [
        (reply(("Workflow", {})), "Workflow"),
        (reply(("Skill", {"skill": "audit"})), "audit"),
        (reply(("Skill", {"skill": "/lint"})), "kit:lint"),
        (prompt("<command-message>deploy</command-message>\n<command-name>/deploy</command-name>"), "deploy"),
        (reply(("Agent", {"subagent_type": "tester", "prompt": "Half a pair: \ud83d"})), "tester"),
    ],
)
@pytest.mark.parametrize("where", ["appended", "in a subagent", "with a BOM and CRLF"])
def test_one_use_brings_a_thing_back(config, unused, use, name, where):
    add_agent(config, "tester", "tapirs")
    path, *_ = add_past(config)
    before, line = unused(), json.dumps(use)
    if where == "appended":
        for half in (line[:40], f"{line[40:]}\n"):
            assert unused() == before
            with path.open("a") as file:
                file.write(half)
    elif where == "in a subagent":
        write_old(path.with_suffix("") / "subagents/agent-1.jsonl", f"{line}\n", days=0)
    else:
        write_old(path.with_stem("other"), f"\ufeff{line}\r\n\r\nnot json\r\n[]\r\n", days=0)
    assert before - unused() == {name}


def test_a_use_outlasts_a_rewrite_that_drops_its_call(config, unused):
    path = add_past(config, requests=21)[0]
    plain = path.read_text()
    path.write_text(plain + json.dumps(reply(("Workflow", {}))) + "\n")
    assert "Workflow" not in unused()
    path.write_text(plain)
    assert "Workflow" not in unused() and "Monitor" in unused()


def test_what_is_new_or_was_just_edited_stays_whole(config, unused, tmp_path):
    old = {**SKILLS, "fresh:a": "b", "shared:a": "b"}
    add_past(config, skill_list(old), attachment("prompt_snapshot", tools=[{"name": "Workflow"}]))
    add_session(config, skill_list({**old, "newcomer": "x"}, days=2), days=2)
    add_skill(config, "deploy", "narwhals", days=6)
    installs = {
        "kit@market": [{"installedAt": "2020-01-01T00:00:00Z"}],
        "fresh@market": [{"installedAt": datetime.now(UTC).isoformat()}],
        "shared@market": [{"installedAt": "2020-01-01T00:00:00Z", "projectPath": str(tmp_path)}],
    }
    write_old(config / "plugins/installed_plugins.json", json.dumps({"plugins": installs}))
    assert unused(commands=[*old, "newcomer", "never-listed"]) == {"Workflow", "audit", "kit:lint"}


def test_what_we_moved_is_not_taken_for_new_in_the_next_session(config, unused):
    add_agent(config, "tester", "tapirs")
    add_past(config)
    before = unused()
    deferred = attachment("deferred_tools_delta", addedNames=["Workflow", "Monitor"])
    agents = attachment("agent_listing_delta", addedTypes=["tester"], addedLines=[])
    add_session(config, deferred, agents, {"type": "api-request-shape", "shape": {"tools": [{"name": "Read"}]}}, days=0)
    assert unused() == before


def test_no_tool_is_deferred_where_the_search_is_off_or_depends_on_it(config, unused, monkeypatch):
    add_past(config)
    assert unused(tools=["Read", "Workflow"]) == set(SKILLS)
    monkeypatch.setenv("ENABLE_TOOL_SEARCH", "auto:20")
    assert unused() == set(SKILLS)


def test_the_setting_turns_it_off_and_nothing_is_read(config, choose, throwaway_home):
    add_past(config)
    write_old(throwaway_home / ".better-compact/settings.json", '{"trimUnused": false}')
    choice = choose()["choice"]
    assert choice["unused"] == {} and choice["reason"] == "trimUnused is off"
    assert not (throwaway_home / ".better-compact/unused").exists()


def test_a_resume_keeps_its_choice_and_a_session_that_began_without_one_gets_none(config, choose, unused):
    add_past(config)
    assert not unused(hasBegun=True)
    first = choose()
    Path(first["path"]).write_text(json.dumps(first["choice"]))
    add_session(config, reply(("Workflow", {})))
    assert "Workflow" in unused(hasBegun=True) - unused(session="later")


def test_a_past_that_takes_long_to_read_holds_nothing_up(config, ask, choose, unused, monkeypatch):
    add_past(config)
    monkeypatch.setattr(trimming, "_WAIT_SECONDS", 0)
    assert choose()["isBehind"] and not unused()
    ask("catch-up")
    assert "Workflow" in unused()


def test_only_names_and_counts_are_stored_and_they_go_with_the_hosts_files(config, choose, throwaway_home):
    home, secret = throwaway_home / ".better-compact", "hunter2"
    paths = add_past(config, prompt(secret), reply(("Bash", {"command": secret})), skill_list({"audit": secret}))
    history = History(config, home)
    choose()
    (stored,) = history.folder.iterdir()
    assert "audit" in stored.read_text() and secret not in stored.read_text() and "elsewhere" not in stored.read_text()
    choices = [write_old(history.choice_file(path.stem), "{}", days=2) for path in paths]
    for path in paths[1:]:
        path.unlink()
    assert History(config, home).read(time.time(), 10).sessions == 1
    assert set(history.folder.iterdir()) == {stored, choices[0]}


def test_lists_keep_every_name_their_frame_and_the_projects_own(ask):
    long = description("tapirs")
    text = (
        f"Agents:\n- two words: {long}\nAn example:\n\n- x: y (Tools: Read, Edit)\n- own: {long} (Tools: *)\n"
        "- brief: Does little. Very little. (Tools: *)\n\nLaunch them together."
    )
    choice = {"unused": {"agent": ["two words", "own", "brief"]}}
    fields = {"choice": choice, "sources": {"own": "projectSettings"}, "prompt": "Hello.", "isSubagent": False}
    answer = ask("shorten", listing={"type": "agent_listing_delta", "text": text}, **fields)
    short = text.replace(f"{long}\nAn example:\n\n- x: y", short_line(long))
    assert answer["text"].startswith(f"{short}\n\n") and list(answer["shortened"]["agent"]) == ["two words"]
    again = ask("shorten", listing={"type": "agent_listing_delta", "text": answer["text"]}, **fields)
    assert again["text"] == answer["text"]


def test_a_skills_entry_may_have_several_lines_an_alias_or_no_description():
    text = "Skills:\n\n- a:b: One.\nTRIGGER two\n- bare\n- c (d): Three: four.\n\nA closing remark."
    assert listings.descriptions_in("skill", text) == {"a:b": "One.\nTRIGGER two", "bare": "", "c": "Three: four."}


@pytest.mark.parametrize("text", [description("x"), "word " * 80, "字" * 300, "e.g. a\nb " * 50])
def test_a_short_line_is_one_line_from_the_start_of_the_description(text):
    line = short_line(text)
    assert "\n" not in line and 20 < len(line) < 100 and " ".join(text.split()).startswith(line.removesuffix(" …"))


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("Is the Zeppelin late?", ["audit"]),
        ("Run lint, then /deploy.", ["deploy", "kit:lint"]),
        ("Please go on and fix what is missing.", []),
        ("Look at the repository.", []),
    ],
)
def test_a_prompt_calls_for_what_it_names_or_shares_a_rare_word_with(words, expected):
    about = {name: description(word) for name, word in (SKILLS | {"a": "b", "c": "d"}).items()}
    assert called_for(words, about, list(SKILLS)) == expected
