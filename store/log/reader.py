"""A session's whole log, put together from its sealed segments and the histories of runs not yet sealed.

A run writes the head twice: when it registers, with the state that it starts from, and when it seals, with the one
that it ends with. So the head is right up to some point, and all that came later is in Temporal:

1. The run that the head names. Unless it sealed, its markers hold newer items. Even if it did, signals may have reached
   it afterwards.
2. Later runs, which ended or still wait before any worker has registered them. They have no items, but they have
   signals, and the settings that those were sent with.

`Logs.view` reads these in order. Temporal's index of runs lags, so it also follows each run to its successor and asks
for the latest. Items count only if they carry on from the head's seq, and a hole means that a history has expired.

A head that was restored from a backup is only further behind, so the same reading rebuilds all that came after it.
There a hole can also be a step that was too large for history, and whose payload the backup lacks.
"""

from dataclasses import dataclass, field

from temporalio.client import Client

from dawam.session.errors import DawamError
from dawam.session.inputs import inbox
from dawam.session.inputs.pending import is_new
from dawam.session.inputs.state import Answer
from dawam.session.log.forks import Branch
from dawam.session.log.items import Answered, Compacted, Item, Note
from dawam.session.settings.fields import SettingsPatch
from dawam.session.state import State
from dawam.store.blobs.base import BlobStore
from dawam.store.blobs.codec import get_if_present
from dawam.workflows.payloads import RunStart

from .history import History, Reset, Run, UnconfirmedReply
from .segments import Head, Segments


@dataclass
class SessionView:
    """A session as it stands: what is sealed, and what has happened since."""

    head: Head | None
    state: State = field(default_factory=State)
    segment: str | None = None
    items: list[Item] = field(default_factory=list)
    """Not yet sealed."""
    pending: list[str] = field(default_factory=list)
    """Signals that may not be in the log. The inbox drops those that are."""
    gap: bool = False
    """An unsealed run has expired, or cannot be read whole."""
    stranded: list[Item] = field(default_factory=list)
    """The items beyond the gap."""
    doubtful: list[str] = field(default_factory=list)
    """Pending inputs that a step in the gap may have taken."""
    resets: list[Reset] = field(default_factory=list)
    replies: list[UnconfirmedReply] = field(default_factory=list)
    exists: bool = False
    run: str | None = None
    """The latest run that was read, and in `events` how much of it."""
    events: int = 0
    disowned: str | None = None
    """Temporal's latest run under this id, if it began no later than the head: it may be of a removed session."""
    settings: SettingsPatch = field(default_factory=dict)
    """What runs were started with that never registered. Their inputs must not run without it."""

    def skip_missing_run(self) -> None:
        """The next run's history is gone. It may have taken any of the pending inputs so far."""
        self.gap = True
        self.doubtful += self.pending

    def add(self, run: Run) -> None:
        """Take in the next run."""
        head = self.head
        self.exists, self.run, self.events = True, run.id, run.events
        is_heads = head is not None and run.id == head.run
        is_sealed = head is not None and is_heads and head.sealed
        if run.reset and not is_sealed:
            self.resets.append(run.reset)
        if run.damage and not is_sealed and not run.reset:
            self.gap = True
            self.doubtful += [*self.pending, *run.signals[max(run.cursor or 0, 0) : run.doubtful]]
        if run.cursor is not None and not is_sealed and not run.reset:
            # An input that was rejected has left its id free, so the inbox would take it for a new one.
            self.pending = self.pending[run.cursor :] if run.cursor < 0 else []
        if not run.completed:
            self.pending += run.signals[max(run.cursor or 0, 0) :]
        if not is_heads:
            self.settings |= run.settings
        self.replies += run.replies
        for item in run.items:
            if item.seq == self.state.seq + 1:
                self._append(item)
            elif item.seq > self.state.seq and not run.reset:
                self.gap = True
                self.stranded.append(item)

    def _append(self, item: Item) -> None:
        self.state.apply(item)
        self.items.append(item)
        if item.kind == "opened":
            self.settings = {}
        elif isinstance(item, Note) and item.cause == "gap":
            self.gap, self.stranded, self.doubtful = False, [], []


class Logs:
    def __init__(self, temporal: Client, store: BlobStore) -> None:
        self.segments = Segments(store)
        self.history = History(temporal)

    async def view(
        self, session: str, *, before: str | None = None, after: str | None = None, with_pending: bool = False
    ) -> SessionView:
        """The session as it stands, or as it stood when the run `before` began. `after` is a run not to be missed."""
        if with_pending and before is None:
            await self.history.wait_for_buffered_signals(session)
        head = await self.segments.head(session)
        view = SessionView(head, exists=head is not None and not head.is_empty)
        if head:
            run_start = head.run_start
            view.state, view.segment, view.pending = run_start.state.draft(), run_start.segment, list(run_start.pending)
        runs, missing = await self._unsealed_runs(session, view, before, after, with_pending)
        # Each missing run counts at its place, since a gap note in the log accounts only for those before it.
        if head and head.run in missing:
            view.skip_missing_run()
        for run in runs:
            if run.predecessor in missing:
                view.skip_missing_run()
            view.add(run)
            if run.successor in missing:
                view.skip_missing_run()
        return view

    async def _unsealed_runs(
        self, session: str, view: SessionView, before: str | None, after: str | None, signals: bool
    ) -> tuple[list[Run], set[str]]:
        """The last run to register and those after it, oldest first. And the ids of those that Temporal has deleted."""
        head = view.head
        if head and head.run and head.run == before:
            return [], set()
        listed = await self.history.runs(session, since=head.started if head else 0)
        if before is None and (latest := await self.history.describe(session)):
            view.disowned = latest.run_id if head and latest.start_time.timestamp() <= head.started else None
            listed[latest.run_id] = latest.start_time.timestamp()
        since, until = head.started if head else 0, listed.get(before or "", float("inf"))
        unread = [run for run, started in listed.items() if since < started < until]
        unread += [one for one in (after, head.run if head else None) if one]
        runs: dict[str, Run] = {}
        # The index may still list a run of a removed session. One that another run names must have been this one's.
        needed = {head.run} if head and head.run and not head.sealed else set()
        tried = {before}
        while unread:
            if (run_id := unread.pop()) in tried:
                continue
            tried.add(run_id)
            if run := await self.history.read(session, run_id, signals=signals):
                runs[run_id] = run
                earlier = None if head and run_id == head.run else run.predecessor
                linked = [one for one in (run.successor, earlier) if one and not (head and one == head.run)]
                needed.update(linked)
                unread += linked
        missing = {run_id for run_id in needed if run_id not in runs and run_id != before}
        return sorted(runs.values(), key=lambda run: run.started), missing

    async def fresh_head(self, session: str, run_start: RunStart) -> Head:
        """A head that disowns the runs that Temporal still has under this id."""
        latest = await self.history.describe(session)
        return Head(session=session, run_start=run_start, started=latest.start_time.timestamp() if latest else 0)

    async def sessions(self) -> tuple[dict[str, str | None], list[DawamError]]:
        """All sessions, the latest to start or resume first, each with its parent. And why any head cannot be read."""
        runs, errors = await self.history.open_sessions(), []
        started = {run.id: run.start_time.timestamp() for run in runs}
        parents = {run.id: run.parent_id for run in runs}
        async for head in self.segments.heads():
            if isinstance(head, DawamError):
                errors.append(head)
            elif not head.is_empty:
                started.setdefault(head.session, max(head.started, head.run_start.state.at))
                parents[head.session] = head.parent.session if head.parent else None
        # A child whose parent cannot be listed stands on its own, or nothing would show it.
        ids = sorted(started, key=started.__getitem__, reverse=True)
        return {session: parents[session] if parents[session] in started else None for session in ids}, errors

    async def read(self, view: SessionView, after: int = 0) -> list[Item]:
        """Every item after a seq, those of abandoned branches too."""
        sealed = view.head.run_start.state.seq if view.head else 0
        items = await self.segments.read(view.segment, after) if after < sealed else []
        return items + [item for item in view.items if item.seq > after]

    async def unread(self, view: SessionView) -> list[str]:
        """The inputs that the session has yet to take, with large ones fetched. The view needs `with_pending`."""
        store, entries = self.segments.store, {text: inbox.read(text) for text in view.pending}
        seen = await self.segments.find_inputs(
            view.segment, [incoming.id for incoming in entries.values() if incoming.id]
        )
        texts = [
            await get_if_present(store, incoming.payload) if isinstance(incoming, inbox.StoredInput) else text.encode()
            for text, incoming in entries.items()
            if not isinstance(incoming, inbox.Malformed) and is_new(view.state, incoming, seen)
        ]
        return [text.decode() for text in texts if text is not None]

    async def has_seen(self, view: SessionView, input_id: str) -> bool:
        """Whether an input of any age has used this id up."""
        return view.state.inputs.has_seen(input_id) or await self._forgotten_at(view, input_id) is not None

    async def answer(self, view: SessionView, input_id: str) -> Answer:
        """What the log says of an input so far, however old it is."""
        seq = await self._forgotten_at(view, input_id)
        if seq is None:
            return view.state.inputs.answer(input_id)
        return await self.sealed_answer(view.segment, input_id, seq)

    async def _forgotten_at(self, view: SessionView, input_id: str) -> int | None:
        """The seq of an input that is so old that only the store remembers it."""
        inputs = view.state.inputs
        if inputs.has_seen(input_id) or not inputs.has_ids_in_store:
            return None
        return (await self.segments.find_inputs(view.segment, [input_id])).get(input_id)

    async def sealed_answer(self, segment: str | None, input_id: str, seq: int) -> Answer:
        """The answer to an input that the state has forgotten, and that the log took in at `seq`."""
        items = await self.segments.read(segment, seq - 1)
        answers = (item for item in items if isinstance(item, Answered) and input_id in item.inputs)
        if answered := next(answers, None):
            return Answer(state=answered.state, text=answered.text)
        return State.of(items[:1]).inputs.answer(input_id)

    async def window(self, segment: str | None, unsealed: list[Item]) -> list[Item]:
        """The current branch from where its last compaction keeps, reading no older segment than that needs."""
        branch, keep_from, window = Branch(), 0, []

        def take(items: list[Item]) -> None:
            nonlocal keep_from
            for item in branch.backwards(items):
                if item.seq >= keep_from:
                    window.append(item)
                if isinstance(item, Compacted) and not keep_from:
                    keep_from = item.keep_from

        take(unsealed)
        async for _, sealed, hidden in self.segments.chain(segment):
            if branch.through < keep_from:
                break
            if sealed.first <= branch.through:
                take(await self.segments.items(sealed, hidden))
        return window[::-1]
