"""The life of a tool call: translation, approval, its operations' outcomes, and its one result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from . import items as log
from .draft import Draft
from .events import HostAway
from .messages import ToolCall
from .operations import CANCEL, Operation, Outcome, Result, Work
from .settings import Configuration
from .state import Job
from .text import clean

_NOT_RUN = {
    "length": "Not run: the reply was cut off by the output limit. Make the call again, shorter if you can.",
    "refusal": "Not run: the provider stopped the reply.",
}
_LOST = (
    "Outcome unknown: the host that was running this stayed away. It may or may not have taken effect, and it was not "
    "run again. Later calls go to another host."
)


@dataclass(frozen=True)
class Plan:
    work: Sequence[Work]
    needs_approval: bool = False


class Tools(Protocol):
    """The registry, as the coordinator needs it. Neither method raises."""

    def translate(self, call: ToolCall, configuration: Configuration) -> Plan | str:
        """The call's work, or the error that the model is to be told."""

    def format(self, tool: str, outcomes: Sequence[Outcome]) -> Result: ...


class Calls:
    def __init__(self, draft: Draft, tools: Tools, new_id: Callable[[], str]) -> None:
        self._log = draft
        self._state = draft.state
        self._tools = tools
        self._new_id = new_id

    def start(self, response: log.Responded) -> None:
        """Record a response together with the status and operations of each of its calls."""
        # Nine letters and digits is the one form of id that every provider takes.
        calls = [
            call.model_copy(update={"id": f"call{number:05}"})
            for number, call in enumerate(response.calls or (), self._state.calls_made + 1)
        ]
        self._log.add(response.model_copy(update={"calls": tuple(calls)}))
        for call in calls:
            assert self._state.configuration
            plan = _NOT_RUN[response.stop] if response.stop else self._tools.translate(call, self._state.configuration)
            if isinstance(plan, str):
                self._log.add(log.Translated(call_id=call.id, tool=call.name, error=clean(plan)))
                self._finish(call.id, Result(text=plan, is_error=True))
            else:
                operations = tuple(Operation(id=self._new_id(), **dict(work)) for work in plan.work)
                held = plan.needs_approval or None
                self._log.add(log.Translated(call_id=call.id, tool=call.name, operations=operations, held=held))
        for call in calls:
            self._run_own_operations(call.id)

    def approve(self, call_id: str) -> None:
        for job in self._unfinished(call_id):
            self._log.add(log.OperationChanged(call_id=call_id, id=job.operation.id, state="running"))
        self._run_own_operations(call_id)

    def deny(self, call_id: str, reason: str | None) -> None:
        self._withdraw(
            call_id, f"Not run: approval was denied. {f'Reason: {reason}' if reason else 'No reason given.'}"
        )

    def cancel(self, call_id: str) -> None:
        call = self._state.calls[call_id]
        if call.held:
            self._withdraw(call_id, "Not run: cancelled while it awaited approval.")
        elif not call.cancelling:
            self._log.add(log.Cancelling(call_id=call_id))

    def end(self, call_id: str, operation_id: str, outcome: Outcome, host: str | None = None) -> None:
        unfinished = [job.operation.id for job in self._unfinished(call_id)]
        if operation_id not in unfinished:
            return
        call, last = self._state.calls[call_id], len(unfinished) == 1
        kept = None if last else outcome
        self._log.add(
            log.OperationChanged(call_id=call_id, id=operation_id, state=outcome.state, host=host, outcome=kept)
        )
        if last:
            self._finish(call_id, self._tools.format(call.tool, [job.outcome or outcome for job in call.jobs]))

    def reassign(self, call_id: str, operation_id: str, away: HostAway) -> None:
        for job in self._unfinished(call_id):
            if job.operation.id != operation_id:
                continue
            if self._state.calls[call_id].cancelling or (away.may_have_started and not job.operation.retry_safe):
                self.end(call_id, operation_id, Outcome(state="lost", error=_LOST), away.successor)
            else:
                self._log.add(
                    log.OperationChanged(call_id=call_id, id=operation_id, state="running", host=away.successor)
                )

    def describe_running(self) -> str:
        lines = [
            f"- {call_id} {call.tool}: {call.preview} "
            + ("(awaits approval)" if call.held else f"({(self._log.now - call.started) / 60:.0f} minutes)")
            for call_id, call in self._state.calls.items()
        ]
        return "\n".join(["Heartbeat. These calls are still running:", *lines, "Reply without calls to go on waiting."])

    def _unfinished(self, call_id: str) -> list[Job]:
        call = self._state.calls.get(call_id)
        return [job for job in call.jobs if not job.outcome] if call else []

    def _run_own_operations(self, call_id: str) -> None:
        for job in self._unfinished(call_id):
            if job.operation.type != CANCEL or not job.host:
                continue
            target = str(job.operation.input)
            if target in self._state.calls and target != call_id:
                self.cancel(target)
                outcome = Outcome(output=f"Cancelling {target}. Its result follows.")
            else:
                outcome = Outcome(state="failed", error=f"No call {target[:80]!r} is running.")
            self.end(call_id, job.operation.id, outcome)

    def _withdraw(self, call_id: str, text: str) -> None:
        for job in self._unfinished(call_id):
            self._log.add(log.OperationChanged(call_id=call_id, id=job.operation.id, state="cancelled"))
        self._finish(call_id, Result(text=text, is_error=True))

    def _finish(self, call_id: str, result: Result) -> None:
        self._log.add(
            log.Resulted(
                call_id=call_id,
                tool=self._state.calls[call_id].tool,
                text=clean(result.text) if result.text.strip() else "(no output)",
                is_error=result.is_error or None,
                images=result.images,
            )
        )
