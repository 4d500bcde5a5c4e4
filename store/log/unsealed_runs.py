"""Finding the head's run and all later ones, by links between runs, so that ordinary life needs no index.

A run that continued as new and its successor name each other. A run that one of Dawam's senders started names the run
that the sender saw as the latest. If these links lead from the latest run back to the head, they give every run.

Temporal's index is asked only if there is a sign that someone has interfered, so that links may be missing:

1. A run was terminated, failed, was reset or was deleted, and is not simply the head's run with none after it.
2. The links do not reach the head, and the head is behind, as it is after a restore of the store.
3. The links end at a run that a plain client started, and the store warns of hidden runs. See `hidden_runs.py`.
"""

import math
import time
from collections.abc import Iterable

from .hidden_runs import HiddenRuns, UncheckedStart
from .history import History, Run
from .segments import Head, Segments


class UnsealedRuns:
    def __init__(
        self,
        history: History,
        segments: Segments,
        hidden: HiddenRuns,
        session: str,
        head: Head | None,
        *,
        signals: bool,
    ) -> None:
        self.ignored: str | None = None
        """Temporal's latest run, if it began no later than the head's."""
        self._history, self._segments, self._hidden = history, segments, hidden
        self._session, self._head, self._signals = session, head, signals
        self._head_run = head.run if head else None
        self._since = head.started if head else 0
        self._read: dict[str, Run] = {}
        self._tried: set[str] = set()
        # A run counts as missing only if the head or a run next to it names it. The index alone is not enough, since it
        # may still list the runs of a removed session.
        self._needed = {head.run} if head and head.run and not head.sealed else set()
        self._before: str | None = None

    @property
    def runs(self) -> list[Run]:
        """Oldest first."""
        return sorted((run for run in self._read.values() if run.id != self._before), key=lambda run: run.started)

    @property
    def missing(self) -> set[str]:
        """The runs that Temporal has deleted."""
        return self._needed - self._read.keys() - {self._before}

    async def find(self, before: str | None, after: str | None) -> bool:
        """Read the runs, up to the run `before` if that is given. Return False if the head has moved on meanwhile."""
        self._before = newest = before
        if before and before == self._head_run:
            return True
        if before is None and (latest := await self._history.describe(self._session)):
            newest = latest.run_id
            if self._head and latest.start_time.timestamp() <= self._since:
                self.ignored = newest
        await self._follow([self._head_run, after, None if self.ignored else newest])
        if self.ignored and not self.missing:
            return True

        first = self._first_of(newest)
        if self._shows_interference(newest, first):
            await self._list()
        elif first and first.id != self._head_run and not (first.previous and first.previous.id):
            return await self._check_unlinked(first)
        return True

    async def _follow(self, run_ids: Iterable[str | None]) -> None:
        """Read these runs, and those that they link to."""
        unread = list(run_ids)
        while unread:
            if (run_id := unread.pop()) is None or run_id in self._tried:
                continue
            self._tried.add(run_id)
            is_opening = run_id == self._before
            if run := await self._history.read(self._session, run_id, signals=self._signals and not is_opening):
                self._read[run_id] = run
                earlier = None if run_id == self._head_run else run.predecessor
                linked = [one for one in (None if is_opening else run.successor, earlier) if one]
                self._needed.update(one for one in linked if one != self._head_run)
                unread += [*linked, self._earlier(run)]

    def _earlier(self, run: Run) -> str | None:
        """The run before this one, if it is known and is not older than the head's."""
        if run.id == self._head_run:
            return None
        if run.previous and run.previous.started > self._since:
            return run.previous.id
        return run.predecessor

    def _first_of(self, newest: str | None) -> Run | None:
        """The run at which the links back from the newest one end."""
        run, seen = self._read.get(newest or ""), set()
        while run and run.id not in seen and (earlier := self._read.get(self._earlier(run) or "")):
            seen.add(run.id)
            run = earlier
        return run

    def _shows_interference(self, newest: str | None, first: Run | None) -> bool:
        if self.missing or any(run.is_halted or run.reset for run in self._read.values()):
            return True
        if first and self._earlier(first) not in (None, self._head_run):
            return True  # The run that its sender saw has been deleted since.
        # Temporal names no latest run once that has been deleted, even if it still has earlier ones.
        had_no_latest = newest is None or (first and first.id != self._head_run and _began_alone(first))
        return bool(had_no_latest) and self._head_run in self._read

    async def _check_unlinked(self, first: Run) -> bool:
        """Deal with a run that names none before it. Return False if the head has moved on."""
        head = self._head
        has_later_steps = any(run.items or run.completed for run in self.runs if run.id != self._head_run)
        if has_later_steps or (head and not head.sealed):
            if await self._segments.head(self._session) != head:
                return False
            await self._list()
        elif _began_alone(first):
            return True
        elif await self._hidden.is_marked(self._session, self._since):
            await self._list()
        elif self._before:
            last_sweep = await self._hidden.last_sweep()
            if last_sweep and last_sweep.is_stale:
                await self._list()
            else:
                start = UncheckedStart(
                    session=self._session, since=self._since, until=first.started, opened=time.time()
                )
                await self._hidden.add_start(self._before, start)
        return True

    async def _list(self) -> None:
        listed = await self._history.runs(self._session, since=self._since)
        # A run that was open when it was read may have more items by now. Reading a later run would show them as a gap.
        last = [self._before or "", *(run.id for run in self._read.values() if run.is_open)]
        starts = listed | {run.id: run.started for run in self._read.values()}
        until = min(starts.get(run, math.inf) for run in last)
        await self._follow(run for run, started in listed.items() if self._since < started < until)


def _began_alone(run: Run) -> bool:
    """Whether the run's sender saw that Temporal had no latest run."""
    return run.previous is not None and run.previous.id is None
