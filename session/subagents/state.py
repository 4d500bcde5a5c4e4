"""The tree's part of a session's state: its link to its parent, and counts of its descendants.

What a session knows of each child is kept with the open call that started it: see `Child` in `calls/state.py`.
"""

from collections.abc import Container

from dawam.session.inputs.state import Answer
from dawam.session.record import StatePart
from dawam.session.settings.configuration import RuleLists

from .protocol import Parent


class TreeState(StatePart):
    # As a child
    parent: Parent | None = None
    workspace_rules: RuleLists | None = None
    """Those of the parent's workspace, for when its host is away and cannot be asked."""
    task_answer: Answer | None = None
    """The answer to the parent's task."""
    has_returned: bool = False
    """The session has closed once, which ended its parent's call. It keeps its bounds, but reports to nobody."""
    doing: str | None = None
    """The session's latest call, for its parent to show."""

    # As a parent
    changed_at: int = 0
    """The seq of the last item that may have changed the children's limits."""
    agents: int = 0
    """How many descendants the session has had."""
    agents_by_input: dict[str, int] = {}
    """The same count for each input that may still lead to more."""
    descendants_turns: int = 0

    @property
    def answers_to_parent(self) -> bool:
        return self.parent is not None and not self.has_returned

    @property
    def root(self) -> str | None:
        """For a subagent: the session at the top of its tree."""
        if self.parent is None:
            return None
        return self.parent.root or self.parent.session

    # Changes, which only `State` makes

    def count_agent(self, input_id: str, live_inputs: Container[str]) -> None:
        counts = {one: count for one, count in self.agents_by_input.items() if one in live_inputs}
        self.agents_by_input = counts | {input_id: counts.get(input_id, 0) + 1}
        self.agents += 1

    def leave(self) -> None:
        """A fork that becomes a new session has neither the original's parent nor its descendants."""
        self.parent = self.task_answer = None
        self.agents = self.descendants_turns = 0
