"""The real Claude Code, for a person with 60 skills and 12 agents who uses one of each."""

import json
import re
from dataclasses import replace

import pytest

from better_compact.hosts.claude_code.listings import BROUGHT
from support.claude_history import add_agent, add_past, add_session, add_skill, description, reply
from support.claude_plugin import ONLY_WHEN_ASKED, Running, calling, install, is_pruned, next_request, then
from support.hosts.base import require
from support.model_server import in_order, prefix_changes
from support.sandbox import HOSTS_BIN

pytestmark = pytest.mark.host

SKILLS = {f"skill-{number}": f"quagga{number}x" for number in range(60)} | {
    "skill-7": "zeppelins",
    "skill-9": "ocelots",
}
AGENTS = {f"agent-{number}": f"okapi{number}x" for number in range(12)} | {"agent-5": "narwhals"}
DEFERRED = {"ListAgents", "ReportFindings", "ScheduleWakeup", "Workflow"}
MODEL = "claude-opus-5-6"


@pytest.fixture
def host(claude_code):
    config = claude_code.config_dir
    for name, word in SKILLS.items():
        add_skill(config, name, word)
    for name, word in AGENTS.items():
        add_agent(config, name, word)
    add_past(config)
    add_session(config, reply(("Skill", {"skill": "skill-0"}), ("Agent", {"subagent_type": "agent-0"})))
    return claude_code.configure(model=MODEL)


def is_whole(request, word):
    return description(word) in request.text


def listed(request):
    return set(re.findall(r"^- ([\w:-]+)(?::|$)", request.text, re.M))


def as_cached(request):
    """The API puts a deferred tool where the search loads it, and not among the others."""
    return replace(request, blocks=[block for block in request.blocks if not block.raw.get("defer_loading")])


def is_delegated(request):
    return any("Subtask" in text for text in request.user_texts)


def test_what_is_unused_leaves_the_view_and_stays_in_reach(host, server, sandbox):
    add_skill(sandbox.project / ".claude", "the-projects", "tapirs")
    add_skill(host.config_dir, "just-edited", "lemurs", days=1)
    server.script = in_order()
    host.prompt("Hello.")
    (bare,) = server.agent_requests
    server.requests.clear()

    running = Running(install(host, ONLY_WHEN_ASKED, model=MODEL))
    first = running.say("Hello.")
    assert first.tokens <= 0.55 * bare.tokens, (first.tokens, bare.tokens)
    assert listed(first) == listed(bare) >= {*SKILLS, *AGENTS}
    assert set(bare.tool_names) - set(first.tool_names) == DEFERRED and all(name in first.text for name in DEFERRED)
    assert [word for word in (*SKILLS.values(), *AGENTS.values()) if word in first.text] == ["quagga0x", "okapi0x"]
    assert is_whole(first, "tapirs") and is_whole(first, "lemurs")
    assert first.body["system"][1:] == bare.body["system"][1:]

    task = {"description": "Look", "prompt": "Subtask on ocelots.", "run_in_background": False}
    main = in_order(
        calling("ToolSearch", query="select:ListAgents", max_results=1),
        calling("ListAgents"),
        calling("Skill", skill="skill-7"),
        calling("Agent", subagent_type="agent-5", **task),
    )
    server.script = lambda request: (in_order() if is_delegated(request) else main)(request)
    last = running.say("What about the zeppelin and the narwhals?")
    assert is_whole(last, "zeppelins") and is_whole(last, "narwhals") and not is_whole(last, "ocelots")
    assert "The steps of skill-7." in last.text and not any(result.raw.get("is_error") for result in last.results)
    (delegated,) = filter(is_delegated, server.agent_requests)
    assert "You are agent-5." in delegated.text and not DEFERRED & set(delegated.tool_names) - {"ListAgents"}
    assert is_whole(delegated, "ocelots") and "quagga1x" not in delegated.text and listed(delegated) >= {*SKILLS}
    assert running.say("And the zeppelins?").text.count(BROUGHT) == 1
    running.say("/better-compact:status")
    assert "ScheduleWakeup" in running.told and "skill-1," in running.told and "skill-0," not in running.told
    running.say("/better-compact:context")
    running.close()
    assert "apart from any cut" in running.told and "The fixed part, by source" in running.told
    own = host.session_files()[-1]
    fixed = json.loads(sandbox.ours("savings", own, "--json").stdout)["fixed_part"]
    assert sum(source["tokens"] for source in fixed["sources"]) == pytest.approx(first.tokens, rel=0.1)
    spared = (bare.tokens - first.tokens) * len(server.agent_requests)
    assert 0.75 * spared < fixed["tokens_saved"] < spared

    # Those uses change nothing for this session or its fork, whose prompts still bring descriptions.
    assert is_whole(next_request(host, "Now the ocelots."), "ocelots")
    assert is_whole(next_request(host, "Now quagga3x.", "--fork-session"), "quagga3x")
    assert prefix_changes([as_cached(each) for each in server.agent_requests if not is_delegated(each)]) == []

    running = Running(host)
    running.say("/clear")
    later = running.say("Hello.")
    assert is_whole(later, "zeppelins") and is_whole(later, "narwhals") and "ListAgents" in later.tool_names
    assert set(bare.tool_names) - set(later.tool_names) == DEFERRED - {"ListAgents"} and "okapi1x" not in later.text
    assert "\nWorkflow\n" in first.text and "\nWorkflow\n" in later.text
    then(host, [], 40_000)
    running.say("Read the parts on ocelots.")
    running.say("/compact")
    server.script = in_order()
    after_cut = running.say("Go on.")
    assert is_pruned(after_cut) and after_cut.tool_names == later.tool_names
    assert listed(after_cut) >= listed(later) and "quagga1x" not in after_cut.text
    assert is_whole(running.say("The ocelots again."), "ocelots")
    running.close()
    assert not server.refusals and not (sandbox.state / "errors.log").exists()


def test_under_an_organizations_guard_the_lists_stay_whole_and_no_prompt_repeats_them(host, server):
    server.script = in_order()
    running = Running(install(host, model=MODEL), "--managed-settings", json.dumps({"permissions": {"deny": ["X"]}}))
    first = running.say("Hello.")
    assert not DEFERRED & set(first.tool_names) and all(name in first.text for name in DEFERRED)
    assert running.say("What about zeppelins?").text.count(description("zeppelins")) == 1
    running.say("/better-compact:status")
    running.close()
    assert "ScheduleWakeup" in running.told and "skill-1" not in running.told


def test_the_oldest_release_asks_again_on_a_resume_and_gets_the_same_lists(host, server):
    host.executable = HOSTS_BIN / "claude-oldest"
    require(host.executable.exists(), "claude-oldest is not installed: run scripts/install-hosts")
    server.script = in_order(calling("Skill", skill="skill-9"))
    install(host, model=MODEL).prompt("What about zeppelins?")
    resumed = next_request(host, "And narwhals?")
    assert is_whole(server.agent_requests[0], "zeppelins") and is_whole(resumed, "narwhals")
    assert not is_whole(resumed, "ocelots") and "Workflow" not in resumed.tool_names
    assert prefix_changes(server.agent_requests) == []
