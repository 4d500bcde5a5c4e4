"""Logging an exception of an application's code. Its message may hold a secret, so it goes nowhere else."""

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
    """Valid text, no credentials and a bounded size."""
    output, error = credentials.redact(clean_json([outcome.output, outcome.error]))
    encoded = json.dumps(output, ensure_ascii=False)
    if (size := len(encoded.encode())) > MAX_OUTPUT_BYTES:
        # A character takes at most six bytes of JSON.
        kept = shorten(output if isinstance(output, str) else encoded, MAX_OUTPUT_BYTES // 8)
        output = f"[The output was cut: it is {size} bytes of JSON, and the limit is {MAX_OUTPUT_BYTES}]\n{kept}"
    fit = outcome.model_copy(
        update={"output": output, "error": error and mask_passwords(shorten(error, MAX_ERROR_CHARACTERS))}
    )
    # The first watcher gets exactly what later ones will read from disk.
    return Outcome.model_validate_json(fit.to_json())


def log_bug(credentials: Credentials, place: str, error: BaseException, session: str | None = None) -> None:
    # As text and not as `exc_info`, since an application's own log handlers hide no password.
    trace = mask_passwords(credentials.redact(clean_json("".join(traceback.format_exception(error)).rstrip())))
    logger.error(
        "%s raised %s%s\n%s", place, type(error).__name__, f" in session {session!r}" if session else "", trace
    )


@dataclass(frozen=True)
class GuardedManager:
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
