"""What a session does for its children, and for its parent. `protocol.py` defines the messages between them.

Each subagent is a session of its own, with its own log and workflow, and talks only to its parent and its children. A
limit on the whole tree cannot be kept by sessions that each count for themselves. So requests travel up in bulletins,
the root decides, and its decisions travel back down in child limits.

1. An `Agent` call waits for a slot, which is the root session's permission to start one subagent. Only the root grants
   slots, so `max_agents` is exact however the tree branches.
2. Once the call has its slot, `Spawn` starts the child, and the call stays open until the child has closed. So a closed
   session has no descendant left, and a cancel that has ended has reached every descendant.
3. A control that names a descendant's call is passed down, and is answered once that descendant has accepted or refused
   it.
4. What a child spends is added to its parent's total. `budget/spending.py` says how they share a budget. When the
   budget is spent, the children are stopped.
5. A child closes once its task is settled, or once it finds that its parent is gone.
6. A tighter restriction is sent down in the step in which it arrives, and so ahead of any approval sent after it.
"""

from dawam.session.budget import spending
from dawam.session.calls.lifecycle import Calls
from dawam.session.calls.operations import Outcome
from dawam.session.calls.state import OpenCall
from dawam.session.inputs import inbox
from dawam.session.inputs.admission import Admission
from dawam.session.log import items as log
from dawam.session.log.draft import Draft
from dawam.session.settings import restrictions
from dawam.session.settings.fields import DEFAULT_MAX_AGENTS, DEFAULT_MAX_DEPTH
from dawam.session.state import State
from dawam.session.status import calls_of

from .messages import relayed_id
from .protocol import TASK, Bulletin, ChildArguments, ChildLimits


class Children:
    def __init__(self, draft: Draft, calls: Calls, admission: Admission) -> None:
        self._draft = draft
        self._state = draft.state
        self._calls = calls
        self._admission = admission

    # As a parent

    def started(self, call_id: str, session: str) -> None:
        call = self._state.calls.open.get(call_id)
        if call and call.child and not call.child.session:
            self._draft.add(log.Spawned(call_id=call_id, session=session))

    def take_bulletin(self, bulletin: Bulletin) -> None:
        """Record a child's report, answer the controls that it has decided, and end its call if it has closed."""
        call_id = bulletin.call_id
        call = self._state.calls.open.get(call_id)
        if not (call and call.child and call.waiting_operation and call.waiting_operation.id == bulletin.operation):
            return
        self.started(call_id, bulletin.session)
        report = bulletin.model_copy(update={"verdicts": None, "outcome": None})
        known = call.child.bulletin
        is_stale = known and (known.seq > report.seq or report.says_the_same(known))
        if not is_stale:
            self._draft.add(log.Heard(bulletin=report))
        for input_id in list(self._state.inputs.open_controls):
            if (refusal := (bulletin.verdicts or {}).get(relayed_id(input_id))) is not None:
                self._draft.answer([input_id], "rejected" if refusal else "answered", refusal)
        if bulletin.outcome:
            self._calls.end_wait(call_id, _as_seen_by(call, bulletin.outcome))

    def advance(self) -> None:
        """Refuse or stop the children that may not run. At the root, also decide the requests for slots."""
        state = self._state
        for call_id, call in list(state.calls.open.items()):
            if not (call.child and call.waiting_operation) or call.cancelling:
                continue
            if not call.child.granted and (obstacle := _obstacle(state, call)):
                self._refuse(call_id, obstacle)
            elif spent := spending.budget_spent(state, call.overrides):
                self._calls.cancel(call_id, spent)
        if not state.tree.answers_to_parent:
            for path in self._wanting_slots():
                self._grant(path, _too_many(state, state.calls.open[path.partition("/")[0]]))

    def reserve_requests(self) -> None:
        """If this session keeps the budget, reserve room in it for its descendants' requests."""
        if not spending.shares_budget(self._state):
            for call_id, requests in spending.to_reserve(self._state).items():
                self._draft.add(log.Reserved(call_id=call_id, requests=requests))

    def _wanting_slots(self) -> list[str]:
        """The paths of the calls, in this session and below it, that wait for a slot and have no decision yet."""

        def is_undecided(path: str) -> bool:
            call_id, _, below = path.partition("/")
            child = self._state.calls.open[call_id].child
            return child is not None and below not in child.grants

        if not any(call.child for call in self._state.calls.open.values()):
            return []
        return [one.call_id for one in calls_of(self._state) if one.waits_for == "slot" and is_undecided(one.call_id)]

    def _grant(self, path: str, refusal: str | None) -> None:
        self._draft.add(log.Granted(call_id=path, refusal=refusal))
        if refusal and "/" not in path:
            self._refuse(path, refusal)

    def _refuse(self, call_id: str, why: str) -> None:
        self._calls.end_wait(call_id, Outcome(state="failed", error=f"Not started: {why}.", cause="not-run"))

    # As a child

    def begin(self, child_arguments: ChildArguments) -> None:
        self._draft.add(
            log.Bound(
                bounds=child_arguments.bounds,
                parent=child_arguments.parent,
                host=child_arguments.host,
                worker_rules=child_arguments.worker_rules,
                workspace_rules=child_arguments.workspace_rules,
                began=child_arguments.began,
            )
        )
        if child_arguments.hooks:
            self._draft.add(log.Hooked(hooks=child_arguments.hooks))
        self._draft.add(log.Received(id=TASK, text=child_arguments.task))

    def apply_limits(self, child_limits: ChildLimits) -> None:
        """Take on the parent's bounds, slots, reservations and queue. Bounds only ever get tighter."""
        state, parent = self._state, self._state.tree.parent
        if not (parent and state.tree.answers_to_parent and parent.operation == child_limits.operation):
            return
        bounds = state.settings.bounds | restrictions.both(state.settings.bounds, child_limits.bounds)
        if (bounds, child_limits.tentative or {}) != (state.settings.bounds, state.settings.tentative_bounds):
            self._draft.add(log.Bound(bounds=bounds, tentative=child_limits.tentative))
        for path in self._wanting_slots():
            if path in child_limits.grants:
                self._grant(path, child_limits.grants[path] or None)
        if child_limits.reserved and child_limits.reserved != state.budget.reserved:
            self._draft.add(log.Reserved(requests=child_limits.reserved))
        if child_limits.task_queue != state.task_queue:
            self._control(inbox.Move(task_queue=child_limits.task_queue))

    def close_if_done(self, *, is_orphan: bool) -> None:
        state = self._state
        if not state.tree.answers_to_parent or not state.reads_inputs:
            return
        # After a failure or a limit, calls may still run or be held. Nobody would see their results, so stop them.
        if is_orphan or (state.tree.task_answer and state.calls.open and not state.inputs.unanswered):
            self._control(inbox.Stop())
        elif state.tree.task_answer and not state.stopping:
            self._control(inbox.StopWhenIdle())

    def _control(self, control: inbox.Control) -> None:
        self._admission.take(inbox.ControlInput(id=f"child-{control.action}-{self._state.seq}", payload=control))


def _obstacle(state: State, call: OpenCall) -> str | None:
    """Why a call may not start its child, as far as this session can tell without asking the root."""
    agents = state.configuration.agents if state.configuration else None
    names = [agent.name for agent in agents or ()]
    if (name := call.subagent_task[1]) not in (None, *names):
        return f"there is no agent {str(name)[:80]!r}. Leave the name out, or pick from: {', '.join(names) or 'none'}"
    return _too_deep(state, call) or spending.budget_spent(state, call.overrides)


def _too_deep(state: State, call: OpenCall) -> str | None:
    most = state.settings.restrictions(call.overrides).get("max_depth", DEFAULT_MAX_DEPTH)
    depth = state.tree.parent.depth if state.tree.parent else 0
    if depth < most:
        return None
    return f"agents may be nested only {most} deep (max_depth). Do the task yourself"


def _too_many(state: State, call: OpenCall) -> str | None:
    """Why there may be no further agent under this call of the root's."""
    most = state.settings.restrictions(call.overrides).get("max_agents", DEFAULT_MAX_AGENTS)
    if state.tree.agents_by_input.get(call.input_id or "", 0) < most:
        return None
    return f"all {most} agents for this input (max_agents) are used. Do the task yourself"


def _as_seen_by(call: OpenCall, outcome: Outcome) -> Outcome:
    """A child only knows that it was stopped. If its parent cancelled it, the outcome says so, and why."""
    if not call.cancelling or outcome.state == "completed":
        return outcome
    why = f"The agent was stopped, since {call.why_cancelled}." if call.why_cancelled else "The agent was cancelled."
    return Outcome(state="cancelled", error=f"{why} Its work so far may have taken effect.")
