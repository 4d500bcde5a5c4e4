"""The values that a session's state is made of. Checkpoints and heads store them with it."""

from typing import Literal

from pydantic import Field, JsonValue

from dawam.session.inputs import inbox
from dawam.session.log.items import AnswerState, RefusalCause
from dawam.session.record import Record
from dawam.session.settings.fields import SettingsPatch
from dawam.session.subagents.protocol import Bulletin, Diff

from .operations import Operation, Outcome, Wait


class Answer(Record):
    public = True

    state: AnswerState
    text: str = ""
    cause: RefusalCause | None = Field(None, exclude_if=lambda cause: cause is None)


PENDING = Answer(state="pending")


class Job(Record):
    """An operation of an open call."""

    operation: Operation
    workspace: str
    context: JsonValue = None
    """These two are as they were when the call was made, however long it is held."""
    queue: str | None = None
    """The operations queue, if it is not the session's own."""
    host: str | None = None
    """None while the call is held."""
    since: int
    """The seq that sent it to that host."""
    moves: int = 0
    """How often it has gone to another host, because the last stayed away."""
    outcome: Outcome | None = None
    wait: Wait | None = None
    until: float | None = None
    """When the wait runs out."""


class Child(Record):
    """What an `Agent` call knows of its child."""

    granted: int | None = None
    """The seq at which the root allowed it."""
    session: str | None = None
    """None until it has started."""
    bulletin: Bulletin | None = None
    grants: dict[str, str] = {}
    """As in `Terms`."""


class OpenCall(Record):
    tool: str
    preview: str
    started: float
    released: float | None = None
    """When it was approved, if it was held."""
    turn: int
    digest: str = ""
    """Of its name and arguments."""
    jobs: tuple[Job, ...] = ()
    cancelling: bool = False
    approved: bool | None = None
    """None if the first release stored the call, and so did not say."""
    overrides: SettingsPatch = {}
    """Those of the turn that made it."""
    input_id: str | None = None
    """The latest input of that turn."""
    arguments: str | None = None
    """None if they are too long to keep."""
    amendment: str | None = None
    """Tells the model how an approver changed them, and what the approver said."""
    child: Child | None = None
    early: Outcome | None = None
    """A `result` that came before the call began to wait."""
    told: str = ""
    """The last `awaits` that the model was shown."""
    why_cancelled: str | None = None
    always: tuple[str, ...] | None = None
    """The rules that were offered when it was held."""
    unsandboxed: Literal[True] | None = None
    """It was held as a call that would run outside the sandbox."""
    diff: Diff | None = None

    @property
    def held(self) -> bool:
        return any(job.host is None and job.outcome is None for job in self.jobs)

    @property
    def awaits_diff(self) -> bool:
        return self.diff is not None and self.diff.state == "pending" and self.held

    @property
    def ended(self) -> bool:
        return bool(self.jobs) and all(job.outcome for job in self.jobs)

    @property
    def waiting_job(self) -> Job | None:
        return next((job for job in self.jobs if job.wait and not job.outcome), None)

    @property
    def errand(self) -> tuple[str, str | None]:
        """The task of an `Agent` call, and the name of its agent."""
        given = self.jobs[0].operation.input
        assert isinstance(given, dict)
        return str(given["task"]), str(given["agent"]) if given.get("agent") else None

    @property
    def waits(self) -> bool:
        """Whether nothing will come of it until a result, a timer or a person moves it on."""
        if self.child:
            return bool(self.child.bulletin and self.child.bulletin.rests) and not (self.cancelling or self.ended)
        return bool(self.waiting_job) and all(job.wait or job.outcome for job in self.jobs)

    @property
    def running(self) -> bool:
        return not (self.held or self.ended or self.waits)

    @property
    def awaits(self) -> str:
        """What the model is told of a call that is held or waits. It is empty for any other."""
        if self.held:
            return "has not started, and waits for a person to approve it"
        if not (self.waits and (job := self.waiting_job) and job.wait):
            return ""
        if self.child and self.child.bulletin:
            calls = [one for one in self.child.bulletin.calls or () if one.waits_for != "agent"][:5]
            return f"waits, since its agent does: {', '.join(f'{one.tool} ({one.waits_for})' for one in calls)}"
        limit = "" if job.wait.seconds is None else f", for {job.wait.seconds:.10g} seconds at most"
        words = {"question": "waits for the user's answer", "timer": "waits for its time to pass"}
        return words.get(job.wait.on) or f"waits for {job.wait.what}{limit}"


class Queued(Record):
    """An input that has not joined the conversation."""

    input: inbox.Input
    checked: bool = True
    """False until a worker has accepted its settings and overrides."""
    after_answers: bool = False
    """Its settings must not reach earlier inputs."""
    received: bool = False
    """Whether an `input` item holds it already, as for plain text that was sent to wait."""

    @classmethod
    def plain(cls, input_id: str, text: str) -> "Queued":
        return cls(input=inbox.ExternalInput(id=input_id, payload=text, delivery="queue"), received=True)


class Rejection(Record):
    reason: str
    digest: str | None = None
    cause: RefusalCause | None = None


class Decision(Record):
    """What became of a held call. Whoever comes too late to decide it is told."""

    verdict: Literal["approved", "denied"]
    by: str | None = None


class Lineage(Record):
    parent: str
    seq: int
