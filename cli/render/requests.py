"""What a session and its descendants want of a person: approvals, and answers to questions."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from ...server.connection import Connection
from ...session import inbox
from ...session.errors import DawamError, UsageError
from ...session.items import Controlled, Item, Responded
from ...session.status import calls_of
from ...session.text import parse_arguments
from ...session.tree import CallStatus
from ...store.follower import Follower
from ..text import command
from .line import Line
from .narration import Narrator

DECISIONS = ("y", "yes", "n", "no", "a", "always")
_REORDERING = re.compile("[\u202a-\u202e\u2066-\u2069]")
"""Some terminals obey these, and would show a command in another order than the one in which it runs."""


@dataclass(frozen=True)
class Request:
    call_id: str
    """For a descendant's call, its path."""
    is_question: bool
    line: Line
    always: tuple[str, ...] | None
    """The rules that the reply "always" would add."""
    unsandboxed: bool = False

    @property
    def prompt(self) -> str:
        """For a held call."""
        return f"Run {self.call_id}? Type y, {'a (always), ' if self.always else ''}n or a reason to deny it"

    def decision(self, reply: str) -> inbox.Approve | inbox.Deny:
        """What a line that is typed at `prompt` means."""
        match reply.lower():
            case "y" | "yes":
                return inbox.Approve(call_id=self.call_id)
            case "a" | "always" if self.always:
                return inbox.Approve(call_id=self.call_id, always=True)
            case "a" | "always":
                raise UsageError(f"no rule of this session's can always allow {self.call_id}. Type y to run it once")
            case "n" | "no":
                return inbox.Deny(call_id=self.call_id)
        return inbox.Deny(call_id=self.call_id, reason=reply)


class Requests:
    def __init__(self, connection: Connection, follower: Follower, narrator: Narrator) -> None:
        self._connection = connection
        self._follower = follower
        self._narrator = narrator
        self._known: dict[tuple[str, bool], Request] = {}
        self.answered: set[Request] = set()
        """Those whose answer is on its way to the session."""

    @property
    def open(self) -> list[Request]:
        """In the order in which they came up, so that a new one never takes the place of one that is being read."""
        wanted = self._wanted()
        return [request for key, request in self._known.items() if key in wanted and request not in self.answered]

    async def refresh(self) -> list[Request]:
        """Catch up with the follower, and return the requests that are new."""
        wanted = self._wanted()
        unknown = {key: call for key, call in wanted.items() if key not in self._known}
        new = {
            key: Request(*key, await self._line(call), call.always, bool(call.unsandboxed))
            for key, call in unknown.items()
        }
        self._known = {key: request for key, request in self._known.items() if key in wanted} | new
        self.answered &= set(self._known.values())
        return list(new.values())

    def reopen(self, items: Sequence[Item]) -> None:
        """A call whose approval these items refuse is still held, so it is put to the person again."""
        controls = (item.control for item in items if isinstance(item, Controlled) and item.refusal)
        refused = {control.call_id for control in controls if isinstance(control, inbox.Approve)}
        self.answered = {request for request in self.answered if request.call_id not in refused}

    def _wanted(self) -> dict[tuple[str, bool], CallStatus]:
        calls = (call for call in calls_of(self._follower.state) if call.waits_for in ("approval", "question"))
        return {(call.call_id, call.waits_for == "question"): call for call in calls}

    async def _line(self, call: CallStatus) -> Line:
        """A held call's arguments are given in full, since a person must see all that they approve."""
        session, arguments, agent = call.session or self._follower.session, self._narrator.arguments(call.call_id), None
        if call.session or (arguments is None and call.waits_for == "approval"):
            with suppress(DawamError), self._connection.explaining():
                arguments, agent = await self._look_up(session, call.call_id.rpartition("/")[2])
        whose = f" ({f'the agent {agent}' if agent else 'a subagent'}, session {session})" if call.session else ""
        if call.waits_for == "question":
            head, rows = f"? {call.call_id} asks{whose}", [call.detail or ""]
        else:
            head = f"? {call.call_id} awaits approval" + (f" for {call.tool}{whose}" if call.session else "")
            rows = [f"{call.preview} (whole in: {command('log', session)})"] if arguments is None else _rows(arguments)
        # Every row is indented, so that none can pass for a line of ours.
        rows = [f"    {row}".replace("\n", "\n      ") for row in rows]
        rows = [_REORDERING.sub(lambda match: f"\\u{ord(match[0]):04x}", row) for row in rows]
        offer = [f"  Always would allow {', '.join(call.always)}"] if call.always else []
        return Line("\n".join([head, *rows, *offer]), "yellow")

    async def _look_up(self, session: str, call_id: str) -> tuple[str | None, str | None]:
        """A call's arguments, and the name of the agent that made it."""
        logs = self._connection.logs
        tail = await logs.tail(session)
        responses = (item for item in reversed(await logs.read(tail)) if isinstance(item, Responded))
        made = (call.arguments for item in responses for call in item.calls or () if call.id == call_id)
        return next(made, None), tail.state.parent.agent if tail.state.parent else None


def _rows(arguments: str) -> list[str]:
    return [
        f"{name}: {value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"
        for name, value in parse_arguments(arguments).items()
    ]
