"""What is known of a model, by its name."""

import pytest

from better_compact import Compactor
from better_compact.core.rules import Rule
from better_compact.formats.model_table import is_assumed, known_window, list_prices, model_info
from better_compact.formats.models import binds_reasoning, rules_of, usual_cache_ttl


@pytest.mark.parametrize(
    ("spelling", "model"),
    [
        ("us.anthropic.claude-sonnet-4-5-20250929-v1:0", "claude-sonnet-4-5"),
        ("bedrock/global.anthropic.claude-opus-4-6-v1", "claude-opus-4-6"),
        ("arn:aws:bedrock:us-east-1:1:inference-profile/us.anthropic.claude-opus-5-5", "claude-opus-5-5"),
        ("claude-opus-4-5@20251101", "claude-opus-4-5"),
        ("openrouter/anthropic/claude-opus-5.5:nitro", "claude-opus-5-5"),
        ("anthropic:claude-fable-5-1", "claude-fable-5-1"),
        ("gemini/gemini-2.5-pro", "gemini-2.5-pro"),
        ("google-gla:gemini-2.5-flash", "gemini-2.5-flash"),
        ("openai:gpt-5", "gpt-5"),
        ("azure/o3", "o3"),
    ],
)
def test_a_gateways_spelling_names_the_same_model(spelling, model):
    assert model_info(spelling).id == model
    assert known_window(spelling) == known_window(model) > 0


@pytest.mark.parametrize(
    ("model", "line"), [("claude-opus-5-9", "opus"), ("claude-haiku-7", "haiku"), ("gpt-6.9-sol", "sol")]
)
def test_a_model_newer_than_the_table_is_assumed_to_be_like_its_line(model, line):
    assert is_assumed(model)
    assert line in model_info(model).id
    assert known_window(model) == model_info(model).context_window
    assert not is_assumed(model_info(model).id)


@pytest.mark.parametrize("model", ["local-model", "qwen3-coder", "gemini-9-tts", "glm-4-9b", ""])
def test_nothing_is_assumed_of_a_model_with_no_relative(model):
    assert known_window(model) is None
    assert not is_assumed(model)


@pytest.mark.parametrize("model", ["gpt-5", "gpt-5.2", "gpt-5.3-codex", "gpt-5.4-mini", "openai/gpt-5-2025-08-07"])
def test_gpt_5_is_cut_below_its_input_limit(model, tmp_path):
    report = Compactor(model, home=tmp_path).prepare([{"role": "user", "content": "Hi."}]).report
    assert report.trigger < report.window == 272_000


def test_prefix_binding_follows_the_model_under_any_name():
    assert all(map(binds_reasoning, ["claude-fable-5-1", "x/claude-5.5-opus", "Claude Opus 5.5", "claude-nova-6"]))
    assert not any(map(binds_reasoning, ["claude-opus-5", "claude-opus-5-20260801", "claude-3-7-sonnet", "gpt-5.6"]))


@pytest.mark.parametrize(
    "model",
    [
        "~anthropic/claude-opus-latest",
        "claude",
        "my-claude-deployment",
        "opus",
        "sonnet[1m]",
        "arn:aws:bedrock:us-east-1:1:application-inference-profile/a1b2c3",
    ],
)
def test_a_claude_of_unknown_version_is_taken_to_bind(model):
    assert binds_reasoning(model)
    assert rules_of(model) is Rule.REASONING_BINDS_PREFIX


@pytest.mark.parametrize(
    "model",
    [
        "deepseek-r1:14b",
        "deepseek-r1:latest",
        "deepseek-r1:7b-qwen-distill-q4_K_M",
        "ollama_chat/deepseek-r1",
        "deepseek-ai/DeepSeek-R1-Distill-Qwen-32B",
        "unsloth/DeepSeek-R1-GGUF",
        "glm-4.7-flash:q8_0",
        "gpt-oss:20b",
    ],
)
def test_local_weights_are_not_the_hosted_model(model):
    assert (known_window(model), usual_cache_ttl(model), list_prices(model, None)) == (None, None, None)
    assert rules_of(model) is Rule.NONE


@pytest.mark.parametrize("model", ["deepseek-r1", "deepseek/deepseek-r1:free", "gpt-oss-120b", "openai:gpt-5"])
def test_hosted_models_keep_their_facts(model):
    assert known_window(model) and list_prices(model, None)


@pytest.mark.parametrize(
    ("model", "speed", "factor"),
    [("claude-opus-5", "fast", 2), ("gpt-5.5", "priority", 2.5), ("gpt-5.5", "flex", 0.5), ("gpt-5.5", "other", 1)],
)
def test_speeds_have_their_own_prices(model, speed, factor):
    assert list_prices(model, 300, speed).at(1).read == pytest.approx(list_prices(model, 300).at(1).read * factor)


def test_fast_mode_may_be_part_of_the_name():
    assert list_prices("claude-opus-5-fast", 300) == list_prices("claude-opus-5", 300, "fast")


def test_cache_lifetimes_are_the_makers():
    assert list(map(usual_cache_ttl, ["claude-opus-5", "gpt-5.6-sol", "gpt-5.5", "kimi-k3"])) == [300, 1800, None, None]
    assert usual_cache_ttl("deepseek-v4-pro") >= 3_600
