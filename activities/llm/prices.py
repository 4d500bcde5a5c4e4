"""Prices and context windows, from the tables bundled with genai-prices.

The first look-up of a listed provider imports those tables, which takes most of a second.
"""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import TYPE_CHECKING

from dawam.session.budget.price import Price, cached_tokens
from dawam.session.context.messages import Usage

if TYPE_CHECKING:
    from genai_prices.types import PriceCalculation

# `chat:`, `ollama:` and an application's own prefixes can be any server, so a model's name says nothing there.
_LISTED_AS = {
    "openai": "openai",
    "anthropic": "anthropic",
    "openrouter": "openrouter",
    "deepseek": "deepseek",
    "gemini": "google",
    "fireworks": "fireworks",
}
# From GPT-5 on, OpenAI reserves 128,000 tokens of a window for output, and refuses a prompt that reaches into them.
# The tables give the whole window. They also give a chat model the window of its family, which is too large.
_SINCE_GPT_5 = re.compile(r"(openai:|openrouter:~?openai/)(ft:)?gpt-(?![34]|oss)")
_CHAT_INPUT, _SMALL_INPUT, _LARGE_INPUT = 128_000, 272_000, 922_000


def cost(model: str, usage: Usage, own: Mapping[str, Price] = {}) -> float | None:
    """In US dollars. None if the model's price is unknown. The worker's `own` prices override the tables."""
    if model in own:
        return own[model].of(usage)
    if (listing := _listing(model)) is None or not is_priced(model):
        return None
    import genai_prices

    read, written = cached_tokens(usage)
    counts = genai_prices.Usage(
        input_tokens=usage.input_tokens,
        cache_read_tokens=read,
        cache_write_tokens=written,
        output_tokens=usage.output_tokens,
    )
    return float(listing.model.calc_price(counts, listing.provider).total_price)


def is_listed_provider(model: str) -> bool:
    """Whether the tables cover the provider of `PROVIDER:NAME`, though they may lack this model."""
    return model.partition(":")[0] in _LISTED_AS


def is_priced(model: str, own: Mapping[str, Price] = {}) -> bool:
    """Whether the price is known. A price of zero in the tables is believed only if the name ends in `:free`."""
    if model in own:
        return True
    listing = _listing(model)
    return listing is not None and (listing.total_price > 0 or model.endswith(":free"))


def context_window(model: str) -> int | None:
    """The most tokens that a prompt may have."""
    listing = _listing(model)
    window = listing.model.context_window if listing else None
    if not (window and _SINCE_GPT_5.match(model)):
        return window
    if "-chat" in model:
        return min(window, _CHAT_INPUT)
    return _LARGE_INPUT if window > _LARGE_INPUT else min(window, _SMALL_INPUT)


@lru_cache(maxsize=256)
def _listing(model: str) -> "PriceCalculation | None":
    prefix, _, name = model.partition(":")
    if prefix not in _LISTED_AS:
        return None
    import genai_prices

    try:
        sample = genai_prices.Usage(input_tokens=1000, output_tokens=1000)
        return genai_prices.calc_price(sample, name.removeprefix("models/"), provider_id=_LISTED_AS[prefix])
    except LookupError:
        return None
