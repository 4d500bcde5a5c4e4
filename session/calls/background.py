"""Commands that keep running after their call has had its result, such as a server.

1. No answer waits for such a command, and it causes no reminder. A session that has nothing else to do is idle.
2. The model is told when it ends: at once if its input is still being worked on, and otherwise with the next turn.
3. The `Cancel` tool ends it, and so does closing the session. An interrupt does not.
4. A fork in place keeps the commands that began before the fork point, since the model still knows of them. It ends the
   others.
"""

from collections.abc import Iterable

from dawam.session.log import items as log
from dawam.session.log.draft import Draft
from dawam.session.state import State
from dawam.session.text import clean

from .operations import Result, Work

HOST_AWAY = Result(text="Outcome unknown: its host stayed away. It may still be running there.", is_error=True)


def cancel(draft: Draft, call_id: str) -> None:
    if not draft.state.calls.background[call_id].cancelling:
        draft.add(log.Cancelling(call_id=call_id))


def cancel_all(draft: Draft, *, after: int = 0) -> None:
    """Cancel the commands that went into the background after the seq `after`."""
    for call_id, call in draft.state.calls.background.items():
        if call.operations[0].since > after:
            cancel(draft, call_id)


def end(draft: Draft, call_id: str, result: Result) -> None:
    draft.add(log.Exited(call_id=call_id, text=clean(result.text), is_error=result.is_error or None))


def end_missing(draft: Draft, call_ids: Iterable[str], why: str) -> None:
    """Tell the model of commands that it believes to be running, and that this session does not have."""
    for call_id in list(call_ids):
        end(draft, call_id, Result(text=f"This session no longer has the command: {why}.", is_error=True))


def missing_subject(state: State, work: Iterable[Work]) -> str | None:
    """The error to give the model if this work reads or types into a command that is not running."""
    running = state.calls.running_commands
    for part in work:
        if part.about is not None and part.about not in running:
            return (
                f"No command {part.about[:80]!r} is running. If it has ended, you are told its output without asking. "
                f"These are running: {', '.join(running) or 'none'}."
            )
    return None
