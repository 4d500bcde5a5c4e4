"""The sweep for inputs in runs that nothing links to. `store/log/hidden_runs.py` has the theory.

The workers of a store share this sweep, and one listing covers all the sessions that have opened. A round makes none
unless a plain Temporal client has started a run since the last round, or that round was long ago.
"""

import json
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime

from temporalio.client import Client

from dawam.session.errors import BlobError, StoreUnavailableError, VersionError
from dawam.session.inputs import inbox
from dawam.session.log.items import Arrived, Controlled, Item, Opened
from dawam.session.settings.fields import SettingsPatch
from dawam.store.blobs.base import put_blob
from dawam.store.blobs.codec import payload_folder
from dawam.store.log.hidden_runs import LastSweep, UncheckedStart
from dawam.store.log.history import Run, signal_with_start
from dawam.store.log.reader import Logs
from dawam.store.log.visibility import listed

LAG_SECONDS = 10.0
"""The time that Temporal's index gets to list a run. It is also the least time between two rounds."""
_OVERLAP_SECONDS = 60
"""A listing reaches this far back into the one before, since the index lags and clocks differ."""
_CLOSED = "ExecutionStatus != 'Running' AND ExecutionStatus != 'ContinuedAsNew'"
_HALTED = f"{_CLOSED} AND ExecutionStatus != 'Completed' AND ExecutionStatus != 'Canceled'"
_OVERTAKEN = (inbox.Stop, inbox.Interrupt, inbox.ForkAt, inbox.Move)
"""These controls came before the session's later inputs. Now they would undo the work on those."""


class HiddenInputs:
    def __init__(self, temporal: Client, logs: Logs) -> None:
        self._temporal = temporal
        self._logs = logs
        self._hidden = logs.hidden

    async def sweep(self) -> None:
        last, now = await self._hidden.last_sweep(), time.time()
        if last and now - last.at < LAG_SECONDS:
            return
        if last and last.is_stale:
            await self._mark_closed_runs(last.at)
        starts = {key: one for key, one in (await self._hidden.starts()).items() if now - one.opened >= LAG_SECONDS}
        if not (last or starts):
            return
        listed_until = last.listed if last else 0
        await self._hidden.set_last_sweep(LastSweep(at=now, listed=listed_until))
        if any(start.opened + LAG_SECONDS > listed_until for start in starts.values()):
            async for run in listed(self._temporal, f"{_HALTED} AND {_closed_after(listed_until)}"):
                await self._hidden.mark(run.id, run.start_time.timestamp())
            await self._hidden.set_last_sweep(LastSweep(at=time.time(), listed=now))
        for key, start in starts.items():
            with suppress(BlobError, VersionError):  # A damaged session keeps its record, and holds up no other.
                if await self._hidden.is_marked(start.session, start.since):
                    await self._recover(start)
                await self._logs.segments.store.delete(key)

    async def _mark_closed_runs(self, since: float) -> None:
        """Mark the sessions whose heads are behind, because no worker was running or the store was restored."""
        async for run in listed(self._temporal, f"{_CLOSED} AND {_closed_after(since)}"):
            try:
                head = await self._logs.segments.head(run.id)
            except StoreUnavailableError:
                raise
            except (BlobError, VersionError):
                head = None
            if head is None or head.started < run.start_time.timestamp():
                await self._hidden.mark(run.id, run.start_time.timestamp())

    async def _recover(self, start: UncheckedStart) -> None:
        """Send again the inputs of the runs that the start missed. Their ids make this safe to repeat."""
        runs = await self._logs.history.runs(start.session, since=start.since)
        for run_id in sorted(runs, key=runs.__getitem__):
            if start.since < runs[run_id] < start.until:
                run = await self._logs.history.read(start.session, run_id, signals=True)
                # A run with items has had effects, which must not be repeated.
                if run and run.is_halted and not (run.items or run.reset):
                    await self._resend(start, run)

    async def _resend(self, start: UncheckedStart, run: Run) -> None:
        logs, session = self._logs, start.session
        view = await logs.view(session)
        latest = await logs.history.describe(session)
        queue = view.state.task_queue or (latest and latest.task_queue)
        if not (view.exists and queue):
            return
        changed = _settings_named([item for item in await logs.read(view) if item.at >= start.until])
        settings = {name: value for name, value in run.settings.items() if name not in changed}
        texts = list(run.signals)
        if settings:
            change = inbox.ControlInput(id=f"settings-{run.id}", payload=inbox.ChangeSettings(settings=settings))
            texts.insert(0, change.to_json().decode())
        for text in await logs.unread(replace(view, pending=texts)):
            incoming = inbox.read(text)
            if not isinstance(incoming, inbox.Input) or isinstance(incoming.payload, _OVERTAKEN):
                continue
            fields = json.loads(text)
            if settings and isinstance(incoming, inbox.ExternalInput):
                # If the settings are refused, the input must be refused with them.
                fields["settings"] = settings | (incoming.settings or {})
            key = await put_blob(logs.segments.store, json.dumps(fields).encode(), payload_folder(session))
            signal = inbox.StoredInput(id=incoming.id, payload=key, reply_to=incoming.reply_to)
            await signal_with_start(self._temporal, session, queue, signal, latest)


def _closed_after(moment: float) -> str:
    return f"CloseTime > '{datetime.fromtimestamp(max(int(moment) - _OVERLAP_SECONDS, 0), UTC).isoformat()}'"


def _settings_named(items: Sequence[Item]) -> SettingsPatch:
    named: SettingsPatch = {}
    for item in items:
        match item:
            case Opened(settings=settings) | Controlled(control=inbox.ChangeSettings(settings=settings)):
                named |= settings
            case Arrived():
                named |= inbox.settings_of(item.input)
    return named
