"""Forks, and reading a log that has them.

The log is append-only, so a fork deletes nothing. It appends a `fork` item that names an earlier point, and the items
between the two become an abandoned branch. A fork in place does that in the same session. A fork beside copies the log
through the point into a new session, and appends the item there.
"""

from collections.abc import Iterable, Sequence
from itertools import takewhile

from dawam.session.calls import background
from dawam.session.commands import Rewound
from dawam.session.settings.fields import SettingsPatch
from dawam.session.state import State

from . import items as log
from .draft import Draft
from .items import Item

_OPEN_AT_FORK = (
    "Outcome unknown: the session was forked while this call was open. It was not run again, but it may have taken "
    "effect."
)
_OUTLAST_FORKS = {"fairness_key", "expire_after", "plan"}
"""The settings that a fork does not take back to their values at its point."""


def rewind(state: State, items: Sequence[Item]) -> Rewound:
    """What a fork needs of a session's state and items, both as of the fork point."""
    is_in_turn = state.turns.current and not state.turns.current.compaction
    point = log.ForkPoint(
        seq=state.seq,
        configuration=state.configuration,
        requested=state.settings.requested or {},
        unfinished=bool(state.turns.has_unseen_results or state.inputs.waiting or is_in_turn),
        reply=state.turns.reply,
        tokens=state.context.tokens + state.context.unsent_tokens,
        files=state.calls.files,
        unplaced=state.files.unplaced or None,
        plan_note=state.context.plan_note,
        unseen=_unseen_inputs(items) or None,
        title=state.title,
    )
    open_calls = {call_id: call.tool for call_id, call in state.calls.open.items()}
    return Rewound(point=point, open_calls=open_calls, background=tuple(state.calls.background) or None)


def _unseen_inputs(items: Sequence[Item]) -> tuple[int, ...]:
    """If the items end with a reply: the seqs of the inputs that joined while it was being written.

    The log has them before the reply, but the conversation has them after it, so a fork at the reply leaves them out.
    """
    match items[-1]:
        case log.Responded() | log.Answered(state="answered"):
            since_turn = list(takewhile(lambda item: not isinstance(item, log.Turn), reversed(items)))[::-1]
        case _:
            return ()
    if not any(isinstance(item, log.Responded) for item in since_turn):
        return ()
    return tuple(item.seq for item in since_turn if isinstance(item, log.Received | log.Dequeued))


def with_lasting_settings(state: State, settings: SettingsPatch) -> SettingsPatch:
    """Add the present sandbox, plan, fairness key and expiry to a fork's settings. Its point may lie before them."""
    settings = state.settings.upcoming.model_dump(mode="json", include=_OUTLAST_FORKS, exclude_none=True) | settings
    holding = state.settings.restrictions({})
    sandbox = {name: holding.get(name) for name in ("sandbox", "sandbox_network")}
    return sandbox | settings if holding.get("sandbox") else settings


def record_fork(draft: Draft, rewound: Rewound, settings: SettingsPatch, parent: str | None = None) -> None:
    point = rewound.point
    earlier = point.configuration.session_settings.model_dump() if point.configuration else {}
    # `settings` has these if the session still does.
    lifted = {name: None for name in sorted(_OUTLAST_FORKS) if (earlier | point.requested).get(name)}
    point = point.model_copy(update={"requested": point.requested | lifted | settings})
    draft.add(log.Forked(point=point, parent=parent, open_calls=rewound.open_calls or None))
    for call_id, tool in rewound.open_calls.items():
        draft.add(log.Resulted(call_id=call_id, tool=tool, text=_OPEN_AT_FORK, is_error=True, cause="lost"))
    gone = [call_id for call_id in rewound.background or () if call_id not in draft.state.calls.background]
    why = "it stayed with the session that this one was forked from" if parent else "it has ended"
    background.end_missing(draft, gone, why)


def fork_beside(
    items: Sequence[Item], parent: str, settings: SettingsPatch, task_queue: str, now: float, present: State
) -> Draft:
    """The first items of a new session that is forked from `parent`, whose log had these items at the fork point.

    `present` is the parent's state now. The fork keeps its bounds, its hooks and its worker's permission rules, even if
    the fork point lies before it had them.
    """
    state = State.of(items)
    draft = Draft(state, now)
    record_fork(draft, rewind(state, items), settings, parent)
    draft.add(log.Opened(task_queue=task_queue, settings={}))
    if present.settings.bounds or present.settings.worker_rules:
        draft.add(log.Bound(bounds=present.settings.bounds, worker_rules=present.settings.worker_rules))
    if present.hooks.names != draft.state.hooks.names:
        draft.add(log.Hooked(hooks=present.hooks.names))
    why = "the session was forked before this was answered"
    draft.abandon_inputs(why)
    controls = [input_id for input_id, answer in draft.state.inputs.answers.items() if answer.state == "pending"]
    draft.answer(controls, "stopped", why)
    return draft


def own_items(items: Sequence[Item]) -> Sequence[Item]:
    """A whole log, without what it took over from the session that it was forked from."""
    forks = [index for index, item in enumerate(items) if isinstance(item, log.Forked) and item.parent]
    return items[forks[-1] :] if forks else items


class Branch:
    """Picks the current branch out of a log that is read from its end."""

    def __init__(self) -> None:
        self.through: float = float("inf")
        """No earlier item above this seq is on the branch."""
        self._unseen: set[int] = set()

    def backwards(self, items: Sequence[Item]) -> Iterable[Item]:
        """The items of the next older part of the log that are on the branch, newest first."""
        for item in reversed(items):
            if item.seq <= self.through:
                self.through = item.seq - 1
                if isinstance(item, log.Forked):
                    self.through = item.point.seq
                    self._unseen.update(item.point.unseen or ())
                if item.seq not in self._unseen:
                    yield item


class Window:
    """Collects the items that a request is built from: the current branch, less what its last compaction drops."""

    def __init__(self) -> None:
        self.branch = Branch()
        self._keep_from = 0
        self._newest_first: list[Item] = []

    def add(self, items: Sequence[Item]) -> None:
        """Add the next older part of the log."""
        for item in self.branch.backwards(items):
            if item.seq < self._keep_from:
                return
            self._newest_first.append(item)
            if isinstance(item, log.Compacted) and not self._keep_from:
                self._keep_from = item.keep_from

    @property
    def is_whole(self) -> bool:
        return self.branch.through < self._keep_from

    @property
    def items(self) -> list[Item]:
        return self._newest_first[::-1]


def current_branch(items: Sequence[Item]) -> list[Item]:
    return list(Branch().backwards(items))[::-1]
