"""Reading a session's whole log, from its sealed segments and the histories of the runs that are not sealed yet.

A run writes the head twice: when it registers, with the state that it starts from, and when it seals, with the state
that it ends with. So the head is correct up to some point, and everything later is in Temporal:

1. In the run that the head names. Unless that run has sealed, its markers hold newer items. Even if it has, signals may
   have reached it afterwards.
2. In later runs, which no worker has registered, because they ended first or are still waiting. They have no items, but
   they have signals, and the settings that they were started with.

`Logs.view` starts from the head's state and applies these runs in order. `unsealed_runs.py` finds them. An item is
applied only if it has the next seq. If a seq or a whole run is missing, a history has expired, and the view reports a
gap.

A head that was restored from a backup is merely further behind, so the same procedure rebuilds everything after it. In
that case a gap can also be a step that was too large for the history, and whose payload is not in the backup.
"""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

from temporalio.client import Client

from dawam.session.errors import DawamError
from dawam.session.inputs import inbox
from dawam.session.inputs.pending import is_new
from dawam.session.inputs.state import Answer
from dawam.session.log.forks import Window
from dawam.session.log.items import Answered, Item, Note
from dawam.session.settings.fields import SettingsPatch
from dawam.session.state import State
from dawam.store.blobs.base import BlobStore
from dawam.store.blobs.codec import get_if_present
from dawam.workflows.payloads import RunStart

from .hidden_runs import HiddenRuns
from .history import History, Reset, Run, UnconfirmedReply
from .segments import Head, HeadChangedError, Segments
from .unsealed_runs import UnsealedRuns


@dataclass
class SessionView:
    """A session at one moment: its sealed log, plus everything that has happened since."""

    head: Head | None
    state: State = field(default_factory=State)
    segment: str | None = None
    items: list[Item] = field(default_factory=list)
    """The items that are not sealed yet."""
    pending: list[str] = field(default_factory=list)
    """The inputs that may not be in the log yet. The session drops any that it has already seen."""
    last_input: float = 0
    """When the latest input came to one of the runs that were read."""
    gap: bool = False
    """Whether part of the log is lost, because an unsealed run has expired or cannot be read in full."""
    items_after_gap: list[Item] = field(default_factory=list)
    """These cannot be applied to the state, since the items before them are missing."""
    maybe_taken: list[str] = field(default_factory=list)
    """The pending inputs that a lost step may already have taken."""
    resets: list[Reset] = field(default_factory=list)
    replies: list[UnconfirmedReply] = field(default_factory=list)
    exists: bool = False
    run: str | None = None
    """The latest run that was read."""
    events: int = 0
    """How many of that run's events were read."""
    ignored_run: str | None = None
    """Temporal's latest run, if it began no later than `head.started`. It may belong to a removed session."""
    settings: SettingsPatch = field(default_factory=dict)
    """The start settings of runs that never registered. The inputs of those runs must not run without them."""

    def skip_missing_run(self) -> None:
        """Record that the next run's history is gone. That run may have taken any of the inputs pending so far."""
        self.gap = True
        self.maybe_taken += self.pending

    def add(self, run: Run) -> None:
        """Apply the next run to the view."""
        head = self.head
        self.exists, self.run, self.events = True, run.id, run.events
        self.last_input = max(self.last_input, run.last_input)
        is_named_by_head = head is not None and run.id == head.run
        is_sealed = head is not None and is_named_by_head and head.sealed
        if run.reset and not is_sealed:
            self.resets.append(run.reset)
        has_new_steps = not is_sealed and not run.reset
        signals_read = max(run.cursor or 0, 0)
        if run.damage and has_new_steps:
            self.gap = True
            self.maybe_taken += [*self.pending, *run.signals[signals_read : run.signals_before_damage]]
        if run.cursor is not None and has_new_steps:
            # Drop the earlier inputs that this run has read. A rejected one leaves its id free, and so would look new.
            # A negative cursor says how many of them are still unread.
            self.pending = self.pending[run.cursor :] if run.cursor < 0 else []
        if not run.completed:
            unread = run.signals[signals_read:]
            if is_sealed:
                # The head has those that came before the seal. A second copy would earn its sender a second reply.
                unread = _without(unread, self.pending)
            self.pending += unread
        if not is_named_by_head:
            self.settings |= run.settings
        self.replies += run.replies
        for item in run.items:
            if item.seq == self.state.seq + 1:
                self._append(item)
            elif item.seq > self.state.seq and not run.reset:
                self.gap = True
                self.items_after_gap.append(item)

    def _append(self, item: Item) -> None:
        self.state.apply(item)
        self.items.append(item)
        if item.kind == "opened":
            self.settings = {}
        elif isinstance(item, Note) and item.cause == "gap":
            self.gap, self.items_after_gap, self.maybe_taken = False, [], []


def _without(signals: list[str], known: list[str]) -> list[str]:
    """The signals, less one copy of each that is known."""
    left, rest = Counter(known), []
    for signal in signals:
        if left[signal]:
            left[signal] -= 1
        else:
            rest.append(signal)
    return rest


class Logs:
    """Reads the log of any session, from the store and from Temporal."""

    def __init__(self, temporal: Client, store: BlobStore) -> None:
        self.segments = Segments(store)
        self.history = History(temporal)
        self.hidden = HiddenRuns(store, temporal.namespace)

    async def view(
        self, session: str, *, before: str | None = None, after: str | None = None, with_pending: bool = False
    ) -> SessionView:
        """Read the session as it is now, or as it was when the run `before` began.

        Only the run that is opening passes `before`. `after` names a run that must be read even if Temporal's index
        does not list it yet. Without `with_pending`, the runs' signals are not read, so the view's `pending` is
        incomplete.
        """
        if with_pending and before is None:
            await self.history.wait_for_buffered_signals(session)
        while True:
            head = await self.segments.head(session)
            if head and await self._calls_off_removal(head):
                continue
            unsealed = UnsealedRuns(self.history, self.segments, self.hidden, session, head, signals=with_pending)
            if await unsealed.find(before, after):
                break
        view = SessionView(head, exists=head is not None and not head.is_empty, ignored_run=unsealed.ignored)
        if head:
            run_start = head.run_start
            view.state, view.segment, view.pending = run_start.state.draft(), run_start.segment, list(run_start.pending)
        runs, missing = unsealed.runs, unsealed.missing
        # Handle each missing run in its place, since a gap note in the log covers only the runs before the note.
        if head and head.run in missing:
            view.skip_missing_run()
        for run in runs:
            if run.predecessor in missing:
                view.skip_missing_run()
            view.add(run)
            if run.successor in missing:
                view.skip_missing_run()
        return view

    async def _calls_off_removal(self, head: Head) -> bool:
        """If a session has been resumed just as a removal has marked its head, take the mark off. See `removal.py`."""
        if head.removing is None:
            return False
        latest = await self.history.describe(head.session)
        if latest is None or latest.start_time.timestamp() <= head.removing:
            return False
        with suppress(HeadChangedError):
            await self.segments.replace_head(head, head.model_copy(update={"removing": None}))
        return True

    async def fresh_head(self, session: str, run_start: RunStart) -> Head:
        """Make a head that causes readers to ignore any runs that Temporal still has under this id."""
        latest = await self.history.describe(session)
        return Head(session=session, run_start=run_start, started=latest.start_time.timestamp() if latest else 0)

    async def sessions(self) -> tuple[dict[str, str | None], list[DawamError]]:
        """Map every session to its parent, most recently started or resumed first.

        The second value has an error for each head that cannot be read.
        """
        runs, errors = await self.history.open_sessions(), []
        started = {run.id: run.start_time.timestamp() for run in runs}
        parents = {run.id: run.parent_id for run in runs}
        async for head in self.segments.heads():
            if isinstance(head, DawamError):
                errors.append(head)
            elif not head.is_empty:
                started.setdefault(head.session, max(head.started, head.run_start.state.at))
                parents[head.session] = head.parent.session if head.parent else None
        # A child whose parent is not listed counts as a root. Otherwise a listing of roots would never lead to it.
        ids = sorted(started, key=started.__getitem__, reverse=True)
        return {session: parents[session] if parents[session] in started else None for session in ids}, errors

    async def read(self, view: SessionView, after: int = 0) -> list[Item]:
        """Read every item after the seq `after`, including those of abandoned branches."""
        sealed = view.head.run_start.state.seq if view.head else 0
        items = await self.segments.read(view.segment, after) if after < sealed else []
        return items + [item for item in view.items if item.seq > after]

    async def unread(self, view: SessionView) -> list[str]:
        """The inputs that the session has not read yet, with large ones fetched. The view needs `with_pending`."""
        store, entries = self.segments.store, {text: inbox.read(text) for text in view.pending}
        seen = await self.segments.find_inputs(
            view.segment, [incoming.id for incoming in entries.values() if incoming.id]
        )
        texts: list[bytes | None] = []
        for text, incoming in entries.items():
            if isinstance(incoming, inbox.Malformed) or not is_new(view.state, incoming, seen):
                continue
            if isinstance(incoming, inbox.StoredInput):
                texts.append(await get_if_present(store, incoming.payload))
            else:
                texts.append(text.encode())
        return [text.decode() for text in texts if text is not None]

    async def has_seen(self, view: SessionView, input_id: str) -> bool:
        """Whether an input of any age has used this id."""
        return view.state.inputs.has_seen(input_id) or await self._forgotten_at(view, input_id) is not None

    async def answer(self, view: SessionView, input_id: str) -> Answer:
        """The input's answer according to the log so far, however old the input is."""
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
        """The answer to an input that the state has forgotten. `seq` is where the input is in the log."""
        items = await self.segments.read(segment, seq - 1)
        answers = (item for item in items if isinstance(item, Answered) and input_id in item.inputs)
        if answered := next(answers, None):
            return Answer.of(answered)
        return State.of(items[:1]).inputs.answer(input_id)

    async def window(self, segment: str | None, unsealed: list[Item]) -> list[Item]:
        """The items that a request to the model is built from: the current branch, less what was compacted away.

        Segments are read newest first, and only as far back as needed.
        """
        window = Window()
        window.add(unsealed)
        async for _, sealed, hidden in self.segments.chain(segment):
            if window.is_whole:
                break
            if sealed.first <= window.branch.through:
                window.add(await self.segments.items(sealed, hidden))
        return window.items
