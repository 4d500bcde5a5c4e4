"""The context's part of a session's state: how large the next request will be, and whether to compact first."""

from dawam.session.log import items as log
from dawam.session.log.items import CompactionCause, PlanNote
from dawam.session.record import StatePart


class ContextState(StatePart):
    tokens: int = 0
    """The size of the last request and its response."""
    unsent_tokens: int = 0
    """An estimate of what the next request adds to that."""
    compaction: CompactionCause | None = None
    """Why a compaction is due, if one is."""
    just_compacted: bool = False
    """A compaction was made or skipped since the model's last turn, so the next turn must not wait for another."""
    date: str | None = None
    """The latest date that a note has told the model, while its context still holds that note."""
    plan_note: PlanNote | None = None
    """None unless the model was last told that a plan has begun."""

    def send(self) -> None:
        self.tokens += self.unsent_tokens
        self.unsent_tokens = 0

    def compacted(self, item: log.Compacted) -> None:
        self.tokens = item.tokens
        self.just_compacted = True
        self.date = None
        self.plan_note = self.plan_note and "dropped"

    def noted(self, item: log.Note) -> None:
        self.date = item.date or self.date
        match item.cause:
            case "plan":
                self.plan_note = "kept"
            case "plan-lifted":
                self.plan_note = None
            case "gap":
                self.plan_note = self.plan_note and "dropped"
