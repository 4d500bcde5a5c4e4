"""Prices and context windows, from the tables bundled with genai-prices.

The first look-up of a listed provider imports those tables, which takes most of a second.
"""

from functools import lru_cache
from typing import TYPE_CHECKING

from ...session.messages import Usage

if TYPE_CHECKING:
    from genai_prices.types import PriceCalculation

# `chat:`, `ollama:` and a host's own prefixes can be any server, so a model's name says nothing there.
_LISTED_AS = {
    "openai": "openai",
    "anthropic": "anthropic",
    "openrouter": "openrouter",
    "deepseek": "deepseek",
    "gemini": "google",
    "fireworks": "fireworks",
}


def cost(model: str, usage: Usage) -> float | None:
    """In US dollars. None if the price of `PROVIDER:NAME` is unknown."""
    if (listing := _listing(model)) is None or not is_priced(model):
        return None
    import genai_prices

    # The library refuses more cached tokens than input, which a gateway can report.
    read = min(usage.cache_read_tokens or 0, usage.input_tokens)
    written = min(usage.cache_write_tokens or 0, usage.input_tokens - read)
    counts = genai_prices.Usage(
        input_tokens=usage.input_tokens,
        cache_read_tokens=read,
        cache_write_tokens=written,
        output_tokens=usage.output_tokens,
    )
    return float(listing.model.calc_price(counts, listing.provider).total_price)


def is_priced(model: str) -> bool:
    """The tables list some models with no price for tokens, which means free only where the name says so."""
    listing = _listing(model)
    return listing is not None and (listing.total_price > 0 or model.endswith(":free"))


def context_window(model: str) -> int | None:
    listing = _listing(model)
    return listing.model.context_window if listing else None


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
