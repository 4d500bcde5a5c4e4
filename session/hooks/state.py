"""The hooks' part of a session's state. A call that is under review has that in its own `OpenCall`."""

from dawam.session.log import items as log
from dawam.session.record import StatePart

from .protocol import HookName


class HooksState(StatePart):
    names: tuple[HookName, ...] = ()
    """The hooks that the session has."""
    input: log.ReviewingInput | None = None
    """The pending input that is under review."""
    instructions_due: int | None = None
    """The seq of the item since which the hook `instructions` must be asked again."""

    # Changes, which only `State` makes

    def ask_for_instructions(self, seq: int) -> None:
        self.instructions_due = seq if "instructions" in self.names else None

    def reviewed(self, item: log.Reviewed) -> None:
        if item.hook == "instructions":
            self.instructions_due = None
        else:
            self.input = None
