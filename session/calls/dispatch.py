"""Sending one operation to its host and awaiting its end: a state machine without I/O.

Each try is an activity that starts the operation if it never has, and otherwise attaches to it. Tries can therefore be
repeated freely. What is left to decide is where to send the next try, and when to give the host up.

Temporal's own retries cannot decide that. They keep to one queue, and cannot tell a host that is gone from an outage of
all workers. Giving up too early loses the outcome of a command that is still running, and never giving up leaves the
session waiting for a machine that will not return.

1. The first try goes to the session's own queue, unless the host is known to be remote. The server can hand it straight
   back to this worker, which is usually on the host. A worker on another host touches nothing, and says when the host
   was last seen. Every later try goes to the host's own queue.
2. If no worker takes a try, all workers may be down. So the host is not given up until some worker on the shared queue
   answers, and is on another host.
3. An operation whose claim is on the host's disk then waits until the host has been unseen for `host_timeout`, and
   makes one last short try. Only that disk knows whether it has started.
4. An operation whose claim is in the store can run anywhere. It leaves a host that is away at once, and gives any
   other one last short try.
5. A cancel does not wait for a host. It gets two short tries.
6. A worker that dies or hands over causes another try. Once MAX_TRIES workers have died, the operation may be what
   kills them. Later tries then only fetch its outcome, even if it is `retry_safe`.
7. An operation manager that keeps raising errors is given up after MAX_ERRORS tries. A worker that is too old to read
   the request is no error: the operation leaves that host if it can, and otherwise waits for the host's upgrade.

`workflows/hosts.py` carries out the actions, and replay runs both again. So for the results that an earlier release
could record, the kinds and the order of the actions must stay the same: see docs/versions.md. Timeouts may change.
"""

from dataclasses import dataclass

from dawam.session.commands import HostAway, HostStatus

from .operations import Outcome

MAX_TRIES = 3
MAX_ERRORS = 5
FIRST_WAIT = 1.0
"""The seconds that a try waits on the host's queue while nothing is known of the host."""
SHORT_WAIT = 5.0
"""The seconds that a last try, or a cancel, waits for a worker."""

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
    """Wait for a worker of this release to name its own host, and to say when the operation's host was last seen."""

    direct: bool = False
    """Whether to ask on the host's own queue, and not on the shared one."""
    timeout: float | None = None
    was_missed: bool = True
    """False if the host is there, and is only too old."""


Action = Try | Locate | Outcome | HostAway
"""What to do next. An `Outcome` or a `HostAway` ends the dispatch."""


class Dispatch:
    """`first` returns the first action. Each other method reports how the last action went, and returns the next."""

    def __init__(
        self, host: str, host_timeout: float, *, cancel: bool, fresh: bool, remote: bool, moves: int, can_move: bool
    ) -> None:
        """`fresh` means that no earlier run can have sent the operation. `remote` means that its host is elsewhere.

        `moves` counts the hosts that were given up for this operation before. Each counts as a worker that died.
        `can_move` means that the operation's claim is in the store.
        """
        self._host = host
        self._host_timeout = host_timeout
        self._cancel = cancel
        self._can_move = can_move
        self._may_have_started = not fresh
        self._remote = remote
        self._last: Try | Locate = Locate()
        self._successor: str | None = None
        """The host to report in `HostAway`. It is set only while the last try is under way."""
        self._waited = 0.0
        """For how long the host has taken no try. This counts even if the host's record says that it is there."""
        self._has_failed = self._is_too_old = False
        self._deaths = moves
        self._errors = 0

    def first(self) -> Try:
        return self._try() if self._remote else self._try(self._host_timeout, direct=False)

    def ended(self, outcome: Outcome) -> Action:
        is_given_up = outcome.state == "lost" and self._deaths >= MAX_TRIES
        return outcome.model_copy(update={"error": _DIED}) if is_given_up else outcome

    def reached_another_host(self, status: HostStatus | None) -> Action:
        """`status` is None from a worker that holds no workspace, and from earlier releases."""
        if status is None or (self._cancel and not self._can_move):
            return self._try()
        return self.located(status)

    def not_taken(self) -> Action:
        if isinstance(self._last, Try) and not self._last.direct:
            return self._try()
        if self._successor:
            return HostAway(self._successor, self._may_have_started)
        self._waited += self._last.timeout or 0
        if not self._cancel:
            return self._locate()
        self._successor = self._host
        return self._locate(timeout=SHORT_WAIT) if self._can_move else self._try()

    def located(self, status: HostStatus) -> Action:
        self._successor = None
        if status.answered_by == self._host:
            self._waited, self._is_too_old = 0, False
            return self._try(self._host_timeout)
        if self._can_move and (status.is_away or self._has_failed):
            return HostAway(status.answered_by, self._may_have_started)
        # A host that is too old keeps no record, and has just been heard from.
        unseen = self._waited if self._is_too_old else max(status.unseen, self._waited)
        if unseen < self._host_timeout and not self._can_move:
            return self._try(max(self._host_timeout - unseen, FIRST_WAIT))
        self._successor = status.answered_by
        return self._try(min(SHORT_WAIT, self._host_timeout))

    def handed_over(self) -> Action:
        self._was_taken()
        return self._try()

    def worker_died(self) -> Action:
        self._was_taken()
        self._deaths += 1
        self._has_failed = True
        return self._try()

    def manager_failed(self, cause: str) -> Action:
        self._was_taken()
        self._errors += 1
        if self._errors == MAX_ERRORS:
            return Outcome(state="lost", error=f"Outcome unknown: {cause}")
        return self._try(delay=self._errors)

    def worker_too_old(self) -> Action:
        """The worker could not read the request, and so did nothing."""
        if self._cancel or not self._last.direct:
            return self.not_taken()
        self._successor, self._waited = None, 0
        self._has_failed = self._is_too_old = True
        # Temporal retries a Locate without adding to the history, however long the upgrade takes.
        self._last = Locate(was_missed=False) if self._can_move else Locate(direct=True, timeout=SHORT_WAIT)
        return self._last

    def _was_taken(self) -> None:
        self._may_have_started = True
        self._successor, self._waited, self._is_too_old = None, 0, False

    def _try(self, timeout: float = FIRST_WAIT, *, direct: bool = True, delay: float = 0) -> Try:
        if self._cancel:
            timeout = min(timeout, SHORT_WAIT) if self._can_move else SHORT_WAIT
        self._last = Try(direct, timeout, may_restart=self._deaths < MAX_TRIES, delay=delay)
        return self._last

    def _locate(self, *, timeout: float | None = None) -> Locate:
        self._last = Locate(timeout=timeout)
        return self._last
