"""The providers that a model's prefix can name, and their adapters."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

import httpx

from ...session.errors import UsageError
from .anthropic import Messages
from .base import Adapter
from .chat import Chat
from .http import Endpoint, HttpAdapter
from .pool import Pool
from .responses import Responses
from .wire import Wire


@dataclass(frozen=True)
class Provider:
    wire: Wire
    base: str | None
    base_variable: str
    key_variable: str
    needs_key: bool = True


PROVIDERS = {
    "openai": Provider(Responses(), "https://api.openai.com/v1", "OPENAI_BASE_URL", "OPENAI_API_KEY"),
    "anthropic": Provider(Messages(), "https://api.anthropic.com", "ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY"),
    "chat": Provider(Chat(), None, "DAWAM_CHAT_BASE_URL", "DAWAM_CHAT_API_KEY", needs_key=False),
    "openrouter": Provider(
        Chat(limit_field="max_tokens", nested_effort=True, marks_cache_for=("anthropic/", "~anthropic/")),
        "https://openrouter.ai/api/v1",
        "DAWAM_OPENROUTER_BASE_URL",
        "OPENROUTER_API_KEY",
    ),
    "ollama": Provider(
        Chat(limit_field="max_tokens"),
        "http://localhost:11434/v1",
        "DAWAM_OLLAMA_BASE_URL",
        "OLLAMA_API_KEY",
        needs_key=False,
    ),
    "deepseek": Provider(
        Chat(limit_field="max_tokens", needs_reasoning_content=True),
        "https://api.deepseek.com",
        "DAWAM_DEEPSEEK_BASE_URL",
        "DEEPSEEK_API_KEY",
    ),
    "gemini": Provider(
        Chat(
            unsigned_call={"google": {"thought_signature": "skip_thought_signature_validator"}},
            counts_reasoning_apart=True,
        ),
        "https://generativelanguage.googleapis.com/v1beta/openai",
        "DAWAM_GEMINI_BASE_URL",
        "GEMINI_API_KEY",
    ),
    "fireworks": Provider(
        Chat(limit_field="max_tokens"),
        "https://api.fireworks.ai/inference/v1",
        "DAWAM_FIREWORKS_BASE_URL",
        "FIREWORKS_API_KEY",
    ),
}


class Providers:
    """Finds a model's adapter. `extra` has a host's own, by prefix, which come before the built-in ones."""

    def __init__(self, extra: Mapping[str, Adapter] = {}, *, stall_timeout: float = 300) -> None:
        self._extra = dict(extra)
        self._pool = Pool(stall_timeout)

    def resolve(self, model: str) -> tuple[Adapter, str]:
        """The adapter for `PROVIDER:NAME`, and NAME. Sends nothing."""
        prefix, _, name = model.partition(":")
        if not name.strip() or not (prefix in self._extra or prefix in PROVIDERS):
            known = ", ".join(sorted({*PROVIDERS, *self._extra}))
            raise UsageError(f"the model {model!r} must be PROVIDER:NAME, where PROVIDER is one of: {known}")
        if prefix in self._extra:
            return self._extra[prefix], name
        return HttpAdapter(PROVIDERS[prefix].wire, _endpoint(prefix), self._pool), name

    async def aclose(self) -> None:
        """Close the connections. A host closes its own adapters."""
        await self._pool.aclose()


def _endpoint(prefix: str) -> Endpoint:
    """No error here repeats a value, since it may be recorded."""
    provider = PROVIDERS[prefix]
    address = os.environ.get(provider.base_variable, "").strip() or provider.base
    key = os.environ.get(provider.key_variable, "").strip()
    example = provider.base or "http://localhost:8080/v1"
    if not address:
        raise UsageError(f"{prefix}: no address. Set {provider.base_variable} on the worker, as in {example}")
    if not (base := _parse_address(address)):
        raise UsageError(f"{prefix}: {provider.base_variable} must be an http or https address, as in {example}")
    if not key and provider.needs_key:
        raise UsageError(f"{prefix}: no API key. Set {provider.key_variable} on the worker")
    if not re.fullmatch(r"[!-~]*", key):
        raise UsageError(
            f"{prefix}: {provider.key_variable} holds a space or a character that no key has. Set it again"
        )
    return Endpoint(base, key, provider.base_variable, provider.key_variable, private=address != provider.base)


def _parse_address(address: str) -> httpx.URL | None:
    try:
        url = httpx.URL(address)
        usable = url.scheme in ("http", "https") and url.host and 0 <= (url.port or 0) < 65536
    except (httpx.InvalidURL, ValueError):
        return None
    return url if usable and " " not in address else None
