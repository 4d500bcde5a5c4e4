"""The providers that a model's prefix can name, and their adapters."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

import httpx

from dawam.session.budget.price import Price
from dawam.session.errors import UsageError

from .anthropic import Messages, Models
from .base import Adapter
from .chat.adapter import ChatAdapter
from .chat.requests import Chat
from .http import Endpoint, HttpAdapter
from .model_list import list_models
from .pool import Pool
from .proxies import proxy_for
from .responses import Responses
from .wire import Wire


@dataclass(frozen=True)
class Provider:
    wire: Wire
    base: str | None
    base_variable: str
    key_variable: str
    needs_key: bool = True
    default_model: str | None = None
    """The model that `run` and `chat` use if only this provider's key is set."""


_CLAUDE = (
    Models(r"claude-3-7", 64_000, thinks_on_budget=True),
    Models(r"claude-3-5", 8192, thinks_on_budget=True),
    Models(r"claude-3", 4096, thinks_on_budget=True),
    Models(r"claude-opus-4(-[01])?([-@]\d{8}|$)", 32_000, thinks_on_budget=True),
    Models(r"claude-[a-z]+-4(-[05])?([-@]\d{8}|$)", 64_000, thinks_on_budget=True),
    Models(r"claude-[a-z]+-(4-[6-9]|[5-9])|claude-mythos", 128_000),
    Models(r"claude-haiku", 64_000),
    Models(r"", 32_000),
)
_UNSIGNED = "skip_thought_signature_validator"
"""What Google documents as the signature of a call that Gemini did not make."""
_UNSIGNED_DETAIL = {"type": "reasoning.encrypted", "data": _UNSIGNED, "format": "google-gemini-v1", "index": 0}

PROVIDERS = {
    "openai": Provider(
        Responses(), "https://api.openai.com/v1", "OPENAI_BASE_URL", "OPENAI_API_KEY", default_model="gpt-5.5"
    ),
    "anthropic": Provider(
        Messages(_CLAUDE),
        "https://api.anthropic.com",
        "ANTHROPIC_BASE_URL",
        "ANTHROPIC_API_KEY",
        default_model="claude-sonnet-4-6",
    ),
    "chat": Provider(
        Chat(missing_reasoning={"kimi-": " "}), None, "DAWAM_CHAT_BASE_URL", "DAWAM_CHAT_API_KEY", needs_key=False
    ),
    "openrouter": Provider(
        Chat(
            limit_field="max_tokens",
            nested_effort=True,
            marks_cache_for=("anthropic/", "~anthropic/"),
            unsigned_detail=dict.fromkeys(("google/gemini-", "~google/gemini-"), _UNSIGNED_DETAIL),
        ),
        "https://openrouter.ai/api/v1",
        "DAWAM_OPENROUTER_BASE_URL",
        "OPENROUTER_API_KEY",
        default_model="anthropic/claude-sonnet-4.6",
    ),
    "ollama": Provider(
        Chat(limit_field="max_tokens", cuts_prompts=True),
        "http://localhost:11434/v1",
        "DAWAM_OLLAMA_BASE_URL",
        "OLLAMA_API_KEY",
        needs_key=False,
    ),
    "deepseek": Provider(
        Chat(limit_field="max_tokens", missing_reasoning={"": ""}),
        "https://api.deepseek.com",
        "DAWAM_DEEPSEEK_BASE_URL",
        "DEEPSEEK_API_KEY",
        default_model="deepseek-v4-pro",
    ),
    "gemini": Provider(
        Chat(
            unsigned_call={"google": {"thought_signature": _UNSIGNED}},
            counts_reasoning_apart=True,
        ),
        "https://generativelanguage.googleapis.com/v1beta/openai",
        "DAWAM_GEMINI_BASE_URL",
        "GEMINI_API_KEY",
        default_model="gemini-3.5-flash",
    ),
    "fireworks": Provider(
        Chat(limit_field="max_tokens"),
        "https://api.fireworks.ai/inference/v1",
        "DAWAM_FIREWORKS_BASE_URL",
        "FIREWORKS_API_KEY",
        default_model="accounts/fireworks/models/kimi-k3",
    ),
}


class Providers:
    """Finds a model's adapter. `extra` holds the application's adapters by prefix, and overrides built-in ones."""

    def __init__(
        self,
        extra: Mapping[str, Adapter] = {},
        *,
        prices: Mapping[str, Price] = {},
        stall_timeout: float = 300,
        is_local: bool = False,
        needs_keys: bool = True,
    ) -> None:
        """`is_local` means that the worker runs inside the user's own command, so errors do not mention a worker.

        `needs_keys` is False if a hook may give each request its key.
        """
        self._needs_keys = needs_keys
        self._where = "" if is_local else " on the worker"
        self._extra = dict(extra)
        self.prices = prices
        """The prices that the worker was given, by `PROVIDER:NAME`."""
        self._pool = Pool(stall_timeout)
        # An address is checked, and its proxy looked up, only on first use.
        self._endpoint = lru_cache(_endpoint)
        self._refused_fields = defaultdict[tuple[httpx.URL, str], set[str]](set)

    def resolve(self, model: str) -> tuple[Adapter, str]:
        """Return the adapter for `PROVIDER:NAME`, and NAME. This checks the setup, but sends nothing."""
        prefix, _, name = model.partition(":")
        if not name.strip() or not (prefix in self._extra or prefix in PROVIDERS):
            known = ", ".join(sorted({*PROVIDERS, *self._extra}))
            raise UsageError(f"the model {model!r} must be PROVIDER:NAME, where PROVIDER is one of: {known}")
        if prefix in self._extra:
            return self._extra[prefix], name
        adapter = self._http_adapter(prefix)
        if isinstance(adapter.wire, Chat):
            return ChatAdapter(adapter.wire, adapter, self._refused_fields[adapter.endpoint.base, model]), name
        return adapter, name

    async def models(self, prefix: str) -> list[str]:
        """Ask a built-in provider for its models, as `PROVIDER:NAME`."""
        names = await list_models(self._http_adapter(prefix)) if prefix in PROVIDERS else []
        return [f"{prefix}:{name}" for name in names]

    def _http_adapter(self, prefix: str) -> HttpAdapter:
        provider = PROVIDERS[prefix]
        address = os.environ.get(provider.base_variable, "").strip() or provider.base
        key = os.environ.get(provider.key_variable, "").strip()
        endpoint = self._endpoint(prefix, address, key, self._where, self._needs_keys)
        return HttpAdapter(provider.wire, endpoint, self._pool)

    async def aclose(self) -> None:
        """Close the connections. An application closes its own adapters."""
        await self._pool.aclose()


def _endpoint(prefix: str, address: str | None, key: str, where: str, needs_keys: bool) -> Endpoint:
    """Errors never show the address or the key, since they may be recorded in the session's log."""
    provider = PROVIDERS[prefix]
    example = provider.base or "http://localhost:8080/v1"
    if not address:
        raise UsageError(f"{prefix}: no address. Set {provider.base_variable}{where}, as in {example}")
    if not (base := _parse_address(address)):
        raise UsageError(f"{prefix}: {provider.base_variable} must be an http or https address, as in {example}")
    if not key and provider.needs_key and needs_keys:
        raise UsageError(f"{prefix}: no API key. Set {provider.key_variable}{where}")
    if not re.fullmatch(r"[!-~]*", key):
        raise UsageError(
            f"{prefix}: {provider.key_variable} holds a space or a character that no key has. Set it again"
        )
    private = address != provider.base
    return Endpoint(base, key, provider.base_variable, provider.key_variable, private, proxy_for(base))


def _parse_address(address: str) -> httpx.URL | None:
    try:
        url = httpx.URL(address)
        usable = url.scheme in ("http", "https") and url.host and 0 <= (url.port or 0) < 65536
    except (httpx.InvalidURL, ValueError):
        return None
    return url if usable and " " not in address else None
