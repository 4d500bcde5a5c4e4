"""Finding and checking the model for a session that this machine is to serve."""

import os
from contextlib import aclosing

from dawam.activities.llm.base import ProviderError
from dawam.activities.llm.providers import PROVIDERS, Providers
from dawam.session.errors import UsageError

_DEFAULTS = {one.key_variable: f"{name}:{one.default_model}" for name, one in PROVIDERS.items() if one.default_model}


def default_model() -> tuple[str, str]:
    """The model of the one provider whose key is set, and that key's variable."""
    found = _keys_that_are_set()
    if len(found) == 1:
        return _DEFAULTS[found[0]], found[0]
    rows = "".join(f"\n  {variable:<20}{_DEFAULTS[variable]}" for variable in found or _DEFAULTS)
    if found:
        raise UsageError(f"no model is set, and several keys are. Choose with --model or DAWAM_MODEL:{rows}")
    raise UsageError(
        f"no model is set, and no key. Set one of these variables to get its model:{rows}\n"
        "--model PROVIDER:NAME or DAWAM_MODEL picks another: also ollama:NAME, or chat:NAME with DAWAM_CHAT_BASE_URL\n"
        "To look around without a key, run: dawam demo"
    )


async def model_choices(current: str) -> tuple[list[str], str | None]:
    """The models to offer, and what went wrong if the current model's provider did not list its own.

    No other provider is asked, since the user may not mean this session to reach it.
    """
    known = [current, *(_DEFAULTS[variable] for variable in _keys_that_are_set())]
    listed, problem = [], None
    try:
        async with aclosing(Providers(is_local=True)) as providers:
            listed = await providers.models(current.partition(":")[0])
    except (ProviderError, UsageError) as error:
        problem = str(error)
    return list(dict.fromkeys([*known, *listed])), problem


def _keys_that_are_set() -> list[str]:
    return [variable for variable in _DEFAULTS if os.environ.get(variable, "").strip()]


def check_model(model: str, *, needs_key: bool = False) -> None:
    """Refuse a model that no worker of this machine could use. A missing key counts only if `needs_key`."""
    prefix, _, name = str(model).partition(":")
    if needs_key or prefix not in PROVIDERS or not name.strip():
        Providers(is_local=True).resolve(str(model))
