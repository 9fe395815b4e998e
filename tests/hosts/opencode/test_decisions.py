"""The child's answers, with no OpenCode and a clock of our own."""

import io
import itertools
import json

import pytest

from better_compact import InvalidInput
from better_compact.formats.conversation import Conversation
from better_compact.hosts.bridge.child import Mirrors
from better_compact.hosts.bridge.peer import Peer
from better_compact.hosts.bridge.protocol import Request
from better_compact.hosts.opencode import child
from better_compact.hosts.opencode.events import Facts
from better_compact.hosts.opencode.format import FORMAT
from better_compact.hosts.opencode.state import Model
from better_compact.store.folder import FolderStore
from support import opencode2_messages
from support.opencode_messages import assistant, filler, native_compaction, tool, user

CLAUDE = {"provider": "fake", "id": "scripted", "name": "claude-x", "limit": {"context": 70_000, "output": 8_000}}
START = 1_000_000


class Shim(Peer):
    def call(self, method, *_):
        return {"text": "A note."} if method == "repeat" else {"error": "No model is lent.", "status": 400}


class Plugin:
    """Calls the child as the shim does."""

    def __init__(self, folder):
        self.folder, self.now, self.model = folder, START, CLAUDE
        self.store = FolderStore(folder / "store")
        self.methods = child.methods(Mirrors(self.store, FORMAT, Shim(io.BytesIO())))
        self.revisions = itertools.count()

    def settings(self, **settings):
        (self.folder / ".opencode").mkdir(exist_ok=True)
        (self.folder / ".opencode/better-compact.json").write_text(json.dumps(settings))

    def call(self, method, history=None, **params):
        params = {"session": "s", "project": str(self.folder), "model": self.model, **params}
        if history is not None:
            changed = {str(at): message for at, message in enumerate(history)}
            params["delta"] = {"revision": next(self.revisions), "length": len(history), "changed": changed}
        return self.methods[method](Request(params))


@pytest.fixture
def plugin(tmp_path, monkeypatch, throwaway_home):
    (tmp_path / ".git").mkdir()
    plugin = Plugin(tmp_path)
    # Under `auto` these histories would be cut for their cost, whatever the cache's state.
    (throwaway_home / ".better-compact").mkdir()
    (throwaway_home / ".better-compact/settings.json").write_text('{"preset": "light"}')
    monkeypatch.setattr(child, "time", lambda: plugin.now)
    return plugin


def reply(*parts, at=START, usage=0, output=0, **info):
    time = {"created": at * 1000, "completed": (at + 5) * 1000}
    return assistant(*parts, time=time, tokens={"input": usage, "output": output}, **info)


def history(steps, **info):
    """About 4,000 tokens a step."""
    return [user("Go"), *(reply(tool("bash", filler(n, 270), command=f"run {n}"), **info) for n in range(steps))]


def test_a_session_left_open_is_compacted_a_minute_after_its_cache_expires(plugin):
    messages = history(9)
    assert not plugin.call("prepare", messages)["patches"]
    plugin.now = START + 350
    assert plugin.call("idle") == {"wait": 10, "due": False, "warnings": []}
    plugin.now = START + 361
    assert plugin.call("idle")["due"]
    assert plugin.call("idle", messages, busy=True)["wait"]
    assert plugin.call("idle", [*messages, reply("From another process", at=START + 300)])["wait"]
    assert not plugin.call("idle")["due"]
    done = plugin.call("idle", messages)
    assert done["patches"] and "cache has expired" in done["notice"]
    assert plugin.call("idle") == {"warnings": []}


@pytest.mark.parametrize(
    ("latest", "settings", "is_cut"),
    [
        ({"error": {"name": "APIError"}}, {}, True),
        ({"error": {"name": "MessageAbortedError"}}, {}, False),
        ({"modelID": "another"}, {}, True),
        ({}, {}, False),
        ({"error": {"name": "APIError"}}, {"compaction": {"idle": {"enabled": False}}}, False),
        ({"error": {"name": "APIError"}}, {"compaction": {"automatic": False}}, False),
    ],
)
def test_only_this_models_requests_that_arrived_keep_the_cache_warm(plugin, latest, settings, is_cut):
    plugin.settings(**settings)
    plugin.now = START + 400
    result = plugin.call("prepare", [*history(9), reply("Later", at=START + 200, **latest), user("Next")])
    assert bool(result["patches"]) is is_cut


def test_a_model_that_the_session_has_not_used_is_cold(plugin):
    assert "cache has expired" in plugin.call("prepare", history(9, modelID="another"))["notice"]


def test_ask_asks_once_and_the_command_says_yes(plugin):
    plugin.settings(compress={"permission": "ask"})
    first, second = plugin.call("prepare", history(16)), plugin.call("prepare", history(16))
    assert "Run /better-compact" in first["notice"] and not (second["notice"] or first["patches"] or second["patches"])
    assert plugin.call("command", history(16), arguments="")["patches"]


def test_deny_makes_no_plan_and_archives_nothing(plugin):
    plugin.settings(compress={"permission": "deny"})
    assert not plugin.call("prepare", history(16))["patches"]
    assert "messages" not in plugin.call("native_input", messages=history(16))
    assert not plugin.store.archive.folder.exists() and not plugin.call("prompt")["goes_first"]


def test_turned_off_it_still_makes_an_outgrown_history_fit_the_native_summary(plugin):
    assert plugin.call("prepare", history(30))["patches"]
    plugin.settings(enabled=False)
    given = plugin.call("native_input", messages=history(30))["messages"]
    assert Conversation(FORMAT, given).history.tokens <= 31_000


def test_room_is_left_for_a_reply_as_long_as_the_sessions_longest(plugin):
    def trigger(session, output):
        plugin.settings(debug=True)
        return plugin.call("prepare", history(1, usage=9_000, output=output), session=session)["log"]["trigger"]

    assert trigger("a", 0) == 62_000 * 0.95
    assert trigger("b", 5_000) + 5_000 < 62_000


def test_a_session_older_than_the_plugin_counts_the_system_prompt_at_once(plugin):
    messages = history(10)
    assert not plugin.call("prepare", [*messages, reply("So", usage=48_000), user("Next")], session="a")["patches"]
    assert plugin.call("prepare", [*messages, reply("So", usage=60_000), user("Next")], session="b")["patches"]


def test_a_model_with_no_window_is_left_alone_with_a_warning(plugin):
    plugin.model = {**CLAUDE, "limit": {"context": 0, "output": 0}}
    result = plugin.call("prepare", history(30))
    assert not result["patches"] and "limit.context" in result["warnings"][0]


@pytest.mark.parametrize(
    ("model", "threshold"),
    [
        (Model(context=200_000, output_limit=64_000), 168_000),
        (Model(context=400_000, input_limit=272_000, output_limit=128_000), 252_000),
        (Model(context=400_000, input_limit=272_000, reserved=50_000), 222_000),
        (Model(context=16_000), None),
    ],
)
def test_opencodes_threshold(model, threshold):
    assert model.native_threshold == threshold


@pytest.mark.parametrize(
    ("model", "usually", "is_assumed", "when_set"),
    [
        ({"sdk": "@ai-sdk/anthropic"}, "5:00 left", False, "5:00 left"),
        ({"sdk": "@ai-sdk/anthropic", "cacheTtl": "1h"}, "60:00 left", False, "60:00 left"),
        ({"sdk": "@ai-sdk/anthropic", "name": "other"}, "5:00 left", False, "0:09 left"),
        ({}, "5:00 left", True, "0:09 left"),
        ({"name": "gpt-5.6"}, "30:00 left", True, "0:09 left"),
        ({"name": "other"}, "not known", False, "0:09 left"),
    ],
)
def test_cache_lifetimes(plugin, model, usually, is_assumed, when_set):
    plugin.model = CLAUDE | model
    stats = plugin.call("command", history(1), arguments="stats")["text"]
    assert f"Prompt cache: {usually}." in stats and ("cache lifetime" in stats) == is_assumed
    plugin.settings(compaction={"idle": {"cacheTtlSeconds": 9}})
    assert f"Prompt cache: {when_set}." in plugin.call("command", history(1), arguments="stats")["text"]


def test_effort_falls_back_to_a_level_that_the_model_has():
    variants = Model(variant="xhigh", variants=("medium", "high", "xhigh")).variant_by_effort()
    assert variants == {"inherit": "xhigh", "low": None, "medium": "medium", "high": "high", "max": "high"}


def test_every_row_of_the_dialog_saves_what_it_shows(plugin):
    for row in plugin.call("dialog")["rows"]:
        text = next((choice for choice in row["choices"] if choice != row["text"]), "50")
        text = {"target_percent": "20", "max_tokens": "150,000"}.get(row["name"], text)
        assert "Saved in" in plugin.call("save", name=row["name"], text=text)
        assert {each["name"]: each["text"] for each in plugin.call("dialog")["rows"]}[row["name"]] == text
    with pytest.raises(InvalidInput, match="Give a whole number"):
        plugin.call("save", name="recent_tool_tokens", text="lots")
    with pytest.raises(InvalidInput):
        plugin.call("save", name="side_base_url", text="http://127.0.0.1:1")


def test_preset_cap_and_pins_by_command(plugin):
    def said(words, messages=()):
        return plugin.call("command", list(messages), arguments=words)["text"]

    said("preset auto")
    assert "Preset: auto. Choose one of: auto, light" in said("preset")
    assert "Max tokens: 30,000. Saved in" in said("max-tokens 30k")
    assert "Pinned: Docs/My Spec.md." in said("PIN @Docs/My Spec.md")
    stats = said("stats", history(2))
    assert "Preset auto: compacts when it pays, and at 30,000 at the latest." in stats
    assert all(words in stats for words in ("maxTokens is 30,000.", "Pinned: Docs/My Spec.md.", "cache lifetime."))
    assert plugin.call("prepare", history(9))["patches"]

    assert said("unpin Docs/My Spec.md") == "Nothing is pinned."
    assert "is not pinned" in said("unpin other.md")
    assert "Max tokens: off. Saved in" in said("max-tokens off")
    assert "Nothing was changed" in said("max-tokens lots") and "Nothing was changed" in said("preset huge")
    assert "Preset: light. Saved in" in said("preset Light")
    assert "Preset light: compacts at" in said("stats", history(2))


def test_attached_picture_and_text_are_named():
    opening = {
        "type": "text",
        "synthetic": True,
        "text": 'Called the Read tool with the following input: {"filePath":"/p/a.md"}',
    }
    picture = {"type": "file", "mime": "image/png", "url": "data:image/png;base64,AAAA"}
    message = user("See")
    message["parts"] += [opening, {**opening, "text": "1: Rule"}, {**picture, "filename": "mock-up.png"}, picture]

    assert [part.name for part in FORMAT.parts(message)] == ["", "", "/p/a.md", "mock-up.png", ""]


@pytest.mark.parametrize(
    ("limit", "compaction", "threshold"),
    [
        ({"context": 200_000}, {}, 170_000),
        ({"context": 400_000, "input": 70_000}, {}, 54_000),
        ({"context": 20_000}, {}, 17_000),
        ({"context": 200_000}, {"buffer": "25%"}, 150_000),
        ({"context": 200_000}, {"reserved": 50_000}, 150_000),
        ({"context": 200_000}, {"buffer": 900_000}, 170_000),
        ({"context": 200_000}, "malformed", 170_000),
        ({}, {}, None),
    ],
)
def test_the_threshold_of_version_2_follows_its_configuration(tmp_path, limit, compaction, threshold):
    (tmp_path / "opencode.jsonc").write_text(f"\ufeff// mine\r\n{json.dumps({'compaction': compaction})}")
    facts = Request({"project": str(tmp_path), "version": 2, "model": {"limit": limit}}).read(Facts)
    assert Model.described_in(facts).native_threshold == threshold


def test_a_request_that_keeps_the_cache_warm_puts_the_idle_cut_off(plugin):
    plugin.call("prepare", history(9))
    plugin.now = START + 361
    assert plugin.call("idle")["due"]
    assert not plugin.call("idle", repeatedAt=START + 240)["due"]


@pytest.mark.parametrize(
    ("summarized", "at"),
    [
        (lambda text: [*native_compaction(text), user("Next")], 1),
        (lambda text: [opencode2_messages.native_compaction(text), opencode2_messages.user("Next")], 0),
    ],
)
def test_a_line_about_the_archive_follows_a_native_summary_that_has_none(plugin, summarized, at):
    messages = summarized("## Objective")
    patches = plugin.call("prepare", messages)["patches"]

    assert list(patches) == [at] and patches[at][0] is None
    assert "call better_compact_recall" in FORMAT.parts(patches[at][1])[0].text
    assert plugin.call("prepare", messages, session="fork")["patches"] == patches
    assert not plugin.call("prepare", summarized("Call better_compact_recall for more."), session="older")["patches"]
    plugin.settings(enabled=False)
    assert not plugin.call("prepare", messages, session="off")["patches"]


def test_the_line_after_a_native_summary_leaves_a_plans_offers_in_place(plugin, monkeypatch):
    plugin.settings(compaction={"offerRecall": True})
    found = reply(tool("bash", f"{filler(99, 100)}\nsee parse_ledger_row here\n{filler(98, 100)}", command="run 99"))
    messages = [*native_compaction("## Objective"), user("Go"), found, *history(20)[1:]]
    assert plugin.call("prepare", messages)["notice"]
    messages += [user("What did parse_ledger_row do?")]
    at, repeated = len(messages) - 1, []
    offer = plugin.call("prepare", messages)["patches"][at]
    monkeypatch.setattr(Shim, "call", lambda _, method, params, *rest: repeated.append(params) or {"text": "A note."})

    plugin.call("prepare", [*messages, *history(12)[1:]])

    assert repeated[0]["patches"].get(at) == offer
