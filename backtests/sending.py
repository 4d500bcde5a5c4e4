"""Sending one request of a backtest, within its budget and through the provider's transient errors."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial

from dawam.activities.credentials import Credentials
from dawam.activities.hooks.requests import HookedRequest
from dawam.activities.llm.attempt import backoff
from dawam.activities.llm.base import ProviderError
from dawam.activities.llm.providers import Providers
from dawam.activities.llm.requests import counted_usage, describe, hiding_bugs, priced
from dawam.session.context.builder import Context
from dawam.session.context.messages import Reply, Request, ToolCall
from dawam.session.hooks.protocol import SessionInfo
from dawam.session.text import clean

from .deploy import NewWorker
from .report import Report

_MARGIN = 1.25
"""Writing to a provider's cache can cost this much more than plain input."""


class StoppedError(Exception):
    """The backtest asks nothing more. The report says why."""


@dataclass
class Question:
    request: Request
    session: SessionInfo
    estimate: float
    """In US dollars."""
    retry_for: float
    save_cost: Callable[[float], Awaitable[None]]
    """Records what the request has cost so far, for the case that this process is killed."""
    spent: float = 0

    @property
    def model(self) -> str:
        return f"{self.request.provider}:{self.request.model}"


class Budget:
    """A request starts only if its estimate fits beside what is spent and what is in flight."""

    def __init__(self, report: Report) -> None:
        self._dollars = report.budget
        self._report = report
        self._reserved: list[float] = []
        self._overrun: float | None = None
        """The most by which a request has passed its estimate. Until one has ended, they go one at a time."""
        self._changed = asyncio.Condition()

    @asynccontextmanager
    async def room_for(self, question: Question) -> AsyncIterator[None]:
        """Whatever the block adds to `question.spent` is counted when it ends."""
        async with self._changed:
            while not (self._report.stopped or self._fits(question)):
                if not self._reserved:
                    self._report.stopped = "budget"
                    self._changed.notify_all()
                else:
                    await self._changed.wait()
            if self._report.stopped:
                raise StoppedError
            self._reserved.append(reserved := self._most(question))
        before = question.spent
        try:
            if self._dollars is not None:
                await question.save_cost(before + reserved)
            yield
            self.learn(question.estimate, question.spent - before)
        except Exception:
            await question.save_cost(question.spent)
            raise
        finally:
            self._report.spent += question.spent - before
            self._reserved.remove(reserved)
            async with self._changed:
                self._changed.notify_all()

    def learn(self, estimate: float, cost: float) -> None:
        self._overrun = max(self._overrun or 0, cost - estimate * _MARGIN)

    def _fits(self, question: Question) -> bool:
        if self._dollars is None:
            return True
        if self._overrun is None and self._reserved:
            return False
        return self._report.spent + sum(self._reserved) + self._most(question) <= self._dollars

    def _most(self, question: Question) -> float:
        return question.estimate * _MARGIN + (self._overrun or 0)


class Sender:
    def __init__(
        self, worker: NewWorker, providers: Providers, budget: Budget, at_once: int, on_wait: Callable[[str], None]
    ) -> None:
        self._hooks = worker.hooks
        self._credentials = worker.setup.credentials
        self._providers = providers
        self._budget = budget
        self._on_wait = on_wait
        self._slots = asyncio.Semaphore(at_once)
        self._last_reply_at = 0.0
        self._paused_until = 0.0
        """A provider that asks one request to wait means all of them."""

    async def ask(self, question: Question) -> Reply:
        """Raises ProviderError, Refuse, StoppedError or DawamError.

        `retry_for` counts only while no other request gets a reply, so a rate limit is waited out for any length of
        time as long as some requests pass.
        """
        failures, failing_since = 0, 0.0
        async with self._slots:
            while True:
                await asyncio.sleep(self._paused_until - time.monotonic())
                try:
                    async with self._budget.room_for(question):
                        reply = await self._attempt(question)
                    self._last_reply_at = time.monotonic()
                    return reply
                except ProviderError as error:
                    now = time.monotonic()
                    failing_since = max(failing_since or now, self._last_reply_at)
                    delay = max(error.retry_after or 0, backoff(failures, now - failing_since))
                    if error.kind != "transient" or now - failing_since + delay > question.retry_for:
                        raise
                    self._paused_until = max(self._paused_until, now + (error.retry_after or 0))
                    self._on_wait(str(error))
                failures += 1
                await asyncio.sleep(delay)

    async def _attempt(self, question: Question) -> Reply:
        context = Context(question.request.system, question.request.messages, question.request.tools)
        price = partial(priced, context=context, model=question.model, own_prices=self._providers.prices)

        async def send(request: Request, _: bool, credentials: Credentials) -> Reply:
            adapter, _name = self._providers.resolve(question.model)
            try:
                with hiding_bugs("the adapter", credentials, question.session.id):
                    reply = price(await adapter.complete(request, lambda _: None))
            except ProviderError as error:
                error.args = (describe(error, credentials),)
                question.spent += question.estimate * error.was_cut_off
                raise
            question.spent += reply.cost or 0
            return reply

        if self._hooks.has("around_request"):
            reply = await HookedRequest(self._hooks, question.request, send, self._credentials).run(question.session)
            reply = reply if reply.cost is not None else price(reply)
        else:
            reply = await send(question.request, False, self._credentials)
        calls = tuple(ToolCall(name=clean(call.name), arguments=clean(call.arguments)) for call in reply.calls)
        _, usage = counted_usage(context, reply)
        return Reply(text=clean(reply.text), calls=calls, stop=reply.stop, usage=usage, cost=reply.cost)
