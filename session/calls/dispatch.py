"""Sending one operation to its host and awaiting its end: a state machine without I/O.

Only the host that holds an operation's claim on disk knows whether the operation has started, so only that host may be
asked. Each try is an activity that starts the operation if it never has, and otherwise attaches to it. Tries can
therefore be repeated freely. What is left to decide is where to send the next try, and when to give up.

Temporal's own retries cannot decide that. They keep to one queue, and cannot tell a host that is gone from an outage of
all workers. Giving up too early loses the outcome of a command that is still running, and never giving up leaves the
session waiting for a machine that will not return.

1. The first try goes to the session's own queue, unless the host is known to be remote. The server can hand it straight
   back to this worker, which is usually on the host. A worker on another host says so and touches nothing. Every later
   try goes to the host's own queue.
2. If no worker takes a try, all workers may be down. So the host is not given up until some worker answers on the
   shared queue. If that worker is on another host, the original host gets one last short try.
3. A cancel does not wait for a host. It gets two short tries on the host's queue.
4. A worker that dies or hands over causes another try. Once MAX_TRIES workers have died, the operation may be what
   kills them. Later tries then only fetch its outcome, even if it is `retry_safe`.
5. An operation manager that keeps raising errors is given up after MAX_ERRORS tries.

`workflows/hosts.py` carries out the actions, and replay runs both again. A change to the kinds or the order of the
actions needs a new workflow version: see docs/versions.md.
"""

from dataclasses import dataclass

from dawam.session.commands import HostAway

from .operations import Outcome

MAX_TRIES = 3
MAX_ERRORS = 5
SHORT_WAIT = 5.0
"""The seconds that a short try waits for a worker."""

_DIED = (
    f"Outcome unknown: the worker died each of the {MAX_TRIES} times that this was tried, so it may be the cause. It "
    "may have taken effect in whole or in part, and it is not tried again."
)


@dataclass(frozen=True)
class Try:
    """Run the Operate activity once."""

    direct: bool
    """Whether the try goes to the host's own queue."""
    timeout: float
    """The seconds to wait for a worker to take the try."""
    may_restart: bool = True
    delay: float = 0
    """The seconds to wait before the try."""


@dataclass(frozen=True)
class Locate:
    """Wait for any worker of the shared queue to name its host."""


Action = Try | Locate | Outcome | HostAway
"""What to do next. An `Outcome` or a `HostAway` ends the dispatch."""


class Dispatch:
    """`first` returns the first action. Each other method reports how the last action went, and returns the next."""

    def __init__(self, host: str, host_timeout: float, *, cancel: bool, fresh: bool, remote: bool, moves: int) -> None:
        """`fresh` means that no earlier run can have sent the operation. `remote` means that its host is elsewhere.

        `moves` counts the hosts that were given up for this operation before. Each counts as a worker that died.
        """
        self._host = host
        self._host_timeout = host_timeout
        self._cancel = cancel
        self._may_have_started = not fresh
        self._direct = remote
        self._successor: str | None = None
        """The host to report in `HostAway`. It is set only while the last try is under way."""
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
        self._may_have_started = True
        self._successor = None

    def _try(self, *, direct: bool = True, delay: float = 0) -> Try:
        self._direct = direct
        if self._cancel:
            timeout = SHORT_WAIT
        elif self._successor:
            timeout = min(SHORT_WAIT, self._host_timeout)
        else:
            timeout = self._host_timeout
        return Try(direct, timeout, may_restart=self._deaths < MAX_TRIES, delay=delay)
