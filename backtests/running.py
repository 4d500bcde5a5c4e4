"""`dawam.backtest`, which goes over its sessions once for free, and a second time if it is to ask the model.

A backtest is no workflow. Only the process that starts it has the code that is being tried, so no other could take it
over, and a history would keep customers' text where an erasure does not look. What must outlast a crash is the replies
that were paid for, and those are in the store.
"""

import math
import os
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import aclosing
from itertools import takewhile
from typing import Any

from dawam.client import building
from dawam.client.client import Client
from dawam.client.each import for_each
from dawam.session.errors import DawamError, UsageError
from dawam.session.replay.differences import Difference
from dawam.session.settings.fields import Settings
from dawam.store.log import saved_replies
from dawam.workers.activities import providers_of

from .calls import judge_calls
from .deploy import NewWorker
from .recordings import OUTAGES, Recording, Source, labelled, recordings, source_of
from .report import Report, Totals, in_order
from .sending import StoppedError
from .turns import Judge, ProviderDownError, Turns

_AT_ONCE = 8
_MOST_FAILURES = 10
"""After this many sessions in a row that the provider has failed, the rest are not asked."""


async def backtest(
    client: Client,
    sessions: Iterable[str | os.PathLike[str]] = (),
    *,
    labels: Mapping[str, str] | None = None,
    requests: bool = False,
    baseline: bool = False,
    budget: float | None = None,
    settings: Settings | None = None,
    same: Judge | None = None,
    on_progress: Callable[[Report], object] | None = None,
    on_difference: Callable[[Difference], object] | None = None,
    **options: Any,
) -> Report:
    """Find out what a worker with these `options` would have done in recorded sessions. See docs/backtests.md.

    No tool runs, and no session changes. The options are those of `Worker`.

    Args:
        sessions: Ids, and paths of exports. Their subagents are tried too.
        labels: Adds the sessions that have all these labels.
        requests: Also asks the model each recorded turn again, which costs money.
        baseline: Asks each turn once more with nothing changed, to show how much the model varies by itself.
        budget: In US dollars. A request starts only if its estimate fits. To go on, call this again with more.
        settings: These replace each session's own. The worker's `defaults` replace only those that it did not choose.
        same: Judges whether two replies mean the same. It gets the recorded one first, and may be async.
        on_progress: Gets the report so far. Its first call with the stage `asking` comes before any request.
        on_difference: Gets each difference as it is found. The report then keeps only their counts.
    """
    if not requests and (baseline or budget is not None or same):
        raise UsageError("a baseline, a budget and a judge are only for a backtest that makes requests (--requests)")
    if budget is not None and not (isinstance(budget, int | float) and 0 < budget < math.inf):
        raise UsageError(f"budget: it is a number of US dollars above 0, not {budget!r}")
    worker = NewWorker(client, building.patch(settings), options)
    run = _Run(worker, Report(budget=budget, baseline=Totals() if baseline else None), on_progress, on_difference)
    with client._connection.explaining():
        await run.find([sessions] if isinstance(sessions, str | os.PathLike) else sessions, labels)
        run.report.warnings += await worker.list_tools()
        if requests:
            await run.with_requests(same)
        else:
            await run.each(run.judge)
    run.report.differences.sort(key=in_order)
    run.report.problems.sort()
    run.report.stage = "done"
    return run.report


class _Run:
    def __init__(
        self,
        worker: NewWorker,
        report: Report,
        on_progress: Callable[[Report], object] | None,
        on_difference: Callable[[Difference], object] | None,
    ) -> None:
        self.report = report
        self._worker = worker
        self._connection = worker.setup.connection
        self._on_progress = on_progress or (lambda _: None)
        self._on_difference = on_difference or report.differences.append
        self._sources: list[Source] = []
        self._failures = 0

    async def find(self, sessions: Iterable[str | os.PathLike[str]], labels: Mapping[str, str] | None) -> None:
        sources = list(map(source_of, sessions))
        if labels and not (found := await labelled(self._connection, labels)):
            raise UsageError("no session has these labels")
        self._sources = list(dict.fromkeys([*sources, *(found if labels else ())]))
        if not self._sources:
            raise UsageError("name the sessions to try: their ids, their exports, or labels")

    async def judge(self, recording: Recording) -> None:
        self.report.sessions += 1
        async for difference in judge_calls(recording, self._worker):
            self.report.calls += 1
            self._found(difference)

    async def with_requests(self, same: Judge | None) -> None:
        report, at_once = self.report, self._worker.max_requests or _AT_ONCE
        async with aclosing(providers_of(self._worker.setup, is_local=True)) as providers:
            turns = Turns(self._worker, providers, report, same=same, at_once=at_once, on_wait=self._retrying)

            async def judge_and_estimate(recording: Recording) -> None:
                await self.judge(recording)
                await turns.estimate(recording)

            async def ask(recording: Recording) -> None:
                async for difference in turns.ask(recording):
                    self._failures, report.retrying = 0, None
                    self._found(difference)
                    self._on_progress(report)

            await saved_replies.delete_old(self._connection.store)
            await self.each(judge_and_estimate)
            turns.check_models()
            report.stage = "asking"
            self._on_progress(report)
            await self.each(ask, at_once)
            if report.compared == report.turns:
                await turns.delete_saved()

    async def each(self, act: Callable[[Recording], Awaitable[None]], at_once: int = _AT_ONCE) -> None:
        """Act on every session, a few at a time. One that fails is named, and the rest go on."""
        seen = set[tuple[str | None, str]]()

        async def read(source: Source) -> None:
            async for recording in recordings(self._connection, source):
                if isinstance(recording, str):
                    self._note(recording)
                elif (name := (recording.export, recording.session)) not in seen:
                    seen.add(name)
                    await self._try(act, recording)
                self._on_progress(self.report)

        await for_each(takewhile(lambda _: not self.report.stopped, self._sources), read, at_once)

    async def _try(self, act: Callable[[Recording], Awaitable[None]], recording: Recording) -> None:
        try:
            await act(recording)
        except StoppedError:
            pass
        except OUTAGES:
            raise
        except DawamError as error:
            self._note(f"{recording.session}: {error}")
            self._failures += isinstance(error, ProviderDownError)
            if self._failures >= _MOST_FAILURES:
                self.report.stopped = "provider"

    def _retrying(self, error: str) -> None:
        self.report.retrying = error
        self._on_progress(self.report)

    def _note(self, problem: str) -> None:
        # A session that could not be read for the estimate fails again when its turns are asked.
        if self.report.stage == "reading" or problem not in self.report.problems:
            self.report.problems.append(problem)

    def _found(self, difference: Difference | None) -> None:
        if difference:
            self.report.count(difference)
            self._on_difference(difference)
