"""What a session remembers of its log. Only `State.apply` changes it: live, on resume and in forks.

The state is a fold of the log's items. So a worker, a follower and a fork all agree on it, and a stored state can stand
for all the items before it. It holds no conversation, because requests are built from the log itself. That keeps it
small however long the session runs.

Each concern has its own part, defined in the `state.py` of that concern's folder. A part changes only its own fields.
This file sends each item to the parts that it concerns, and holds the questions that span several of them.

Replay applies recorded items with today's `apply`. So the effect of an existing item must never change in a way that
`commands.commands` can see. New behaviour needs a new item, or a new field of one.
"""

from collections.abc import Iterable
from typing import Literal, Self, assert_never

from pydantic import ConfigDict, Field

from .budget.spent import Spent
from .budget.state import BudgetState
from .calls.files_read import FilesRead
from .calls.instructions import instructions_text
from .calls.operations import Operation, Outcome
from .calls.state import CallsState, OpenCall, OpenOperation
from .compat.migrations import STATE_MIGRATIONS
from .context import sizes
from .context.state import ContextState
from .files import FilesState
from .hooks.state import HooksState
from .inputs import inbox
from .inputs.state import PENDING, Answer, InputsState
from .log import items as log
from .log.items import Item, StopReason
from .record import Record, Versioned
from .settings.configuration import Configuration
from .settings.fields import SettingsPatch
from .settings.state import SessionSettings
from .subagents.protocol import TASK, Bulletin
from .subagents.state import TreeState
from .text import one_line, title_of
from .turns.state import TaskState, TurnsState


class Lineage(Record):
    """The session that a fork was made from, and the seq of the fork point."""

    parent: str
    seq: int


class State(Versioned):
    model_config = ConfigDict(frozen=False)
    migrations = STATE_MIGRATIONS

    v: int = 3
    seq: int = 0
    at: float = 0
    """`seq` and `at` are those of the latest item."""

    settings: SessionSettings = SessionSettings()
    inputs: InputsState = Field(default_factory=InputsState)
    turns: TurnsState = Field(default_factory=TurnsState)
    task: TaskState = Field(default_factory=TaskState)
    context: ContextState = Field(default_factory=ContextState)
    calls: CallsState = Field(default_factory=CallsState)
    budget: BudgetState = Field(default_factory=BudgetState)
    tree: TreeState = Field(default_factory=TreeState)
    hooks: HooksState = Field(default_factory=HooksState)
    files: FilesState = Field(default_factory=FilesState)

    title: str | None = None
    """From the first prompt of the current branch. Text that a hook refuses never joins the conversation."""
    task_queue: str | None = None
    host: str | None = None
    """The host that holds the workspace, and so runs new operations."""
    has_old_deploy: bool = False
    """The worker has other tools or another default prompt than the session's configuration."""
    lineage: Lineage | None = None
    """For a fork: the session that it was made from, and where."""
    forking: log.Controlled | None = None
    """The `fork` control that is being carried out."""
    stopping: Literal["now", "when-idle"] | None = None
    closed: StopReason | None = None
    closed_before: StopReason | None = None
    """Why the session was last closed. It closes again for that reason if the input that reopened it is rejected."""

    @classmethod
    def of(cls, items: Iterable[Item]) -> Self:
        state = cls()
        for item in items:
            state.apply(item)
        return state

    def draft(self) -> Self:
        """A copy that can change without changing this state."""
        parts = ("inputs", "turns", "task", "context", "calls", "budget", "tree", "files", "hooks")
        return self.model_copy(update={name: getattr(self, name).draft() for name in parts})

    def trimmed(self) -> Self:
        """A copy without old answers. Use it only once the whole log is sealed, so that the store has them."""
        state = self.draft()
        state.inputs.forget_old_answers()
        return state

    # Questions that span the parts

    @property
    def busy(self) -> bool:
        """Whether the model is working on an input, or is about to."""
        return bool(self.inputs.waiting or self.inputs.working)

    @property
    def wants_turn(self) -> bool:
        """Whether an input awaits its answer, and the model has something new to see."""
        if self.inputs.waiting:
            return True
        return bool(self.inputs.working) and (self.turns.has_unseen_results or self._owes_interim_reply)

    @property
    def _owes_interim_reply(self) -> bool:
        if not any(input_id in self.inputs.working for input_id in self.inputs.interim):
            return False
        return any(call.awaits not in ("", call.told) for call in self.own_calls)

    @property
    def idle(self) -> bool:
        has_inputs = self.busy or self.inputs.suspended or self.inputs.queued or self.settings.changes
        has_work = self.turns.current or self.calls.open or self.context.compaction or self.forking
        return not (has_inputs or self.hooks.input or has_work)

    @property
    def reads_inputs(self) -> bool:
        """False during a stop or a fork. Inputs that arrive behind one wait until it is complete."""
        return self.stopping != "now" and self.forking is None

    @property
    def own_calls(self) -> list[OpenCall]:
        """The open calls of the inputs being worked on. The others belong to suspended inputs."""
        overrides = self.overrides
        return [call for call in self.calls.open.values() if call.overrides == overrides]

    def may_see(self, call: OpenCall) -> bool:
        """Whether the model may see the call's result now. It would act on it under the overrides of the next turn."""
        return call.overrides == self.overrides or not self.inputs.unanswered

    @property
    def results_under_review(self) -> list[str]:
        """The calls whose result, or the end of whose command in the background, awaits the hook `after_call`."""
        calls = self.calls.background | self.calls.open
        ended = {call_id: call for call_id, call in calls.items() if call.has_unreviewed_result}
        return [call_id for call_id, call in ended.items() if call_id not in self.calls.open or self.may_see(call)]

    @property
    def is_reviewing_calls(self) -> bool:
        """Whether the next turn waits for `before_call` or `after_call`."""
        calls = self.calls.open.values()
        return any(call.unreviewed or (call.has_unreviewed_result and self.may_see(call)) for call in calls)

    @property
    def configuration(self) -> Configuration | None:
        return self.settings.configuration

    @property
    def overrides(self) -> SettingsPatch:
        return self.settings.overrides

    @property
    def next_model(self) -> str:
        assert self.configuration
        return self.turns.fallback or self.configuration.model

    # The fold

    def apply(self, item: Item) -> None:
        self.seq, self.at = item.seq, item.at
        self.turns.recovery = self.turns.recovery.after(item)
        match item:
            # The session and its settings
            case log.Opened():
                self._open(item)
            case log.Configured():
                self._configure(item)
            case log.Deployed():
                self.has_old_deploy = True
            case log.Forked():
                self._fork(item)
            case log.Closed():
                self._close(item)

            # Inputs
            case log.Arrived():
                self._queue(item.input)
            case log.Accepted():
                self.inputs.accept(item)
                self.settings = self.settings.accepted(item.id)
                self.tree.changed_at = item.seq
            case log.Received(delivery="queue"):
                self.inputs.queue_received(item.id, item.text)
            case log.Received() | log.Dequeued():
                self._join(item.id, self.inputs.waiting)
                self.title = self.title or title_of(log.as_typed(item))
                self._grow(item.text, len(log.images_of(item)) + sizes.pages(log.files_of(item)))
                self.files.receive(item.seq, item.id, log.files_of(item))
                if isinstance(item, log.Received) and item.interim:
                    self.inputs.interim += (item.id,)
            case log.Crashed():
                self._join(item.id, self.inputs.waiting)
                self._grow(item.reason)
            case log.Controlled():
                self._control(item)
            case log.Rejected():
                if item.id and self.inputs.reject(item.id, item):
                    self.settings = self.settings.without_input(item.id)
            case log.Answered():
                self._answer(item)
            case log.ReplyOwed():
                self.inputs.replies_owed += (item,)
            case log.Replied():
                self.inputs.reply_sent(item)

            # Turns
            case log.Note(uploads=placed) if placed:
                self.files.place(placed)
                self._grow("".join(placed.texts.values()))
            case log.Note():
                self._note(item)
            case log.Turn():
                self._start_turn(item)
            case log.Responded():
                self._respond(item)
            case log.Compacted():
                self._end_summary(item)
                self.context.compacted(item)
                self.calls.compacted(item)
            case log.Trial():
                self._end_summary(item.compaction)
            case log.Aborted():
                self._abort(item)
            case log.Recovery():
                self._recover(item)
            case log.Checking():
                self.turns.checking = item.seq

            # Calls
            case log.Translated():
                self._plan_call(item)
            case log.Previewed():
                self.calls.update(item.call_id, diff=item.diff)
            case log.OperationChanged():
                self._change_operation(item)
            case log.Cancelling():
                self.calls.cancel(item)
            case log.Waiting():
                self.calls.wait(item)
            case log.Resulted():
                self._end_call(item)
            case log.Backgrounded():
                self.calls.move_to_background(item)
            case log.Exited():
                self._exit(item)

            # Hooks
            case log.Hooked():
                self.hooks.names = item.hooks
                self.hooks.ask_for_instructions(item.seq)
            case log.ReviewingInput():
                self.hooks.input = item
            case log.Reviewed():
                self.hooks.reviewed(item)
            case log.ReviewingCall():
                self.calls.update(item.call_id, unreviewed=item.work)
            case log.ReviewingOutcome():
                self.calls.keep_unreviewed_outcome(item)

            # Subagents
            case log.Granted():
                self._grant(item)
            case log.Spawned():
                self.calls.update_child(item.call_id, session=item.session)
            case log.Heard():
                self._take_bulletin(item.bulletin)
            case log.Reserved():
                self.budget.reserve(item, self.calls.open)
            case log.Bound():
                self._inherit(item)
            case _:
                assert_never(item)

    # The session and its settings

    def _open(self, item: log.Opened) -> None:
        self.task_queue = item.task_queue
        self.closed_before, self.closed = self.closed, None
        self.settings = self.settings.opened(item.settings)
        self.tree.changed_at = item.seq
        self.budget.pay_for_cut_off(item.cut_off)
        self.calls.files = self.calls.files.opened(item.at)

    def _configure(self, item: log.Configured) -> None:
        old, new, old_overrides = self.configuration, item.configuration, self.overrides
        self.settings = self.settings.configured(new)
        if item.host != self.host:
            self.host, self.calls.other_host = item.host, None
        self.has_old_deploy = False
        self.closed_before = None
        self.tree.changed_at = item.seq
        if old and new:
            if self.turns.current and self.turns.shown_tools is None and old.tools != new.tools:
                self.turns.shown_tools = old.tools
            if (old.model, old.settings.fallback_models) != (new.model, new.settings.fallback_models):
                self.turns.fallback = self.budget.last_request = None
            if old.settings != new.settings:
                self.hooks.ask_for_instructions(item.seq)
        if self.overrides != old_overrides:
            self.inputs.switch_overrides(old_overrides, self.overrides, self.turns.reply)
            self.task = TaskState(started=self.at)

    def _fork(self, item: log.Forked) -> None:
        point = item.point
        self.closed = None
        self.title = point.title
        self.settings = self.settings.changed(configuration=point.configuration, requested=point.requested)
        self.turns.rewind(point)
        self.context = ContextState(tokens=point.tokens, plan_note=point.plan_note)
        self.calls.rewind(item)
        self.hooks.input = None
        self.files.unplaced = point.unplaced or ()
        if item.parent:
            # A new session starts its own account, and leaves the original's tree, callers and commands behind.
            self.lineage = Lineage(parent=item.parent, seq=point.seq)
            self.stopping = None
            self.budget.spent = Spent()
            self.tree.leave()
            self.inputs.replies_owed = ()
            self.calls.background = {}

    def _close(self, item: log.Closed) -> None:
        self.closed = item.reason
        self.stopping = self.closed_before = self.context.compaction = self.hooks.input = None
        self.settings = self.settings.changed(tentative_bounds={})
        self.tree.has_returned = self.tree.parent is not None

    # Inputs

    def _queue(self, arrived: inbox.Input) -> None:
        has_settings = not isinstance(arrived, inbox.CrashInput) and bool(arrived.settings or arrived.overrides)
        self.inputs.queue(arrived, needs_check=has_settings)
        self.settings = self.settings.with_input(arrived.id, inbox.settings_of(arrived))
        if has_settings:
            self.tree.changed_at = self.seq

    def _dequeue(self, input_id: str) -> None:
        self.inputs.queued.pop(input_id, None)
        self.settings = self.settings.without_input(input_id)

    def _join(self, input_id: str, into: list[str]) -> None:
        self._dequeue(input_id)
        self.inputs.remember(input_id, PENDING)
        into.append(input_id)
        self.files.pass_on(input_id)
        self.hooks.ask_for_instructions(self.seq)
        self.task = TaskState(started=self.at)

    def _control(self, item: log.Controlled) -> None:
        if item.refusal and item.leaves_id_free:
            self.inputs.reject(item.id, log.Rejected(reason=item.refusal, cause=item.cause))
            return
        if item.refusal:
            self._dequeue(item.id)
            self.inputs.remember(item.id, Answer(state="rejected", text=item.refusal, cause=item.cause))
            return
        answer = Answer(state="answered")
        if item.under_way:
            self.inputs.open_controls[item.id] = item
            answer = PENDING
        else:
            self.calls.decide(item.control)
        match item.control:
            case inbox.Stop():
                self.stopping = "now"
            case inbox.StopWhenIdle():
                self.stopping = "when-idle"
            case inbox.Continue():
                self._join(item.id, self.inputs.working)
                answer = PENDING
            case inbox.Compact():
                self.context.compaction = self.context.compaction or "control"
            case inbox.ChangeSettings(settings=settings):
                self.settings = self.settings.with_change(item.id, settings)
                self.tree.changed_at = item.seq
                answer = PENDING
            case inbox.Approve() if item.allow:
                self.settings = self.settings.with_change(item.id, {"allow": list(item.allow)})
                answer = PENDING
            case inbox.ForkAt():
                self.forking = item
                answer = PENDING
            case inbox.Move(task_queue=task_queue):
                self.task_queue = task_queue
                self.settings = self.settings.opened({})
                self.tree.changed_at = item.seq
            case inbox.Complete():
                self.calls.keep_early_result(item.control)
        self.inputs.remember(item.id, answer)

    def _answer(self, item: log.Answered) -> None:
        inputs, settled = self.inputs, set(item.inputs)
        answer = Answer.of(item)
        self.files.settle(settled, is_parents_task=bool(self.tree.parent) and TASK in settled)
        if not settled.isdisjoint(inputs.unanswered):
            inputs.last_answer = answer
            self.turns.is_stuck |= item.state == "failed"
            # A later `continue` takes up the work that was left unfinished.
            self.turns.has_unseen_results |= item.state != "answered"
        if not settled.isdisjoint(inputs.working):
            self.turns.end_task()
        if self.tree.parent and TASK in settled:
            self.tree.task_answer = self.tree.task_answer or answer
        for input_id in item.inputs:
            self.settings = self.settings.settled(input_id, took_effect=item.state == "answered")
            # An approval or denial of a descendant's call counts once that descendant has accepted it.
            if input_id in inputs.open_controls and item.state == "answered":
                self.calls.decide(inputs.open_controls[input_id].control)

        had_compact_controls = bool(inputs.compact_controls)
        inputs.settle(item.inputs, answer)
        if had_compact_controls and not inputs.compact_controls:
            self.context.compaction = None
        if not inputs.working and not self.turns.current:
            self.turns.fallback = None
        if item.state != "rejected":
            self.closed_before = None
        if self.forking and self.forking.id in settled:
            self.forking = None

    # Turns

    def _note(self, item: log.Note) -> None:
        self._grow(item.text)
        self.context.noted(item)
        self.calls.made = item.calls_made or self.calls.made
        # Another workspace may have other instructions and rules, so the settings are resolved again.
        self.has_old_deploy |= item.cause == "workspace"
        # These only inform the model. Every other note asks it for a response.
        if item.cause not in ("gap", "date", "reset", "workspace", "plan", "plan-lifted"):
            self.turns.has_unseen_results = True
            self.turns.checking = None
            self.turns.is_cut_off |= item.cause == "cut-off"
            self.task.count_note(item)

    def _start_turn(self, item: log.Turn) -> None:
        turns = self.turns
        turns.start(item)
        if self.configuration:
            turns.recovery = turns.recovery.for_model(item.model or self.configuration.model)
        for call_id, awaits in (item.waits or {}).items():
            self.calls.update(call_id, told=awaits)
        self.context.send()
        if item.compaction:
            # A summary for a trial does not count as the compaction that is due.
            if not turns.recovery.tries:
                self.context.compaction = None
            return
        if turns.is_cut_off and self.inputs.waiting:
            turns.reply += "\n\n"  # The model may turn to the new input, and leave its sentence unfinished.
        self.inputs.start_working()
        # A request that is sent again, with a remedy or to another model, does not count toward `max_turns`.
        self.task.turns += not turns.is_retrying
        turns.has_unseen_results = turns.is_retrying = self.context.just_compacted = False

    def _respond(self, item: log.Responded) -> None:
        if not self.calls.open:
            self.budget.forget_request_sizes()
        input_id = self.inputs.working[-1] if self.inputs.working else None
        self.calls.add(item, self.turns.count, self.overrides, input_id, has_hooks=bool(self.hooks.names))
        if item.calls:
            latest = self.calls.open[item.calls[-1].id]
            self.tree.doing = one_line(f"{latest.tool}: {latest.preview}") if self.tree.parent else None
            self.task.nudges = 0
        self.task.cut_off_turns = 0
        self.turns.respond(item)
        self.context.tokens = item.tokens
        self.context.just_compacted = False
        self.budget.pay_for_response(item)

    def _end_summary(self, item: log.Compacted) -> None:
        self.turns.end(item.attempts)
        self.budget.pay_for_summary(item)

    def _abort(self, item: log.Aborted) -> None:
        self.turns.abort(item)
        self.budget.pay_for_cut_off(item.cut_off)
        if item.cut_off and item.cause == "error":
            self.task.cut_off_turns += 1
        if item.cause == "overflow":
            self.context.compaction = "overflow"
        elif self.inputs.compact_controls:
            self.context.compaction = "control"

    def _recover(self, item: log.Recovery) -> None:
        # In the first release's logs, a compaction follows every overflow. In later ones, this item says what follows.
        if self.context.compaction == "overflow":
            self.context.compaction = "control" if self.inputs.compact_controls else None
        self.context.just_compacted |= item.action == "skip"
        self.turns.recover(item)

    @property
    def _message_limit(self) -> int:
        window = self.configuration.context_window if self.configuration else sizes.DEFAULT_CONTEXT_WINDOW
        return sizes.message_limit(window)

    def _grow(self, text: str, images: int = 0) -> None:
        self.context.unsent_tokens += sizes.tokens(text[: self._message_limit], images)

    # Calls

    def _plan_call(self, item: log.Translated) -> None:
        earlier = next(iter(self.calls.open[item.call_id].operations), None)
        operations = (self._open_operation(one, earlier, is_held=bool(item.held)) for one in item.operations or ())
        self.calls.plan(item, tuple(operations))

    def _open_operation(self, operation: Operation, earlier: OpenOperation | None, *, is_held: bool) -> OpenOperation:
        """`earlier` is an operation that the same call has had before, whose workspace and context stay."""
        assert self.configuration
        settings, host = self.configuration.settings, self.host
        if operation.claim == "store":
            host = self.calls.other_host or host
        return OpenOperation(
            operation=operation,
            workspace=earlier.workspace if earlier else self.configuration.workspace,
            context=earlier.context if earlier else settings.context,
            queue=settings.operations_queue,
            host=None if is_held else host,
            since=self.seq,
        )

    def _change_operation(self, item: log.OperationChanged) -> None:
        call = self.calls.open[item.call_id]
        before = call.operation(item.id)
        if before.operation.claim == "store":
            self.calls.other_host = item.host or self.calls.other_host
        elif item.host or (item.state == "completed" and before.operation.claim):
            # The workspace has a host again, and the other operations go back to it: they may use its files too.
            self.host, self.calls.other_host = item.host or self.host, None
        if item.state == "pending" or item.state == "running":
            after = self._open_operation(before.operation, before, is_held=False)
            self.calls.replace_operation(item.call_id, after, moves=before.moves + bool(item.host))
            self.turns.quiet_since = item.at
        else:
            self.calls.replace_operation(item.call_id, before, outcome=item.outcome or Outcome(state=item.state))
        if call.held and item.state == "running":
            self.calls.update(item.call_id, approved=True, released=item.at)

    def _end_call(self, item: log.Resulted) -> None:
        self.turns.has_unseen_results = True
        self._grow(item.text + instructions_text(item.instructions), len(item.images or ()))
        call = self.calls.end(item, self.turns.count, is_cut=len(item.text) > self._message_limit)
        if call is None:
            return
        self.task.count_result(item, call)
        if item.files:
            self.files.attach(item.seq, call.input_id, item.files, self.inputs.unanswered)
        if call.child and call.child.bulletin:
            self.budget.pay_for_unreported(item.call_id, call.child.bulletin)

    def _exit(self, item: log.Exited) -> None:
        """A background command's end wakes the model only for inputs with the overrides that it began under."""
        call = self.calls.background.pop(item.call_id, None)
        if call and self.inputs.working and call.overrides == self.overrides:
            self.turns.has_unseen_results = True
        self._grow(item.text)

    # Subagents

    def _grant(self, item: log.Granted) -> None:
        call = self.calls.grant(item)
        if not item.refusal:
            live_inputs = {*self.inputs.unanswered, *(one.input_id or "" for one in self.calls.open.values())}
            self.tree.count_agent(call.input_id or "", live_inputs)

    def _take_bulletin(self, bulletin: Bulletin) -> None:
        before = self.calls.keep_bulletin(bulletin)
        self.budget.count_bulletin(before, bulletin)
        self.tree.descendants_turns += bulletin.turns - (before.turns if before else 0)

    def _inherit(self, item: log.Bound) -> None:
        self.settings = self.settings.changed(
            bounds=item.bounds,
            tentative_bounds=item.tentative or {},
            worker_rules=item.worker_rules or self.settings.worker_rules,
        )
        self.host = item.host or self.host
        self.tree.parent = item.parent or self.tree.parent
        if item.parent:
            self.files.listing = item.parent.uploads
        self.tree.workspace_rules = item.workspace_rules or self.tree.workspace_rules
        self.tree.changed_at = item.seq
        if item.began:
            self.calls.files = FilesRead(since=item.began)
