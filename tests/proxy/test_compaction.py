import json
import time

import pytest

from better_compact import Compactor
from better_compact.store.folder import FolderStore
from support.dialects import AnthropicDialect, BindingDialect, ChatDialect, ResponsesDialect
from support.model_server import Fault, Reply, ToolCall, Usage, in_order, prefix_changes
from support.model_server.cache import markers
from support.proxy import Talk, reachable_from
from support.steps import Call, edit, log, read, shell

DIALECTS = [AnthropicDialect, ChatDialect, ResponsesDialect]


def is_compacted(request):
    return "Archive record" in request.text


def age_every_session(sandbox, seconds):
    sessions = FolderStore(sandbox.state).sessions
    for path in sessions.folder.glob("*.pulse"):
        pulse = json.loads(path.read_text())
        path.write_text(json.dumps(pulse | {"at": time.time() - seconds}))


def test_only_the_history_changes_and_all_of_it_can_be_recalled(start, server, sandbox):
    proxy = start()
    for dialect in DIALECTS:
        talk = Talk(dialect, x_future={"big": 2**70, "kept": [1.5, None]}).work(20)

        assert talk.send(proxy).status == 200

        request, key = server.requests[-1], talk.dialect.history_key
        assert request.tokens < 5_000
        assert {**request.body, key: None} == {**talk.fields, key: None}
        assert request.body[key][0] == talk.history[0]
        reachable = reachable_from(request.text, sandbox.state)
        assert all(output in reachable for output in talk.outputs)
    assert proxy.output.count(": compacted ") == 3


def test_prefix_holds_between_plans_and_across_a_restart(start, server, sandbox):
    proxy, talk = start(own_process=True), Talk(AnthropicDialect).work(20)
    talk.send(proxy)
    talk.work(1).send(proxy)

    proxy.restart()
    talk.work(1).send(proxy)

    assert is_compacted(server.requests[0])
    assert prefix_changes(server.requests) == []
    assert len(list(FolderStore(sandbox.state).sessions.all())) == 1


def test_conversations_that_open_alike_keep_their_own_plans(start, server, sandbox):
    proxy = start()
    first, second = Talk(ChatDialect).work(2), Talk(ChatDialect).work(2)
    second.seed = 1
    subagent = Talk(ChatDialect, seed=2)
    talks = [first, second, subagent]

    for _ in range(16):
        for talk in talks:
            talk.work(1).send(proxy, headers={"x-claude-code-session-id": "shared"})

    assert server.refusals == []
    for position in range(3):
        requests = server.agent_requests[position::3]
        assert 1 <= len(prefix_changes(requests)) <= 2
        assert max(request.tokens for request in requests) < 10_000
    store = FolderStore(sandbox.state)
    transcripts = [path.read_text() for path in store.archive.folder.glob("*.txt")]
    held = sorted([talk.outputs[3] in text for talk in talks] for text in transcripts)
    assert held == [[False, False, True], [False, True, False], [True, False, False]]
    assert Compactor(home=sandbox.state).search("job 2003 wrote", session="shared")


def test_fork_and_side_request_keep_the_parents_prefix(start, server):
    proxy, parent = start(), Talk(AnthropicDialect).work(20)
    parent.send(proxy)
    fork = Talk(AnthropicDialect).work(20)
    fork.seed = 1
    fork.work(1).send(proxy)
    parent.work(1).send(proxy)
    fork.work(1).send(proxy)

    opening, *later = server.requests
    assert all(prefix_changes([opening, request]) == [] for request in later)
    assert proxy.output.count(": compacted ") == 1


BY_SETTING = 7_200


@pytest.mark.parametrize(
    ("dialect", "fields", "lifetime"),
    [
        (AnthropicDialect, {}, 300),
        (AnthropicDialect, {"cache_control": {"type": "ephemeral", "ttl": "1h"}}, 3_600),
        (ResponsesDialect, {"model": "gpt-5.6"}, 1_800),
        (AnthropicDialect, {"model": "claude-opus-4-6", "cache_control": {"type": "ephemeral"}}, BY_SETTING),
    ],
)
def test_cuts_below_the_trigger_once_the_cache_is_cold(start, server, sandbox, dialect, fields, lifetime):
    if lifetime == BY_SETTING:
        sandbox.write(sandbox.state / "settings.json", {"idle": {"cacheTtlSeconds": lifetime}})
    proxy, talk = start(), Talk(dialect, **fields).work(7)
    talk.send(proxy)
    age_every_session(sandbox, lifetime - 100)
    talk.work(1, lines=2).send(proxy)
    age_every_session(sandbox, lifetime + 1)

    proxy.restart()
    talk.work(1, lines=2).send(proxy)

    assert [is_compacted(request) for request in server.requests] == [False, False, True]
    assert "(cold cache)" in proxy.output


def test_no_clock_tells_when_an_older_openai_cache_is_cold(start, server, sandbox):
    proxy, talk = start(), Talk(ChatDialect, model="gpt-4o").work(7)
    talk.send(proxy)
    age_every_session(sandbox, 100_000)

    talk.work(1, lines=2).send(proxy)

    assert not is_compacted(server.requests[-1])


def test_moving_cache_markers_are_kept_and_read_the_cache(start, server):
    proxy, talk = start(), Talk(AnthropicDialect).work(20)
    marker = {"type": "ephemeral"}
    talk.history[2]["content"][0]["cache_control"] = marker
    for _ in range(3):
        newest = talk.work(1, lines=5).history[-1]["content"][-1]
        newest["cache_control"] = marker
        talk.send(proxy)
        del newest["cache_control"]

    assert [sum(len(markers(block)) for block in request.blocks) for request in server.requests] == [2, 2, 2]
    assert server.requests[-1].usage.cache_read == server.requests[-2].tokens


def test_reported_usage_moves_the_trigger(start, server):
    proxy = start("--preset", "light", window=20_000)
    for seed, (dialect, stream) in enumerate((dialect, stream) for dialect in DIALECTS for stream in (False, True)):
        server.script = in_order(Reply("Dense.", usage=Usage(17_500, cache_read=17_000)))
        talk = Talk(dialect, seed=seed, stream=stream, stream_options={"include_usage": True}).work(14)

        talk.send(proxy)
        talk.work(1, lines=2).send(proxy)

        assert [is_compacted(request) for request in server.requests[-2:]] == [False, True], (dialect, stream)


@pytest.mark.parametrize(("headers", "is_cut"), [({}, False), ({"x-codex-turn-metadata": "{}"}, True)])
def test_a_stated_window_is_codexs_too_and_it_is_cut_a_step_before_it_would_summarize(start, server, headers, is_cut):
    proxy, talk = start("--preset", "light", window=40_000), Talk(ResponsesDialect).work(41)

    talk.send(proxy, headers=headers)

    assert is_compacted(server.requests[0]) == is_cut


def test_too_long_refusal_is_answered_with_a_deeper_cut(start, server):
    proxy, server.window = start(window=100_000), 8_000
    for seed, dialect in enumerate(DIALECTS):
        server.requests.clear()
        talk = Talk(dialect, seed=seed, model=f"model-{seed}").work(14)

        assert talk.send(proxy).status == 200
        assert talk.work(1, lines=2).send(proxy).status == 200

        assert [bool(request.refusal) for request in server.requests] == [True, False, False]


def test_second_refusal_reaches_the_client(start, server):
    server.script = lambda request: Fault(400, message="prompt is too long")

    response = Talk(AnthropicDialect).work(8).send(start())

    assert (response.status, response.json["error"]["message"]) == (400, "prompt is too long")
    first, second = server.requests
    assert second.tokens < first.tokens


def test_unknown_window_is_told_once_and_learned_from_a_refusal(start, server):
    proxy, server.window = start(window=None), 8_000
    talk = Talk(AnthropicDialect)

    assert [talk.work(2).send(proxy).status for _ in range(14)] == [200] * 14

    assert len(server.refusals) == 1
    assert proxy.output.count("--window") == 1


def test_thinking_bound_to_a_lost_plan_is_dropped_on_refusal(start, server):
    server.anthropic.binds_thinking = True
    server.script = lambda request: Reply(calls=[ToolCall("Bash", {})], thinking="Next job.")
    proxy, talk = start(), Talk(BindingDialect)
    for step in range(4):
        content = talk.send(proxy).json["content"]
        results = talk.dialect.results([(content[-1]["id"], shell("./job", log(step, 5)))])
        talk.history += [{"role": "assistant", "content": content}, *results]
    talk.history[2]["content"][0]["content"] = "Edited by the client."

    assert talk.send(proxy).status == 200

    assert len(server.refusals) == 1
    assert server.requests[-1].of_kind("thinking") == []


def test_shadow_changes_nothing_and_reports_the_saving(start, server, sandbox):
    proxy, talk = start("--shadow", own_process=True), Talk(AnthropicDialect).work(20)
    talk.send(proxy)
    talk.work(1).send(proxy)

    assert proxy.stop() == 0

    assert server.requests[-1].body["messages"] == talk.history
    assert "would have compacted" in proxy.output
    assert "would have saved" in proxy.output
    assert "Would have saved about" in proxy.output
    assert not sandbox.state.exists()
    assert list((sandbox.root / "tmp").iterdir()) == []


def test_settings_apply_without_a_restart(start, server, sandbox):
    proxy, talk = start(), Talk(AnthropicDialect).work(20)
    sandbox.write(sandbox.state / "settings.json", {"automatic": False})
    talk.send(proxy)
    sandbox.write(sandbox.state / "settings.json", {})
    talk.send(proxy)

    assert [is_compacted(request) for request in server.agent_requests] == [False, True]


def test_unwritable_store_sends_the_request_unchanged_and_says_so_once(start, server, sandbox):
    sandbox.state.write_text("A file stands where the store should.")
    proxy, talk = start(), Talk(AnthropicDialect).work(20)

    assert [talk.work(1).send(proxy).status for _ in range(3)] == [200] * 3

    assert server.requests[-1].body["messages"] == talk.history
    assert proxy.output.count("Cannot use the store") == 1


def test_what_cannot_fit_is_named_once_and_left_to_the_provider(start, server):
    proxy, server.window = start(), 10_000
    talk = Talk(AnthropicDialect, system=log(0, 900)).work(2)

    assert [talk.work(1).send(proxy).status for _ in range(2)] == [400, 400]

    assert len(server.requests) == 2
    assert proxy.output.count("system prompt and tool definitions") == 1


def test_unreadable_message_goes_out_after_the_last_valid_plan(start, server):
    proxy, talk = start(), Talk(ChatDialect).work(20)
    talk.send(proxy)
    talk.history.append({"role": "narrator", "content": "From a later API."})

    talk.send(proxy)
    talk.work(1).send(proxy)

    assert prefix_changes(server.requests) == []
    assert server.requests[1].body["messages"][-1]["role"] == "narrator"
    assert proxy.output.count("Warning") == 1


def test_keep_and_the_workspace_reach_the_cut(start, server, sandbox):
    sandbox.write(sandbox.state / "settings.json", {"keep": ["rules.md"]})
    path = sandbox.write(sandbox.project / "app.py", "LIMIT = 2\nRETRIES = 9\n")
    talk = Talk(AnthropicDialect)
    looked = Call("Read", {"file_path": str(path)}, "1\tLIMIT = 1\n2\tRETRIES = 3")
    for number, call in enumerate([read("rules.md", last=20), looked, edit(str(path), "LIMIT = 1", "LIMIT = 2")]):
        reply = Reply(calls=[ToolCall(call.name, call.arguments, f"early_{number}")])
        talk.history += talk.dialect.step(talk.dialect.request([]), reply, [(f"early_{number}", call)])

    talk.work(36).send(start("--workspace", sandbox.project, window=30_000))

    sent = server.requests[0].text
    assert is_compacted(server.requests[0]) and read("rules.md", last=20).output in sent
    assert f"Changed on disk since you saw them: {path}" in sent and "RETRIES = 3" not in sent


@pytest.mark.parametrize(
    ("settings", "headers"), [({"cacheReadWeight": 0.025}, {}), ({}, {"anthropic-beta": "oauth-2025-04-20"})]
)
def test_cuts_come_later_where_a_cached_token_counts_for_less(start, server, sandbox, settings, headers):
    def requests_before_a_cut(seed, headers):
        talk = Talk(AnthropicDialect, seed=seed, model="claude-sonnet-4-5", cache_control={"type": "ephemeral"})
        for count in range(40):
            talk.work(1, lines=600).send(proxy, headers=headers)
            if is_compacted(server.requests[-1]):
                return count
        return 40

    proxy = start(window=1_000_000)
    at_list_prices = requests_before_a_cut(0, {})
    sandbox.write(sandbox.state / "settings.json", settings)

    assert requests_before_a_cut(1, headers) > at_list_prices
