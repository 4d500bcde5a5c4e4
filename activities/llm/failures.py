"""Tells a provider's errors apart: worth another try, hopeless, or a request too large."""

import json
import math
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

from .base import ProviderError

_OVERFLOW = re.compile(
    r"context_length_exceeded|exceed_context_size_error|request_too_large|(prompt|input) is too long"
    r"|maximum (context|prompt) length|input token count|exceed\w* (\w+ ){0,3}context (size|window|length|limit)"
    r"|context size has been exceeded|reduce the length of the messages",
    re.IGNORECASE,
)
_QUOTA_CODE = re.compile(r"insufficient_quota|billing_|credit_balance|spend_limit|usage_limit_exceeded")
_QUOTA_WORDS = re.compile(r"credit balance|(usage|spend|spending) limit|insufficient (balance|credit)", re.IGNORECASE)
_TRANSIENT_CODE = re.compile(r"server_error|rate_limit|overloaded")
_PERMANENT_CODE = re.compile(r"invalid_|authentication|permission|not_found|policy|content_filter")


def classify(body: Any, status: int | None = None, headers: Mapping[str, str] = {}) -> ProviderError:
    """The error that a body means, given as text or parsed. One from inside a stream has no status."""
    error = _unwrap(body)
    message = _message(error)
    details = error["details"] if isinstance(error.get("details"), dict) else {}
    codes = f"{error.get('code')} {error.get('type')} {details.get('error_code')}"
    status = status or _inner_status(error)
    delay = _retry_after(headers)

    if status == 413 or (status != 429 and _OVERFLOW.search(f"{codes} {message}")):
        return ProviderError(message, "overflow")
    # Words alone are weak evidence: a limit that names its end is one to wait for.
    if _QUOTA_CODE.search(codes) or (delay is None and _QUOTA_WORDS.search(message)):
        return ProviderError(message)
    if headers.get("x-should-retry") in ("true", "false"):
        transient = headers["x-should-retry"] == "true"
    elif status:
        transient = status in (408, 409, 429) or status >= 500 or (status == 402 and delay is not None)
    else:
        transient = bool(_TRANSIENT_CODE.search(codes)) or not _PERMANENT_CODE.search(codes)
    return ProviderError(message, "transient", delay) if transient else ProviderError(message)


def _unwrap(body: Any) -> dict[str, Any]:
    if isinstance(body, str):
        with suppress(ValueError, RecursionError):
            body = json.loads(body)
    if isinstance(body, list) and body:  # Gemini
        body = body[0]
    if isinstance(body, dict) and body.get("error"):
        body = body["error"] if isinstance(body["error"], dict) else {"message": body["error"], **body}
    return body if isinstance(body, dict) else {"message": body}


def _message(error: dict[str, Any]) -> str:
    message = str(error.get("message") or error.get("detail") or error.get("code") or "").strip()
    match error:
        case {"metadata": {"raw": str(upstream)}}:  # OpenRouter keeps the real cause here.
            return f"{message}: {upstream}"
        case _:
            return message or "the provider gave no reason"


def _inner_status(error: dict[str, Any]) -> int | None:
    values = (str(error.get(name)) for name in ("status_code", "status", "code"))
    return next((int(value) for value in values if re.fullmatch("[45][0-9][0-9]", value)), None)


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, unit in ("retry-after-ms", 0.001), ("retry-after", 1):
        with suppress(KeyError, ValueError):
            if 0 <= (seconds := float(headers[name]) * unit) < math.inf:
                return seconds
    with suppress(KeyError, ValueError, OverflowError):
        return max(0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return None
