"""Starting a turn, and handling how it ends: with a response, a summary or a failure.

The Ask activity has already retried transient errors by the time that a failure arrives here. What is left is to change
something: `Turns._failed` picks a fallback model, a remedy (see `recovery.py`) or a note to the model. It fails the
inputs only if none of those is left.
"""

from typing import Literal

from dawam.session.budget import spending
from dawam.session.calls.lifecycle import Calls
from dawam.session.commands import Failure
from dawam.session.context import sizes
from dawam.session.context.compaction import SHARES
from dawam.session.context.prompt import PLAN_BEGUN, PLAN_LIFTED, date_at
from dawam.session.log import items as log
from dawam.session.log.draft import Draft
from dawam.session.log.items import Remedy
from dawam.session.text import one_line

from .recovery import SHRINKS, kind_of

MAX_NUDGES = 3
"""How often in a row the model is asked to correct a reply that is cut off, empty or unreadable."""
MAX_CUT_OFF_TURNS = 3
"""How often in a row a turn under a budget is started again, because its attempts broke off."""

_HOW: dict[str, str] = {
    "resend": "once more as it is",
    "reasoning": "without earlier reasoning",
    "documents": "with notes in place of PDFs",
    "images": "with notes in place of images",
    "order": "in the plainest order of messages",
    "shrink": "with a smaller context",
    "unseen": "without the latest results and failed inputs",
    "omit": "with nothing but the current input",
}
_CUT_OFF = "Your reply was cut off by the output limit. Go on from the very character where it stopped. Repeat nothing."
_UNREADABLE_CALL = "The provider could not read your tool call, so nothing ran. Try again."


class Turns:
    def __init__(self, draft: Draft, calls: Calls) -> None:
        self._draft = draft
        self._state = draft.state
        self._calls = calls

    def start_next(self) -> None:
        """Start the model's turn, or the compaction that must go before it."""
        state = self._state
        recovery = state.turns.recovery.for_model(state.next_model)
        compaction: log.CompactionCause | None
        if recovery.tries:
            compaction = "overflow" if recovery.needs_trial else None
        elif state.context.compaction:
            compaction = state.context.compaction
        else:
            compaction = "usage" if self._is_nearly_full() else None
        if not (compaction or recovery.tries):
            self._tell_date()
            self._tell_plan()
        waits = {call_id: call.awaits for call_id, call in state.calls.open.items() if call.awaits != call.told}
        turn = log.Turn(
            number=state.turns.count + 1, compaction=compaction, model=state.turns.fallback, remedies=recovery.remedies
        )
        self._draft.add(turn if compaction else turn.model_copy(update={"waits": waits or None}))

    def _tell_date(self) -> None:
        """A change of the system prompt would break the provider's cache, so a later date comes in a note."""
        state, today = self._state, date_at(self._draft.now)
        configuration = state.configuration
        if configuration and configuration.host_description and today != (state.context.date or configuration.date):
            self._draft.add(log.Note(cause="date", text=f"Today is {today}.", date=today))

    def _tell_plan(self) -> None:
        state = self._state
        is_planning = state.settings.restrictions(state.overrides).get("plan")
        if is_planning and state.context.plan_note != "kept":
            self._draft.add(log.Note(cause="plan", text=PLAN_BEGUN))
        elif not is_planning and state.context.plan_note:
            self._draft.add(log.Note(cause="plan-lifted", text=PLAN_LIFTED))

    def end(self, result: log.Responded | log.Compacted | Failure) -> None:
        match result:
            case log.Responded():
                self._credit_remedy()
                self._responded(result)
            case log.Compacted():
                self._compacted(result)
            case Failure():
                self._failed(result)

    def _compacted(self, compaction: log.Compacted) -> None:
        state, asked_for = self._state, self._asked_for_compaction()
        was_paid_for = compaction.usage or compaction.estimated_tokens
        lacks_summary = compaction.failure and was_paid_for
        if state.turns.recovery.needs_trial:
            self._draft.add(log.Trial(compaction=compaction))
        elif lacks_summary and (asked_for or not state.turns.recovery.skipped):
            # Record the cost as a trial. No turn names it, so it changes nothing else.
            self._draft.add(log.Trial(compaction=compaction))
            self._draft.add(log.Recovery(action="skip", text="The model wrote no summary, so the context stays whole"))
            self._draft.answer(asked_for, "failed", compaction.failure or "")
        else:
            self._adopt(compaction)
            self._draft.answer(asked_for, "answered", "")

    def _is_nearly_full(self) -> bool:
        state = self._state
        assert state.configuration
        size = state.context.tokens + state.context.unsent_tokens
        return size > state.configuration.context_window * sizes.COMPACT_AT and not state.context.just_compacted

    def _asked_for_compaction(self) -> list[str]:
        """The `compact` controls that the compaction in flight carries out."""
        turn = self._state.turns.current
        assert turn
        return [one.id for one in self._state.inputs.compact_controls if one.seq < turn.seq]

    def _adopt(self, compaction: log.Compacted) -> None:
        # Readers look no further back than this item, and the settings may have changed while it was written.
        self._draft.add(compaction.model_copy(update={"configuration": self._state.configuration}))

    # A request passed

    def _credit_remedy(self) -> None:
        """If a remedy got this request through, record that it helped, or that the session keeps it."""
        recovery = self._state.turns.recovery
        last = recovery.tries[-1] if recovery.tries else None
        if last is None or last.remedy in (None, "resend"):
            return
        assert last.remedy
        passed = f"The request passed {_how(last.remedy)}"
        if not recovery.deserves_keeping:
            text = f"{passed}. That may be chance, so the next one is sent whole"
            self._draft.add(log.Recovery(action="helped", remedy=last.remedy, text=text))
            return
        self._draft.add(log.Recovery(action="keep", remedy=last.remedy, text=f"{passed}, and the session goes on so"))
        if last.remedy in SHRINKS and recovery.trial:
            paid_already = dict.fromkeys(("usage", "cost", "estimated_tokens", "attempts", "cut_off", "digest"))
            self._adopt(recovery.trial.compaction.model_copy(update=paid_already))

    def _responded(self, response: log.Responded) -> None:
        state, text = self._state, (response.text or "").strip()
        if response.calls:
            self._calls.start(response)
            return
        self._draft.add(response)
        if response.stop == "refusal":
            said = f": {one_line(text, 1000)}" if text else ""
            self._fail(f"the model refused the request{said}")
        elif response.stop == "length" and not text:
            self._fail("the model reached its output limit before it wrote text")
        elif response.stop == "length" and state.task.nudges < MAX_NUDGES:
            self._draft.add(log.Note(cause="cut-off", text=_CUT_OFF))
        elif response.stop == "length":
            self._fail(
                f"the reply is incomplete: it reached the output limit {MAX_NUDGES + 1} times. The log has what was "
                "written. Raise max_output_tokens, or ask for less at a time"
            )

    # A request failed

    def _failed(self, failure: Failure) -> None:
        """Do the first thing that can still help."""
        state = self._state
        turn, recovery = state.turns.current, state.turns.recovery
        assert turn
        is_refusal = self._blames_content(failure)
        remedies = self._remedies_left(failure) if is_refusal else []
        has_smaller_summary = any(remedy in SHARES for remedy in remedies)

        if failure.may_retry and state.task.cut_off_turns < MAX_CUT_OFF_TURNS:
            # The next turn sends the request again, once the budget has room for it.
            self._abort(failure)
        elif is_refusal and recovery.needs_trial and failure.omission and not has_smaller_summary:
            # The provider refuses every request for the trial's summary, so try the compaction without one.
            self._draft.add(log.Trial(compaction=failure.omission))
        elif self._wants_fallback(failure, is_refusal, remedies) and (fallback := self._next_fallback()):
            why = f"{recovery.model} is not available: {_first_line(failure)}"
            self._abort(failure)
            self._draft.add(log.Recovery(action="fallback", model=fallback, text=f"{why}. Asking {fallback}"))
        elif turn.compaction == "control":
            asked_for = self._asked_for_compaction()
            self._abort(failure, is_last=True)
            self._draft.answer(asked_for, "failed", failure.message)
        elif failure.cause == "call" and not turn.compaction and state.task.nudges < MAX_NUDGES:
            self._abort(failure)
            self._draft.add(log.Note(cause="call", text=f"{_UNREADABLE_CALL} It said: {failure.message}"))
        elif remedies:
            self._try(remedies, failure)
        elif turn.compaction and failure.cause and not recovery.tries:
            self._abort(failure)
            self._draft.add(log.Recovery(action="skip", text="The summary was refused, so the context stays whole"))
        else:
            self._give_up(turn, failure)

    def _wants_fallback(self, failure: Failure, is_refusal: bool, remedies: list[Remedy]) -> bool:
        turns = self._state.turns
        assert turns.current
        if failure.cause == "call" or failure.by_hook:
            return False
        # A server error may be caused by the content. Once there is a sign of that, try remedies before other models.
        if remedies and (turns.is_stuck or turns.recovery.tries or turns.recovery.helped):
            return False
        is_down = failure.down or turns.recovery.has_used_retries
        # A fallback that cannot be used at all, say for want of a key, must not keep the next from being asked.
        is_unusable_fallback = turns.current.model and not is_refusal
        return bool(is_down or is_unusable_fallback)

    def _give_up(self, turn: log.Turn, failure: Failure) -> None:
        failed = list(self._state.inputs.working)
        if turn.compaction:
            # Inputs that wait behind the compaction would start it again for ever, since it counts toward no limit.
            failed += self._state.inputs.waiting
        message = failure.message if failure.by_hook else self._explain(failure)
        self._abort(failure, is_last=True)
        self._draft.answer(failed, "failed", message, "hook" if failure.by_hook == "refused" else None)

    def _blames_content(self, failure: Failure) -> bool:
        state, recovery = self._state, self._state.turns.recovery
        assert state.turns.current
        if failure.cause in (None, "call") or (state.turns.current.compaction and failure.down):
            return False
        # An error that most likely has another cause is not blamed on the content the first time, only if it persists.
        return failure.cause != "doubtful" or bool(state.turns.is_stuck or recovery.has_used_retries or recovery.helped)

    def _next_fallback(self) -> str | None:
        state = self._state
        assert state.configuration
        models = list(dict.fromkeys([state.configuration.model, *(state.configuration.settings.fallback_models or ())]))
        if state.turns.recovery.model not in models:
            return None
        later = models[models.index(state.turns.recovery.model) + 1 :]
        return later[0] if later else None

    def _remedies_left(self, failure: Failure) -> list[Remedy]:
        state = self._state
        assert state.turns.current
        if not state.turns.current.compaction:
            return state.turns.recovery.left(failure.remedies or (), _named(failure))
        if not state.turns.recovery.needs_trial:
            return []
        # The request for a trial's summary was refused. A smaller one may pass, so those remedies go first.
        return sorted(state.turns.recovery.tries[-1].then or (), key=lambda remedy: remedy not in SHARES)

    def _try(self, left: list[Remedy], failure: Failure) -> None:
        remedy, *then = left
        self._abort(failure)
        self._draft.add(
            log.Recovery(
                action="try",
                remedy=remedy,
                then=tuple(then) or None,
                named=kind_of(remedy) == _named(failure) or None,
                after_retries=failure.down,
                text=f"The provider refused the request: {_first_line(failure)}. Trying {_how(remedy)}",
            )
        )

    def _abort(self, failure: Failure, *, is_last: bool = False) -> None:
        """Record the failure. An overflow is recorded as a plain error if nothing more will be done about it."""
        cause: Literal["overflow", "error"] = "overflow" if failure.overflow and not is_last else "error"
        assert self._state.turns.current
        self._draft.add(
            log.Aborted(
                cause=cause,
                message=failure.message,
                attempts=failure.attempts,
                turn=self._state.turns.current.number,
                text=failure.text,
                cut_off=spending.estimate(self._state) * failure.cut_off if failure.cut_off else None,
                digest=failure.digest,
            )
        )

    def _explain(self, failure: Failure) -> str:
        state, lines = self._state, [failure.message]
        if tried := dict.fromkeys(_how(one.remedy) for one in state.turns.recovery.tries if one.remedy):
            lines.append(f"It was also tried {', then '.join(tried)}. That did not help, so the context is left whole")
        if state.turns.fallback and state.configuration:
            lines.append(
                f"That was the fallback {state.turns.fallback}, since {state.configuration.model} is not available"
            )
        return "\n".join(lines)

    def _fail(self, why: str) -> None:
        self._draft.answer(self._state.inputs.working, "failed", why)


def _how(remedy: Remedy) -> str:
    return _HOW.get(remedy) or _HOW[kind_of(remedy)]


def _named(failure: Failure) -> str | None:
    """The kind of remedy that the error's message points to. It is `content` if the message does not say."""
    if failure.down:
        return None
    return "shrink" if failure.cause == "size" else failure.cause


def _first_line(failure: Failure) -> str:
    return one_line(failure.message.partition("\n")[0], 200).rstrip(".")
