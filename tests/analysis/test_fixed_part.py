"""The fixed part by source, in `context` and `savings`."""

import json
import re

import pytest

from better_compact.core.tokens import estimate_tokens
from better_compact.hosts.claude_code import listings
from better_compact.hosts.claude_code.evidence import History
from support import corpus
from support.claude_history import add_session, attachment, description, reply, skill_list, write_old
from support.recorded import run

READ_PRICE, RULES = 0.3e-6, "Be brief. " * 300


@pytest.fixture
def config(throwaway_home):
    return throwaway_home / ".claude"


def facts(*names):
    return json.loads(run("savings", *names, "--json"))["fixed_part"]


def by_name(lines):
    return {line["name"]: line for line in lines}


def test_each_source_has_its_tokens_its_cost_and_its_last_use_in_any_project(config):
    path = add_session(
        config,
        skill_list({"audit": "zeppelins", "deploy": "narwhals", "kit:lint": "ocelots", "kit:test": "tapirs"}),
        attachment("agent_listing_delta", addedLines=[f"- tester: {description('lemurs')} (Tools: *)"]),
        attachment("instructions", files=[{"path": "/p/CLAUDE.md", "content": RULES}]),
        attachment("mcp_instructions_delta", addedNames=["claude.ai Slack"], addedBlocks=["Use threads. " * 50]),
        attachment("hook_success", hookEvent="SessionStart", content="The branch is main."),
        attachment("hook_success", hookEvent="Stop", content="This is never sent."),
    )
    add_session(
        config, reply(("Skill", {"skill": "deploy"}), ("Skill", {"skill": "lint"}), days=3), days=3, folder="-b"
    )
    fixed = facts(path)
    sources = by_name(fixed["sources"])
    assert sum(line["tokens"] for line in sources.values()) == pytest.approx(20_010, abs=20)
    assert fixed["dollars"] == pytest.approx(20 * 20_000 * READ_PRICE, rel=0.01)
    rules = sources["/p/CLAUDE.md"]
    assert rules["tokens"] == estimate_tokens(RULES) and rules["last_used"] is None
    assert rules["dollars"] == pytest.approx(20 * rules["tokens"] * READ_PRICE, rel=0.01)
    assert sources["hooks' output"]["tokens"] == estimate_tokens("The branch is main.")
    assert by_name(fixed["unused"]).keys() == {"MCP server claude_ai_Slack", "skill audit", "agent tester"}
    for output in (run("context", path), run("savings", path)):
        assert re.search(r"\n  skills +\d+ +\$0\.00  3 d ago\n", output)
        assert re.search(r"agent tester +\d+ +\$0\.00  deny Agent\(tester\) in /permissions", output)


def test_a_source_costs_only_while_it_is_there_and_a_forks_requests_count_once(config):
    rules = attachment("instructions", files=[{"path": "CLAUDE.md", "content": RULES}])
    boundary = {"type": "system", "subtype": "compact_boundary", "compactMetadata": {"trigger": "manual"}}
    path = add_session(config, reply(), rules, reply(), reply(), boundary, reply(), requests=0)
    fork = write_old(path.with_stem("fork"), path.read_text())
    line = by_name(facts(path, fork)["sources"])["CLAUDE.md"]
    assert line["dollars"] == pytest.approx(2 * estimate_tokens(RULES) * READ_PRICE) and line["tokens"] == 0


def test_the_saving_is_net_of_what_was_brought_back_or_loaded(config, throwaway_home):
    note = listings.note_of({"audit": description("zeppelins")})
    path = add_session(
        config,
        skill_list({"audit": "zeppelins"}),
        attachment("deferred_tools_delta", addedNames=["Workflow", "CronCreate"]),
        reply(),
        reply(("Workflow", {})),
        attachment("hook_additional_context", content=[note]),
        reply(),
        requests=0,
    )
    assert facts(path)["tokens_saved"] <= 0 and "has saved" not in run("savings", path)
    sizes = {"Workflow": 1_000, "CronCreate": 500}
    choice = {"shortened": {"skill": {"audit": 50}}, "deferred": ["Workflow"], "tool_tokens": sizes}
    write_old(History(config, throwaway_home / ".better-compact").choice_file(path.stem), json.dumps(choice))
    saved = 3 * 50 + 2 * 1_000 - estimate_tokens(note)
    assert facts(path)["saved"] == pytest.approx(saved * READ_PRICE)
    assert f"has saved {saved:,} tokens, apart from any cut" in run("context", path)


def test_names_cannot_drive_the_terminal_and_odd_lines_are_passed_over(config):
    odd = [attachment(kind, files=7, addedNames=3, addedLines=[1]) for kind in ("instructions", "agent_listing_delta")]
    path = add_session(config, *odd, attachment("instructions", files=[{"path": "\x1b]0;owned\x07", "content": RULES}]))
    for command in ("context", "savings"):
        assert r"\x1b]0;owned\x07" in run(command, path)


def test_a_rollout_tells_its_system_prompt_instructions_and_skills(tmp_path):
    fixed = facts(corpus.unpack("codex/entire-skills-8e0f4d.jsonl", tmp_path))
    sources = by_name(fixed["sources"])
    assert {"system prompt", "skills", "tools and the rest", "/Users/user/entire/skills/AGENTS.md"} == sources.keys()
    assert sources["skills"]["last_used"] and "enabled = false" in by_name(fixed["unused"])["skill imagegen"]["how"]
