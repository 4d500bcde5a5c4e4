"""Getting one operation to its host and seeing it end: a state machine without I/O.

Whether an operation has started is known only to the disk that holds its claim, so only that host may be asked. Each
try is an activity that starts the operation if it never has, and watches it. Tries can therefore be repeated freely,
and the questions are where to send the next and when to give up.

1. The first try goes to the session's own queue, where the server can hand it straight back to this worker, which is
   most often the host. A worker that is not says so and touches nothing. Every later try goes to the host's own queue.
2. If no worker takes a try, all workers may be down, the host's among them. So the host is judged only once some worker
   answers. If that is another host's, the first gets one short last call, and is then given up.
3. A cancel waits for nobody: it gets two short calls.
4. A worker that dies or hands over causes another try. Once workers have died under MAX_TRIES tries, the operation may
   be what kills them. Later tries then only fetch its outcome, even if it is `retry_safe`.
5. An operation manager that keeps raising is given up after MAX_ERRORS tries.

Replay runs this again. A change to the kinds or the order of its moves needs new rules: see docs/versions.md.
"""

from dataclasses import dataclass

from dawam.session.commands import HostAway

from .operations import Outcome

MAX_TRIES = 3
MAX_ERRORS = 5
SHORT_WAIT = 5.0

_DIED = (
    f"Outcome unknown: the worker died each of the {MAX_TRIES} times that this was tried, so it may be the cause. It "
    "may have taken effect in whole or in part, and it is not tried again."
)


@dataclass(frozen=True)
class Try:
    direct: bool
    """Whether it goes to the host's own queue."""
    timeout: float
    """Seconds to wait for a worker to take it."""
    may_restart: bool = True
    delay: float = 0
    """Seconds to wait before it."""


@dataclass(frozen=True)
class Locate:
    """Wait for any worker of the shared queue to name its host."""


Action = Try | Locate | Outcome | HostAway


class Dispatch:
    """`first` gives the first move, and each other method tells how the last one went and gives the next."""

    def __init__(self, host: str, host_timeout: float, *, cancel: bool, fresh: bool, remote: bool, moves: int) -> None:
        """`fresh` says that no earlier run can have sent the operation, and `remote` that the host is not this one."""
        self._host = host
        self._host_timeout = host_timeout
        self._cancel = cancel
        self._may_have_started = not fresh
        self._direct = remote
        self._successor: str | None = None
        self._deaths = moves
        self._errors = 0

    def first(self) -> Try:
        return self._try(direct=self._direct)

    def ended(self, outcome: Outcome) -> Action:
        is_given_up = outcome.state == "lost" and self._deaths >= MAX_TRIES
        return outcome.model_copy(update={"error": _DIED}) if is_given_up else outcome

    def reached_another_host(self) -> Action:
        return self._try()

    def not_taken(self) -> Action:
        if not self._direct:
            return self._try()
        if self._successor:
            return HostAway(self._successor, self._may_have_started)
        if self._cancel:
            self._successor = self._host
            return self._try()
        return Locate()

    def located(self, host: str) -> Action:
        self._successor = None if host == self._host else host
        return self._try()

    def handed_over(self) -> Action:
        self._was_taken()
        return self._try()

    def worker_died(self) -> Action:
        self._was_taken()
        self._deaths += 1
        return self._try()

    def manager_failed(self, cause: str) -> Action:
        self._was_taken()
        self._errors += 1
        if self._errors == MAX_ERRORS:
            return Outcome(state="lost", error=f"Outcome unknown: {cause}")
        return self._try(delay=self._errors)

    def _was_taken(self) -> None:
        self._may_have_started, self._successor = True, None

    def _try(self, *, direct: bool = True, delay: float = 0) -> Try:
        self._direct = direct
        if self._cancel:
            timeout = SHORT_WAIT
        elif self._successor:
            timeout = min(SHORT_WAIT, self._host_timeout)
        else:
            timeout = self._host_timeout
        return Try(direct, timeout, may_restart=self._deaths < MAX_TRIES, delay=delay)
