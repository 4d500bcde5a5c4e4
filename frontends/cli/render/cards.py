"""Cards, which show the user a held call to approve or a question to answer, from a session or its descendants."""

import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile

from rich.cells import cell_len

from dawam.frontends.cli.text import Line, command
from dawam.local import approval_card
from dawam.local.attached import AttachedSession
from dawam.local.kept_rules import NOT_KEPT, KeptRules
from dawam.session.errors import DawamError, UsageError
from dawam.session.inputs import inbox
from dawam.session.inputs.admission import already_decided, earlier_decision
from dawam.session.log.items import Controlled, Item
from dawam.session.status import calls_of
from dawam.session.subagents.protocol import CallStatus
from dawam.session.text import parse_arguments

from .results import diff_style

DECISIONS = ("y", "yes", "n", "no", "a", "always", "w")
READING_SECONDS = 1.0
"""How long a card is shown before it takes an answer. Keys that come sooner were meant for something else."""
_ROWS_BELOW_A_CARD = 8
_REORDERING = re.compile("[\u202a-\u202e\u2066-\u2069]")
"""Unicode's direction controls. Some terminals obey them, and would show a question's text out of order."""


@dataclass(frozen=True)
class Card:
    call_id: str
    """For a descendant's call, its path."""
    is_question: bool
    lines: tuple[Line, ...]
    always: tuple[str, ...] | None
    """The rules that the reply "always" would add."""
    unsandboxed: bool = False
    kept_rules: KeptRules | None = None
    """Where the reply "w" would keep the rules of "always"."""

    @property
    def prompt(self) -> str:
        """What the user is asked about a held call."""
        where = " outside the sandbox" if self.unsandboxed else ""
        always = "a (always), " if self.always else ""
        if self.always and self.kept_rules:
            always += "w (always in this workspace), "
        return f"Run {self.call_id}{where}? Type y, {always}n or a reason to deny it"

    def decision(self, reply: str) -> inbox.Approve | inbox.Deny:
        """Interpret a reply to `prompt`. Any text that is not in DECISIONS is the reason for a denial.

        The reply "w" keeps the rules at once. If that fails, this raises UsageError, and the call stays held.
        """
        match reply.lower():
            case "y" | "yes":
                return inbox.Approve(call_id=self.call_id)
            case "a" | "always" if self.always:
                return inbox.Approve(call_id=self.call_id, always=True)
            case "w" if self.always and self.kept_rules:
                self.kept_rules.add(self.always)
                return inbox.Approve(call_id=self.call_id, always=True)
            case "w" if self.always:
                raise UsageError(f"{NOT_KEPT}. Type a to allow it for this session")
            case "a" | "always" | "w":
                raise UsageError(f"no session rule can always allow {self.call_id}. Type y to run it once")
            case "n" | "no":
                return inbox.Deny(call_id=self.call_id)
        return inbox.Deny(call_id=self.call_id, reason=reply)


class Cards:
    """Keeps a card for each call that waits for the user, and tracks which cards have been answered."""

    def __init__(self, attached: AttachedSession, on_timeout: Callable[[], object]) -> None:
        """`on_timeout` is called when `open` has grown because a diff did not come in time."""
        self._attached = attached
        self._known: dict[tuple[str, bool], tuple[CallStatus, Card]] = {}
        """By the call's id, and whether it is a question."""
        self.diff_wait = approval_card.DiffWait(on_timeout)
        self.answered: set[Card] = set()
        """The cards whose answer is on its way to the session."""
        self.is_halted = False
        """While the session's workflow is gone, nothing waits for an answer."""

    @property
    def open(self) -> list[Card]:
        """The unanswered cards, oldest first, so that a new card never displaces one that is being read.

        A card that still waits for its diff is left out, and so are all that follow it.
        """
        wanted = {} if self.is_halted else self._wanted()
        unanswered = [
            (call, card) for key, (call, card) in self._known.items() if key in wanted and card not in self.answered
        ]
        too_soon = {card for call, card in unanswered if self.diff_wait.holds_back(call)}
        return list(takewhile(lambda card: card not in too_soon, (card for _, card in unanswered)))

    async def refresh(self) -> None:
        """Catch up with the session's state. A call whose diff has come gets a new card, unless it is answered."""
        wanted, new = self._wanted(), {}
        for key, call in wanted.items():
            if key not in self._known or self._known[key][0].diff != call.diff:
                lines, kept_rules = await self._lines(call), self._attached.target.kept_rules
                new[key] = call, Card(*key, lines, call.always, bool(call.unsandboxed), kept_rules)
        kept = {key: known for key, known in self._known.items() if key in wanted}
        answered = {key: (call, card) for key, (call, card) in kept.items() if card in self.answered}
        self._known = kept | new | answered
        self.answered &= {card for _, card in self._known.values()}

    def reopen(self, items: Sequence[Item]) -> None:
        """Reopen the card of each call whose decision or answer the session refused, since that call still waits."""
        controls = (item.control for item in items if isinstance(item, Controlled) and item.refusal)
        refused = {
            control.call_id for control in controls if isinstance(control, inbox.Approve | inbox.Deny | inbox.Complete)
        }
        self.answered = {card for card in self.answered if card.call_id not in refused}

    def why_closed(self, call_id: str) -> str:
        """The message for a user who answers a card that is no longer open."""
        if decision := earlier_decision(self._attached.state, call_id):
            return already_decided(call_id, decision)
        return f"{call_id} no longer awaits approval, or its diff has just come"

    def _wanted(self) -> dict[tuple[str, bool], CallStatus]:
        calls = (call for call in calls_of(self._attached.state) if call.waits_for in ("approval", "question"))
        return {(call.call_id, call.waits_for == "question"): call for call in calls}

    async def _lines(self, call: CallStatus) -> tuple[Line, ...]:
        session, arguments, agent = call.session or self._attached.session, call.arguments, None
        if call.session or (arguments is None and call.waits_for == "approval"):
            with suppress(DawamError):
                written, agent = await self._attached.look_up_call(session, call.call_id.rpartition("/")[2])
                if written and arguments is None:
                    arguments = parse_arguments(written)
        caller = f"the agent {agent}" if agent else "a subagent"
        whose = f" ({caller}, session {session})" if call.session else ""
        if call.waits_for == "question":
            question = _REORDERING.sub(lambda match: f"\\u{ord(match[0]):04x}", call.detail or "")
            body = Line(question.replace("\n", "\n  "), "yellow")
            return Line(f"? {call.call_id} asks{whose}", "yellow"), _indented(body)
        head = f"? {call.call_id} awaits approval" + (f" for {call.tool}{whose}" if call.session else "")
        lines = [Line(head, "yellow"), *map(_indented, card_lines(call, arguments, session))]
        # The warning comes after the command, since a long command would push it off the screen.
        if call.unsandboxed:
            lines.append(Line(f"  {approval_card.UNSANDBOXED}", "bold red"))
        if call.always:
            lines.append(Line(f"  Always would allow {approval_card.always_rules(call)}", "yellow"))
        if _is_taller_than_the_screen(lines):
            lines.append(Line(f"  The start of {call.call_id} is above the screen. Scroll up to read it", "bold red"))
        return tuple(lines)


def card_lines(call: CallStatus, arguments: Mapping[str, object] | None, session: str) -> list[Line]:
    """What a held call would do. Nothing is cut, since a person must see all that they approve."""
    rows = approval_card.argument_rows(call, arguments, command("log", session))
    return [
        *(Line(row, "bold yellow") for row in approval_card.reason_rows(call)),
        *(Line(row, "yellow") for row in rows),
        *(Line(row, diff_style(row)) for row in approval_card.diff_rows(call)),
    ]


def _is_taller_than_the_screen(lines: Sequence[Line]) -> bool:
    if not sys.stderr.isatty():
        return False
    width, height = os.get_terminal_size(sys.stderr.fileno())
    rows = [row.expandtabs() for line in lines for row in line.text.split("\n")]
    return width > 0 and sum(cell_len(row) // width + 1 for row in rows) + _ROWS_BELOW_A_CARD > height


def _indented(line: Line) -> Line:
    """Every row is indented, so that none can be mistaken for a line that Dawam wrote."""
    return Line(f"    {line.text}".replace("\n", "\n    "), line.style)
