"""Asking a provider which models it has. All three protocols answer in the same shape."""

import asyncio

import httpx
from pydantic import BaseModel, ValidationError

from .anthropic import Messages
from .base import ProviderError
from .http import HttpAdapter

_SECONDS = 5


class _Model(BaseModel):
    id: str
    created: float | None = None


class _Models(BaseModel):
    data: list[_Model]


async def list_models(adapter: HttpAdapter) -> list[str]:
    """The models' names, newest first. Anthropic gives only its newest twenty. Raises ProviderError."""
    endpoint = adapter.endpoint
    url = endpoint.url("/v1/models" if isinstance(adapter.wire, Messages) else "/models")
    headers = adapter.headers | {"accept": "application/json"}
    try:
        async with asyncio.timeout(_SECONDS), adapter.pool.request("GET", url, endpoint.proxy, headers) as response:
            models = _Models.model_validate_json(await response.raise_for_status().aread()).data
    except httpx.HTTPStatusError as error:
        cause = f"it answered HTTP {error.response.status_code}"
    except ValidationError:
        cause = "its answer was no list of models"
    except (httpx.RequestError, OSError):
        cause = f"it did not answer. Check {endpoint.base_variable} and the network"
    else:
        # Gemini's names have a prefix that a request does not need.
        return [one.id.removeprefix("models/") for one in sorted(models, key=lambda one: -(one.created or 0))]
    raise ProviderError(f"the provider's own models are not listed, since {cause}")
