"""Making outcomes and exceptions safe to record.

Whatever a tool or an operation manager returns or raises may hold a secret, invalid text, or megabytes of data. An
outcome is cleaned before it reaches history. An unexpected exception goes only to the worker's logger, and history gets
just its type.
"""

import json
import logging
import traceback
from collections.abc import Awaitable
from dataclasses import dataclass

from temporalio.exceptions import ApplicationError

from dawam.activities.credentials import Credentials, mask_passwords
from dawam.session.calls.operations import Assignment, Outcome
from dawam.session.errors import DawamError
from dawam.session.text import clean, clean_json, one_line, shorten

from .base import OperationManager, ToolError

MAX_OUTPUT_BYTES = 8_000_000
MAX_ERROR_CHARACTERS = 1_000_000

logger = logging.getLogger(__name__)


def fit_for_history(outcome: Outcome, credentials: Credentials) -> Outcome:
    """The outcome with valid text, no credentials and a bounded size."""
    output, error = credentials.redact(clean_json([outcome.output, outcome.error]))
    encoded = json.dumps(output, ensure_ascii=False)
    if (size := len(encoded.encode())) > MAX_OUTPUT_BYTES:
        # A character takes at most six bytes of JSON.
        kept = shorten(output if isinstance(output, str) else encoded, MAX_OUTPUT_BYTES // 8)
        output = f"[The output was cut: it is {size} bytes of JSON, and the limit is {MAX_OUTPUT_BYTES}]\n{kept}"
    if error:
        error = mask_passwords(shorten(error, MAX_ERROR_CHARACTERS))
    fit = outcome.model_copy(update={"output": output, "error": error})
    # A round trip through JSON gives the first caller exactly what later ones will read from disk.
    return Outcome.model_validate_json(fit.to_json())


def log_bug(credentials: Credentials, place: str, error: BaseException, session: str | None = None) -> None:
    """Log an unexpected exception, with credentials redacted. `place` names the code that raised it."""
    # Log the traceback as text. With `exc_info`, the application's log handlers would print it unredacted.
    trace = mask_passwords(credentials.redact(clean_json("".join(traceback.format_exception(error)).rstrip())))
    in_session = f" in session {session!r}" if session else ""
    logger.error("%s raised %s%s\n%s", place, type(error).__name__, in_session, trace)


@dataclass(frozen=True)
class GuardedManager:
    """Wraps an application's own operation manager, so that its outcomes and errors are as safe as the local one's."""

    manager: OperationManager
    credentials: Credentials

    async def watch(self, assignment: Assignment) -> Outcome:
        return await self._guard(self.manager.watch(assignment))

    async def cancel(self, assignment: Assignment) -> Outcome:
        return await self._guard(self.manager.cancel(assignment))

    async def _guard(self, call: Awaitable[object]) -> Outcome:
        try:
            if not isinstance(outcome := await call, Outcome):
                raise DawamError(f"the operation manager gave {type(outcome).__name__}, not an Outcome")
            return fit_for_history(outcome, self.credentials)
        except Exception as error:
            message = type(error).__name__
            if isinstance(error, DawamError | ToolError):
                message = mask_passwords(self.credentials.redact(clean(f"{message}: {error}")))
            else:
                log_bug(self.credentials, "the operation manager", error)
            raise ApplicationError(one_line(message, 2000), type="OperationManagerError") from None
