import subprocess
import sys

import pytest

from dawam.activities.llm.prices import context_window, cost, is_priced
from dawam.activities.llm.providers import PROVIDERS, Providers
from dawam.session.context.messages import Usage
from dawam.session.errors import UsageError
from support.provider import Say


@pytest.mark.parametrize("prefix", PROVIDERS)
async def test_every_row_of_the_table_completes_a_turn_with_its_key(server, ask, prefix):
    server.script = [Say("ok")]
    assert (await ask(f"{prefix}:a/b:c")).text == "ok"
    assert server.requests[0].model == "a/b:c"
    assert server.requests[0].headers["authorization"] == f"Bearer {server.key}"


@pytest.mark.parametrize("prefix", ["chat", "ollama"])
async def test_local_server_needs_no_key_and_gets_no_other_providers(server, ask, monkeypatch, prefix):
    monkeypatch.delenv(PROVIDERS[prefix].key_variable)
    server.script = [Say("ok")]
    await ask(f"{prefix}:m")
    assert "authorization" not in server.requests[0].headers


async def test_pasted_whitespace_a_trailing_slash_and_a_query_do_no_harm(server, ask, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", f" {server.key}\r\n")
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1/?api-version=1\n")
    server.script = [Say("ok")]
    assert (await ask("openai:m")).text == "ok"


@pytest.mark.parametrize("model", ["gpt-5", "openai:", "openai: ", ":m", "opnai:m", ""])
def test_wrong_model_lists_the_prefixes(server, model):
    with pytest.raises(UsageError, match=r"PROVIDER:NAME.*anthropic, chat.*mine"):
        Providers({"mine": object()}).resolve(model)


@pytest.mark.parametrize(
    ("model", "variable", "value"),
    [
        ("chat:m", "DAWAM_CHAT_BASE_URL", ""),
        ("anthropic:m", "ANTHROPIC_API_KEY", " "),
        ("gemini:m", "GEMINI_API_KEY", "hidden\nvalue"),
        ("openai:m", "OPENAI_API_KEY", "“hidden”"),
        *(
            ("openai:m", "OPENAI_BASE_URL", address)
            for address in ("hidden:80/v1", "ftp://hidden", "http://", "http://hidden:x", "http://hidden:99999")
        ),
    ],
)
def test_missing_or_unusable_setting_is_named_but_not_repeated(server, monkeypatch, model, variable, value):
    monkeypatch.setenv(variable, value)
    with pytest.raises(UsageError, match=variable) as caught:
        Providers().resolve(model)
    assert "hidden" not in str(caught.value)


def test_applications_own_adapter_overrides_a_built_in_one(server):
    mine = object()
    providers = Providers({"mine": mine, "openai": mine})
    assert providers.resolve("mine:a:b") == (mine, "a:b")
    assert providers.resolve("openai:m") == (mine, "m")


def test_cost_prices_cached_tokens_apart():
    usage = Usage(input_tokens=100_000, cache_read_tokens=60_000, cache_write_tokens=30_000, output_tokens=1000)
    per_million = 10_000 * 3 + 60_000 * 0.3 + 30_000 * 3.75 + 1000 * 15
    assert cost("anthropic:claude-sonnet-4-5", usage) == pytest.approx(per_million / 1e6)
    assert context_window("openai:gpt-4o") == 128_000


def test_window_is_what_a_prompt_may_fill():
    expected = {
        **dict.fromkeys(["openai:gpt-5", "openai:gpt-5-mini-2025-08-07", "openai:gpt-5.3-codex"], 272_000),
        **dict.fromkeys(["openrouter:openai/gpt-5.2", "openrouter:~openai/gpt-mini-latest"], 272_000),
        **dict.fromkeys(["openai:gpt-5.5", "openai:gpt-6-sol", "openrouter:openai/gpt-5.4"], 922_000),
        **dict.fromkeys(["openai:gpt-5-chat-latest", "openai:gpt-5.2-chat-latest"], 128_000),
        **dict.fromkeys(["openai:gpt-4.1", "anthropic:claude-haiku-5-5"], 1_000_000),
        "openai:o3": 200_000,
    }
    assert {model: context_window(model) for model in expected} == expected


@pytest.mark.parametrize("model", ["openai:gpt-4o", "gemini:gemini-2.5-pro", "deepseek:deepseek-chat"])
def test_impossible_cache_counts_still_have_a_cost(model):
    assert is_priced(model)
    assert cost(model, Usage(input_tokens=10, cache_read_tokens=50, cache_write_tokens=50)) > 0


@pytest.mark.parametrize("model", ["openai:unheard-of", "openai:whisper-1", "chat:gpt-4o", "ollama:gpt-4o", "mine:x"])
def test_unknown_price_is_never_zero(model):
    assert not is_priced(model)
    assert cost(model, Usage(input_tokens=10, output_tokens=10)) is None


@pytest.mark.slow
def test_local_model_has_no_window_and_does_not_load_the_price_tables():
    code = """
import sys
from dawam.activities.llm import prices, providers
print(prices.context_window("chat:gpt-4o"), prices.is_priced("ollama:x"), "genai_prices" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "None False False\n"
