"""Calling an application's hooks so that they fail closed."""

import asyncio
import inspect
import logging
import traceback
from collections.abc import Awaitable, Callable
from typing import Literal, TypeVar, get_args

from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from dawam.activities.credentials import Credentials
from dawam.activities.llm.base import ProviderError
from dawam.activities.operations.sanitizing import log_bug
from dawam.session.commands import Failure
from dawam.session.errors import DawamError, UsageError
from dawam.session.hooks.protocol import HookName, SessionInfo
from dawam.session.text import clean, shorten

from .base import Hold, Hooks, Refuse

T = TypeVar("T")

LACKS_HOOKS = (
    "the session has hooks, and this worker has none. Give it the application's (--hooks MODULE:ATTRIBUTE), or drop "
    "them on purpose with --hooks dawam:Hooks"
)
_PAUSES = (0.2, 1.0)
"""The seconds before each retry."""
_LONGEST_REASON = 2000
_HANDLE_SECRETS = ("around_request", "mcp_headers")
_LET_THROUGH: dict[HookName, tuple[type[Exception], ...]] = {
    "before_call": (Refuse, Hold),
    "around_request": (Refuse, ProviderError),
    "on_event": (),
}

logger = logging.getLogger("dawam")


class HookError(DawamError):
    """A hook failed. The message holds nothing of what it raised but the type, so it is safe to record."""


class HookCaller:
    """A worker's hooks. `hooks` is None if it was given none, which is not the same as an empty `Hooks()`."""

    def __init__(self, hooks: Hooks | None, credentials: Credentials) -> None:
        self._hooks = hooks
        self._credentials = credentials
        self.names = None if hooks is None else _defined(hooks)
        """The hooks that the application has defined."""

    def has(self, name: HookName) -> bool:
        return name in (self.names or ())

    def require(self) -> None:
        """In an activity of a session that has hooks: leave it to another worker if this one has none."""
        if self._hooks is None:
            if activity.info().attempt == 1:
                logger.warning("session %r waits for another worker: %s", activity.info().workflow_id, LACKS_HOOKS)
            raise ApplicationError(LACKS_HOOKS, type="LacksHooks", category=ApplicationErrorCategory.BENIGN)

    async def call(self, name: HookName, *arguments: object, session: SessionInfo, returns: type[T] | None) -> T | None:
        """Call a hook, which may return None or a `returns`. Raises Refuse, Hold or HookError."""

        async def once(_: asyncio.Timeout) -> T | None:
            value = await getattr(self._hooks, name)(*arguments, session)
            # A hook that returns False may mean to refuse, so no unexpected value counts as consent.
            if value is None or (returns and isinstance(value, returns)):
                return value
            expected = f"a {returns.__name__} or None" if returns else "None. To object, raise dawam.Refuse"
            raise HookError(f"the hook {name} returned {type(value).__name__}, and must return {expected}")

        return await self.trying(name, once, session) if self.has(name) else None

    async def trying(self, name: HookName, once: Callable[[asyncio.Timeout], Awaitable[T]], session: SessionInfo) -> T:
        """Run `once` until it succeeds or has failed too often. It is given its deadline, which it may move."""
        assert self._hooks
        # Temporal retries an event's activity.
        pauses = [] if name == "on_event" else list(_PAUSES)
        while True:
            try:
                async with asyncio.timeout(self._hooks.timeout) as deadline:
                    return await once(deadline)
            except HookError as error:
                logger.error("%s", error)
                raise
            except _LET_THROUGH.get(name, (Refuse,)):
                raise
            except (Exception, SystemExit, asyncio.CancelledError) as error:
                # Unless this task is being cancelled, a CancelledError came from something that the hook awaited.
                if (task := asyncio.current_task()) and task.cancelling():
                    raise asyncio.CancelledError from None
                self._log(name, error, session)
                what = f"raised {type(error).__name__}"
                if deadline.expired():
                    what = f"passed its timeout of {self._hooks.timeout:g} s"
            if not pauses:
                raise HookError(f"the hook {name} {what}. The worker's log has the rest")
            await asyncio.sleep(pauses.pop(0))

    def reason(self, error: Refuse | Hold | HookError, credentials: Credentials | None = None) -> str:
        """The message of an objection or a failure, fit to be recorded."""
        text = shorten(clean((credentials or self._credentials).redact(str(error))), _LONGEST_REASON)
        return text.strip() or "the application gave no reason"

    def failure(self, error: Refuse | HookError, credentials: Credentials | None = None) -> Failure:
        by_hook: Literal["refused", "failed"] = "refused" if isinstance(error, Refuse) else "failed"
        return Failure(message=self.reason(error, credentials), by_hook=by_hook)

    def _log(self, name: HookName, error: BaseException, session: SessionInfo) -> None:
        if name not in _HANDLE_SECRETS:
            log_bug(self._credentials, f"the hook {name}", error, session.id)
            return
        # The message may quote a user's key, which this worker has no way to recognize.
        lines = "".join(traceback.format_tb(error.__traceback__)).rstrip()
        logger.error("the hook %s raised %s in session %r\n%s", name, type(error).__name__, session.id, lines)

    @property
    def hooks(self) -> Hooks:
        assert self._hooks
        return self._hooks


def _defined(hooks: Hooks) -> tuple[HookName, ...]:
    if not isinstance(hooks, Hooks):
        raise UsageError(f"hooks must be an instance of a subclass of dawam.Hooks, not {hooks!r}")
    if not (isinstance(hooks.timeout, int | float) and hooks.timeout > 0):
        raise UsageError(f"the timeout of the hooks must be a number of seconds above 0, not {hooks.timeout!r}")
    names = []
    for name in get_args(HookName):
        method, default = getattr(hooks, name), getattr(Hooks, name)
        if getattr(method, "__func__", None) is default:
            continue
        if not inspect.iscoroutinefunction(inspect.unwrap(method)):
            raise UsageError(f"the hook {name} must be defined with async def")
        parameters = list(inspect.signature(default).parameters)
        try:
            inspect.signature(method).bind(*parameters[1:])
        except TypeError:
            raise UsageError(f"the hook {name} must take ({', '.join(parameters)})") from None
        names.append(name)
    return tuple(names)
