"""Holds an application's own operation manager to what the local one promises of its outcomes."""

from collections.abc import Awaitable
from dataclasses import dataclass

from temporalio.exceptions import ApplicationError

from dawam.activities.credentials import Credentials, mask_passwords
from dawam.session.calls.operations import Assignment, Outcome
from dawam.session.errors import DawamError
from dawam.session.text import clean, one_line

from .base import OperationManager, ToolError
from .bugs import log_bug
from .manager import fit_for_history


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
