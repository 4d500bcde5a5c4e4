"""How much a model is allowed to write."""

import pytest

from dawam.activities.llm.base import ProviderError
from support.provider import Fail, Say

BEYOND_MODEL = "max_tokens: 128000 > 8192, which is the maximum allowed number of output tokens for this model"
BEYOND_WINDOW = "input length and `max_tokens` exceed context limit: {} + 64000 > 200000, decrease input length"
BEYOND_VLLM = (
    "'max_tokens' is too large: 32000. This model's maximum context length is 32768 tokens and your request has 2768 "
    "input tokens"
)


def limits(server):
    return [seen.body["max_tokens"] for seen in server.requests]


async def test_default_is_the_most_that_the_model_can_write(server, ask):
    expected = {
        "claude-3-haiku-20240307": 4096,
        "claude-3-5-haiku-latest": 8192,
        "claude-3-7-sonnet-20250219": 64_000,
        "claude-opus-4-20250514": 32_000,
        "claude-opus-4-1": 32_000,
        "claude-sonnet-4-0": 64_000,
        "claude-opus-4-5-20251101": 64_000,
        "us.anthropic.claude-sonnet-4-5-20250929-v1:0": 64_000,
        "claude-haiku-4-5": 64_000,
        "claude-haiku-5-5": 128_000,
        "claude-mythos-preview": 128_000,
        "claude-sonnet-4-6": 128_000,
        "claude-opus-5-6": 128_000,
        "unheard-of": 32_000,
    }
    server.script = lambda _: Say("ok")
    for name in expected:
        await ask(f"anthropic:{name}")
    assert dict(zip(expected, limits(server), strict=True)) == expected


@pytest.mark.parametrize(
    ("message", "chosen", "lower"),
    [
        (BEYOND_MODEL, None, 8192),
        ("Invalid max_tokens value, the valid range of max_tokens is [1, 8192]", None, 8192),
        ("`max_tokens` must be less than or equal to `8192`", None, 8192),
        (BEYOND_WINDOW.format(150_000), None, 50_000),
        (BEYOND_WINDOW.format(150_000), 64_000, 50_000),
        (BEYOND_VLLM, None, 30_000),
    ],
)
async def test_request_is_sent_again_under_the_limit_that_a_refusal_names(server, ask, message, chosen, lower):
    server.script = [Fail(400, message), Say("ok")]
    assert (await ask("anthropic:m", max_output_tokens=chosen)).text == "ok"
    assert limits(server)[1:] == [lower]


@pytest.mark.parametrize(("prompt", "requests"), [(190_000, 1), (150_000, 2)], ids=["nearly full", "refused again"])
async def test_prompt_that_leaves_no_room_is_overflow(server, ask, prompt, requests):
    server.script = lambda _: Fail(400, BEYOND_WINDOW.format(prompt))
    with pytest.raises(ProviderError) as caught:
        await ask("anthropic:m")
    assert (caught.value.kind, len(server.requests)) == ("overflow", requests)


async def test_chosen_limit_beyond_the_model_fails_and_names_the_flag(server, ask):
    server.script = [Fail(400, BEYOND_MODEL)]
    with pytest.raises(ProviderError, match=r"8192.*--max-output-tokens") as caught:
        await ask("anthropic:m", max_output_tokens=128_000)
    assert (caught.value.cause, limits(server)) == ("doubtful", [128_000])
