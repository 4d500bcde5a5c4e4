"""When an input may join the conversation, and when other overrides may take effect.

The model acts on everything that it can see, under the settings of that turn. Suppose that a customer's message is sent
with few tools, while a message from staff is being worked on with many. If the customer's message joined at once, the
model could act on it with the staff's tools. So an input whose settings are not yet in effect stays out of the
conversation, in a queue, until they can be:

1. Plain text joins at once. It is queued only if it was sent with the delivery `queue`, if an input ahead of it is
   queued for its settings, or if another input's overrides are in effect.
2. A worker checks an input's settings and overrides when it arrives. If they are wrong, the input is rejected.
3. Settings that change the context, the workspace or the operations queue, or that give rights back, wait until all
   earlier inputs are answered.
4. Different overrides take effect once the model has nothing left to do under the present ones, and no call made under
   them is running. Inputs whose calls are held or wait are then suspended, so that an approval that takes days does not
   hold up everyone else.
5. A suspended input is resumed once one of its calls has ended, before any queued input joins.

`commands.py` uses these functions, so replay depends on them: see docs/versions.md.
"""

from dawam.session.settings import restrictions
from dawam.session.settings.configuration import Configuration
from dawam.session.settings.fields import SettingsPatch
from dawam.session.state import State

from . import inbox
from .inbox import Input
from .state import Queued

_IDENTITY = ("context", "workspace", "operations_queue")
"""The settings that say for whom and where the session works."""


def overrides_of(state: State, one: Input) -> SettingsPatch:
    """The overrides that an input runs under. A crash report or a `continue` keeps those of the task that it joins."""
    match one:
        case inbox.CrashInput():
            return state.overrides if state.busy else {}
        case inbox.ControlInput(overrides=None):
            inherited = state.overrides
            has_unfinished = state.busy or state.turns.has_unseen_results
            if state.inputs.suspended and not has_unfinished:
                inherited = next(iter(state.inputs.suspended.values()))
            # The control's own settings replace inherited overrides, but never one that limits the model's rights.
            replaced = inbox.settings_of(one).keys() - restrictions.RIGHTS
            return {name: value for name, value in inherited.items() if name not in replaced}
        case _:
            return one.overrides or {}


def needs_worker(state: State, one: Input) -> bool:
    """Whether the input needs settings other than those in effect, which only a worker can resolve."""
    if overrides_of(state, one) != state.overrides:
        return True
    patch = state.settings.sent_with(one)
    return bool(patch) and not state.settings.has_in_effect(patch)


def joins_at_once(state: State, one: Input) -> bool:
    takes_up_task = not isinstance(one, inbox.ExternalInput) and not inbox.settings_of(one)
    is_behind_another = any(not _was_sent_to_wait(queued.input) for queued in state.inputs.queued.values())
    must_wait = _was_sent_to_wait(one) or (is_behind_another and not takes_up_task)
    return not must_wait and not needs_worker(state, one)


def must_follow_answers(before: Configuration | None, after: Configuration) -> bool:
    """Whether earlier inputs must be answered before the session's own settings change in this way."""
    if before is None:
        return False
    old, new = before.session_settings, after.session_settings
    loosened = restrictions.loosened(restrictions.of(old), dict.fromkeys(restrictions.RIGHTS) | restrictions.of(new))
    gives_rights_back = not restrictions.RIGHTS.isdisjoint(loosened)
    return gives_rights_back or any(getattr(old, name) != getattr(new, name) for name in _IDENTITY)


def next_to_join(state: State) -> Queued | None:
    """The queued input that nothing holds back any more, apart from resolving its settings."""
    has_earlier = bool(state.inputs.unanswered)
    for queued in state.inputs.queued.values():
        if has_earlier and _was_sent_to_wait(queued.input):
            continue
        if has_earlier and queued.after_answers:
            return None
        overrides = overrides_of(state, queued.input)
        may_switch = _may_switch(state, overrides) and to_unsuspend(state) in (None, overrides)
        return queued if overrides == state.overrides or may_switch else None
    return None


def to_resolve(state: State) -> Queued | None:
    """The queued input whose settings a worker should look at now: to check them, or to put them into effect."""
    if unchecked := next((queued for queued in state.inputs.queued.values() if not queued.checked), None):
        return unchecked
    queued = next_to_join(state)
    return queued if queued and needs_worker(state, queued.input) else None


def to_unsuspend(state: State) -> SettingsPatch | None:
    """The overrides of suspended inputs that have a result to see, if the session can switch to them now."""
    for call in state.calls.open.values():
        if call.ended and call.overrides in state.inputs.suspended.values() and _may_switch(state, call.overrides):
            return call.overrides
    return None


def _was_sent_to_wait(one: Input) -> bool:
    return isinstance(one, inbox.ExternalInput) and one.delivery == "queue"


def _may_switch(state: State, overrides: SettingsPatch) -> bool:
    others_run = any(call.running and call.overrides != overrides for call in state.calls.open.values())
    # Only the end of a call resumes a suspended input, so an input with no open call must be answered first.
    is_about_to_be_answered = state.inputs.working and not state.own_calls
    has_turn_ahead = state.turns.current or state.wants_turn or state.is_reviewing_calls
    return not (has_turn_ahead or others_run or is_about_to_be_answered)
