"""Finding and checking the model for a session that this machine is to serve."""

import os

from dawam.activities.llm.providers import PROVIDERS, Providers
from dawam.session.errors import UsageError

_DEFAULTS = {one.key_variable: f"{name}:{one.default_model}" for name, one in PROVIDERS.items() if one.default_model}


def default_model() -> tuple[str, str]:
    """The model of the one provider whose key is set, and that key's variable."""
    found = [variable for variable in _DEFAULTS if os.environ.get(variable, "").strip()]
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


def check_model(model: str, *, needs_key: bool = False) -> None:
    """Refuse a model that no worker of this machine could use. A missing key counts only if `needs_key`."""
    prefix, _, name = str(model).partition(":")
    if needs_key or prefix not in PROVIDERS or not name.strip():
        Providers(is_local=True).resolve(str(model))
