"""Providers' refusals, in their own words."""

import pytest

from better_compact.core.rules import Payload, Rule
from better_compact.formats.refusals import StaleThinking, TooLong, TooManyBytes, refusal_in


@pytest.mark.parametrize(
    ("words", "window"),
    [
        ("prompt is too long: 210000 tokens \\u003e 200000 maximum", 200_000),
        ("This model's maximum context length is 8192 tokens. However, your messages resulted in 9000 tokens.", 8_192),
        (
            "Input tokens exceed the configured limit of 272000 tokens. Your messages resulted in 300000 tokens.",
            272_000,
        ),
        ("Your request exceeded model token limit: 262144 (requested: 291351)", 262_144),
        ("prompt token count of 131835 exceeds the limit of 128000", 128_000),
        ("Range of input length should be [1, 129024]", 129_024),
        ("Input length 44000 exceeds the maximum allowed input length of 30,000 tokens", 30_000),
        ("Input length (265330) exceeds model's maximum context length (262144).", 262_144),
        ("The input token count (1196265) exceeds the maximum number of tokens allowed (1048575)", 1_048_575),
        ("This model's maximum prompt length is 131072 but the request contains 537812 tokens", 131_072),
        ("The input (70000 tokens) is longer than the model's context length (65536 tokens).", 65_536),
        (
            "Prompt contains 40000 tokens and 0 draft tokens, too large for model with 32768 maximum context length",
            32_768,
        ),
        ("Prompt has 9,000 tokens, but the configured context size is 8,192 tokens", 8_192),
        ("request (9000 tokens) exceeds the available context size (4096 tokens), try increasing it", 4_096),
        ("Request too large for model `x` on tokens per minute (TPM): Limit 6000, Requested 9000", 6_000),
        ("prompt too long; exceeded max context length by 1200 tokens", None),
        ('{"code":"1261","message":"Prompt exceeds max length"}', None),
        ("Please reduce the length of the messages or completion.", None),
        ("invalid params, context window exceeds limit (2013)", None),
        ("Input is too long for requested model.", None),
        ('{"code": "model_context_window_exceeded"}', None),
    ],
)
def test_too_long_is_known_with_the_limit_that_it_states(words, window):
    assert refusal_in(400, words.encode()) == TooLong(window)


@pytest.mark.parametrize(
    ("words", "refusal"),
    [
        ("input length and `max_tokens` exceed context limit: 190000 + 32000 > 200000", TooLong(200_000, True)),
        (
            "This model's maximum context length is 32768 tokens. However, you requested 8192 output tokens and your "
            "prompt contains at least 24577 input tokens, for a total of at least 32769 tokens.",
            TooLong(32_768, True),
        ),
        (
            "You passed 24577 input tokens and requested 8192 output tokens. However, the model's context length is "
            "only 32768 tokens, resulting in a maximum input length of 24576 tokens.",
            TooLong(32_768, True),
        ),
        ("This request has too many images, exceeding the maximum of 50 allowed", Payload("image/", most=50)),
        ("Too much media: 0 document pages + 101 images > 100", Payload(most=100)),
        ("At most 4 image(s) may be provided in one request.", Payload("image/", most=4)),
        ("Exceeded maximum number of images (50) allowed in the request.", Payload("image/", most=50)),
        ("image dimensions exceed max allowed size for many-image requests: 2000 pixels", Payload("image/", most=20)),
        ("A maximum of 100 PDF pages may be provided.", Payload("application/pdf", most=100)),
        ("image exceeds 5 MB maximum: 6000000 bytes > 5242880 bytes", Payload("image/", largest=5_000_000)),
        ("decoded body exceeds 50331648 bytes", TooManyBytes(50_331_648)),
        ("Invalid `signature` in `thinking` block", StaleThinking()),
        ("Unexpected role 'user' after role 'tool'", Rule.ROLES_ALTERNATE),
        (
            "The `reasoning_content` in the thinking mode must be passed back to the API.",
            Rule.REASONING_STAYS_WITH_REPLY,
        ),
        ("Invalid value for 'tools[0].search_context_size'", None),
        ("tools.0.name: string too long", None),
        ("max_tokens: 200000 > 64000, which is the maximum allowed number of output tokens", None),
        ("ThrottlingException: Too many tokens, please wait before trying again.", None),
        ("Daily token limit exceeded. Limit: 100000", None),
        ("Your quota is spent: token limit reached, limit: 500000", None),
    ],
)
def test_other_refusals_say_what_to_change(words, refusal):
    found = refusal_in(400, words.encode())

    assert (type(found), found) == (type(refusal), refusal)
