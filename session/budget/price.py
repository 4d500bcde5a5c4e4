"""The price of a model, and reading the prices that a worker is configured with."""

import json
import re
from typing import Annotated

from pydantic import Field, TypeAdapter, ValidationError

from dawam.session.context.messages import Usage
from dawam.session.record import Record, explain

_Dollars = Annotated[float, Field(ge=0, allow_inf_nan=False, strict=True)]


class Price(Record):
    """US dollars for a million tokens. Cached tokens cost the same as other input, unless they have their own price."""

    input: _Dollars
    output: _Dollars
    cache_read: _Dollars | None = None
    cache_write: _Dollars | None = None

    def of(self, usage: Usage) -> float:
        read, written = cached_tokens(usage)
        return (
            (usage.input_tokens - read - written) * self.input
            + read * (self.input if self.cache_read is None else self.cache_read)
            + written * (self.input if self.cache_write is None else self.cache_write)
            + usage.output_tokens * self.output
        ) / 1e6


def cached_tokens(usage: Usage) -> tuple[int, int]:
    """The tokens read from the cache, and those written to it. They are capped, as a gateway can report too many."""
    read = min(usage.cache_read_tokens or 0, usage.input_tokens)
    return read, min(usage.cache_write_tokens or 0, usage.input_tokens - read)


def read_prices(given: object) -> dict[str, Price]:
    """Read prices from a mapping by `PROVIDER:NAME`, or from its JSON. Raises ValueError."""
    advice = 'Write {"PROVIDER:NAME": {"input": 0.2, "output": 0.6}}, in US dollars for a million tokens'
    try:
        prices = TypeAdapter(dict[str, Price]).validate_python(json.loads(given) if isinstance(given, str) else given)
    except json.JSONDecodeError:
        raise ValueError(f"it is not JSON. {advice}") from None
    except ValidationError as error:
        raise ValueError(f"{explain(error)}. {advice}") from None
    if wrong := [model for model in prices if not re.fullmatch(r"[^:]+:.+", model)]:
        raise ValueError(f"the model {wrong[0]!r} must be PROVIDER:NAME")
    return prices
