"""When an input may join the conversation, and when other overrides may take effect.

All that the model sees, it acts on under the settings of that turn. So an input whose settings are not yet in effect
must stay out of the conversation, and is queued until they can be:

1. Plain text joins at once, unless it was sent with the delivery `queue`, or is behind an input that was not.
2. A worker checks an input's settings and overrides as it arrives, and the input is rejected if they are wrong.
3. Settings that change who or where the session is, or give rights back, wait until earlier inputs are answered.
4. Other overrides take effect once the model has nothing left to do under the present ones, and no call of theirs
   runs. Inputs whose calls are held are then parked.
5. A parked input takes the session back once one of its calls has ended, before any queued input does.
"""

from dawam.session.settings import restrictions
from dawam.session.settings.configuration import Configuration
from dawam.session.settings.fields import SettingsPatch
from dawam.session.state import State

from . import inbox
from .inbox import Input
from .state import Queued

_IDENTITY = ("context", "workspace", "operations_queue")


def overrides_of(state: State, one: Input) -> SettingsPatch:
    """An input that only takes up the present task keeps that task's overrides."""
    match one:
        case inbox.CrashInput():
            return state.overrides if state.busy else {}
        case inbox.ControlInput(overrides=None):
            has_unfinished = state.busy or state.turns.has_unseen_results
            inherited = (
                state.overrides if has_unfinished else next(iter(state.inputs.suspended.values()), state.overrides)
            )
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
    """Whether the change of the session's own settings is one that earlier inputs must not run under."""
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
    """The overrides of parked inputs that have a result to see, if the session can turn to them now."""
    for call in state.calls.open.values():
        if call.ended and call.overrides in state.inputs.suspended.values() and _may_switch(state, call.overrides):
            return call.overrides
    return None


def _was_sent_to_wait(one: Input) -> bool:
    return isinstance(one, inbox.ExternalInput) and one.delivery == "queue"


def _may_switch(state: State, overrides: SettingsPatch) -> bool:
    others_run = any(call.running and call.overrides != overrides for call in state.calls.open.values())
    # Only the end of a call brings a parked input back, so one with no call must be answered first.
    is_about_to_be_answered = state.inputs.working and not state.own_calls
    return not (state.turns.current or state.wants_turn or others_run or is_about_to_be_answered)
