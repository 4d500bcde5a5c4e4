"""Classifying a provider's error by its kind and its cause.

The kind says whether a retry can help. The cause says what in the request may be to blame, and the session's recovery
acts on it: see `session/turns/asking.py`. The HTTP status gives a first answer. The error's words usually override it
(see `wordings.py`), and an `x-should-retry` header can then change the kind.
"""

import json
import math
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

from dawam.session.context.sizes import COMPACT_AT
from dawam.session.text import shorten
from dawam.session.turns.asking import Cause, Kind

from .base import ProviderError
from .wordings import DELAY, MOST_OUTPUT, REFUSED_IN_STREAM, ROOM_FOR_OUTPUT, STATUSES, WORDINGS

_LONGEST_SEARCHED = 4000
_LONGEST_CALL = 1000
_SECONDS = {"h": 3600, "m": 60, "s": 1, "ms": 0.001}


def classify(body: Any, status: int | None = None, headers: Mapping[str, str] = {}) -> ProviderError:
    """Classify an error's body, which is text or parsed JSON. An error from inside a stream has no status."""
    error = _unwrap(body)
    message = _message(error)
    codes = " ".join(str(error.get(name) or "") for name in ("code", "type", "status", "param", "details"))
    text = f"{shorten(codes, _LONGEST_SEARCHED)}\n{shorten(message, _LONGEST_SEARCHED)}"
    delay = _retry_after(headers, text)
    kind, cause = _meaning(text, status or _inner_status(error), delay is not None, headers.get("x-should-retry"))
    if cause == "call" and (written := error.get("failed_generation")):
        message += f"\nThe call was: {shorten(str(written), _LONGEST_CALL)}"
    return ProviderError(message, kind, delay if kind == "transient" else None, cause=cause)


def lower_output_limit(error: ProviderError, chosen: int | None) -> int | None:
    """A lower output limit with which the refused request would be accepted, if the error reveals one."""
    message = str(error)
    for pattern in ROOM_FOR_OUTPUT:
        if found := re.search(pattern, message):
            window, prompt = int(found["window"]), int(found["prompt"])
            is_due_for_compaction = prompt >= window * COMPACT_AT
            return None if is_due_for_compaction else min(window - prompt, chosen or window)
    # If the user chose a limit beyond the model's maximum, report the mistake and do not correct it.
    found = None if chosen else MOST_OUTPUT.search(message)
    return int(found[1]) if found else None


def _meaning(text: str, status: int | None, delayed: bool, should_retry: str | None) -> tuple[Kind, Cause | None]:
    kind, cause = _meaning_of_status(status, text, delayed)
    known = next((wording for wording in WORDINGS if wording.fits(text, status, delayed)), None)
    if known and cause != "setup":
        if known.kind != "transient":
            return known.kind, known.cause
        # No wait helps a request that is too large or forbidden, even if the message mentions a rate limit.
        if kind != "overflow" and status != 403:
            kind, cause = known.kind, known.cause
    if should_retry == "true" and kind == "permanent":
        return "transient", cause
    if should_retry == "false" and kind == "transient":
        return "permanent", cause or "setup"
    return kind, cause


def _meaning_of_status(status: int | None, text: str, delayed: bool) -> tuple[Kind, Cause | None]:
    if status is None:
        status = 400 if REFUSED_IN_STREAM.fits(text, status, delayed) else 500
    if status == 402 and delayed:  # OpenRouter reserves credit for requests in flight, and says when it will be free.
        return "transient", None
    if status in STATUSES:
        return STATUSES[status]
    return ("permanent", "content") if status < 500 else ("transient", None)


def _unwrap(body: Any) -> dict[str, Any]:
    """Find the error object, which providers nest in different ways."""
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


def _retry_after(headers: Mapping[str, str], text: str) -> float | None:
    for name, unit in ("retry-after-ms", 0.001), ("retry-after", 1):
        with suppress(KeyError, ValueError):
            if 0 <= (seconds := float(headers[name]) * unit) < math.inf:
                return seconds
    with suppress(KeyError, ValueError, OverflowError):
        return max(0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    if asked := DELAY.search(text):
        return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(r"([\d.]+)([a-z]+)", asked[1]))
    return None
