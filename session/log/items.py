"""The items of the session log. This is a stored format: see docs/versions.md before changing it."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, FiniteFloat, JsonValue

from dawam.session.budget.spent import Estimate
from dawam.session.calls.files_read import FilesRead, FileUse
from dawam.session.calls.instructions import InstructionFile
from dawam.session.calls.operations import Operation, OperationState, Outcome, ResultCause, Wait, Work
from dawam.session.compat.migrations import upgrade_item
from dawam.session.context.messages import Image, ToolCall, Usage
from dawam.session.files import FileRef, LoggedFile, Placed, StoredFile
from dawam.session.hooks.protocol import HookName
from dawam.session.inputs.inbox import ChangeSettings, Control, Delivery, ExternalInput, Input, ReplyTo, settings_of
from dawam.session.record import Record, check_version
from dawam.session.settings.configuration import Configuration, RuleLists
from dawam.session.settings.fields import SettingsPatch
from dawam.session.subagents.protocol import FROM_PARENT, Bulletin, Diff, Parent

ITEM_VERSION = 1

AnswerState = Literal["unknown", "pending", "answered", "failed", "limit", "stopped", "rejected", "waiting"]
CompactionCause = Literal["usage", "control", "overflow"]
Remedy = Literal[
    "resend", "reasoning", "documents", "images", "order", "last-trial", "shrink-1", "shrink-2", "unseen",
    "reasoning-again", "shrink-3", "omit",
]  # fmt: skip
"""They are listed in the order in which they are tried by default. docs/recovery.md says what each does."""
StopReason = Literal["stop", "stop-when-idle"]
UNSAVED = "unsaved"
"""In place of the key of a blob that the Record activity has yet to write."""

RefusalCause = Literal["settings", "context", "approved", "denied", "hook", "hook-error"]
"""A worker refused the settings, the `context` did not fit the tools' type, the call was already decided, or a hook
refused or failed."""


class _Item(Record):
    v: int = ITEM_VERSION
    seq: int = 0
    """Counts from 1. Only after a gap are the numbers of lost items used again."""
    at: FiniteFloat = 0
    """Seconds since the Unix epoch."""


class Opened(_Item):
    """The session began or was resumed."""

    kind: Literal["opened"] = "opened"
    task_queue: str
    settings: SettingsPatch
    cut_off: Estimate | None = None
    """The estimated cost of a request that was in flight when the last run was terminated, or of lost items."""


class Configured(_Item):
    """A worker resolved the settings. `configuration` is left out if that changed nothing."""

    kind: Literal["settings"] = "settings"
    configuration: Configuration | None = None
    host: str
    warnings: tuple[str, ...] | None = None


class Deployed(_Item):
    """The worker's tools or default prompt have changed. The session takes them up before its next turn."""

    kind: Literal["deploy"] = "deploy"


class Hooked(_Item):
    """The session has these hooks from here on."""

    kind: Literal["hooks"] = "hooks"
    hooks: tuple[HookName, ...]


class ReviewingInput(_Item):
    """Hooks are reviewing an input. Its text stays out of the log until they have let it pass."""

    kind: Literal["input-review"] = "input-review"
    id: str


class Reviewed(_Item):
    """The review of an input has ended, or the prompt has the present `instructions`."""

    kind: Literal["reviewed"] = "reviewed"
    hook: Literal["on_input", "instructions"]


class ReviewingCall(_Item):
    """Hooks are reviewing a valid call. Its `call` item follows, with operations that do this work."""

    kind: Literal["call-review"] = "call-review"
    call_id: str
    work: tuple[Work, ...]


class ReviewingOutcome(_Item):
    """An operation has ended, and the hook `after_call` must see the call's result before anyone else does."""

    kind: Literal["outcome-review"] = "outcome-review"
    call_id: str
    id: str | None = None
    """The operation. None for a result that was sent before the call began to wait for it."""
    in_background: Literal[True] | None = None
    outcome: Outcome | None = None
    blob: str = UNSAVED
    """The Record activity moves `outcome` to this blob, so no recorded item has it."""


class Arrived(_Item):
    """An input arrived that cannot join the conversation yet. Its usual item follows when it joins."""

    kind: Literal["arrived"] = "arrived"
    input: Annotated[Input, Field(discriminator="type")]


class Accepted(_Item):
    """A worker accepted the settings of an input that must still wait."""

    kind: Literal["accepted"] = "accepted"
    id: str
    after_answers: Literal[True] | None = None
    """The input waits until earlier inputs are answered, because its settings must not apply to them."""


class Received(_Item):
    """A message joined the conversation.

    In older logs, one with the delivery `queue` joins only with a `dequeued` item.
    """

    kind: Literal["input"] = "input"
    id: str
    text: str
    delivery: Delivery | None = None
    interim: Literal[True] | None = None
    images: tuple[Image, ...] | None = None
    files: tuple[StoredFile, ...] | None = None
    typed: str | None = None
    """If the message has attached texts, such as a skill or a file's content: `text` without them, for people."""


class Dequeued(_Item):
    """A queued message joined the conversation. Only messages that an earlier release queued get this item."""

    kind: Literal["dequeued"] = "dequeued"
    id: str
    text: str


class Controlled(_Item):
    """A control arrived, and took effect or was refused."""

    kind: Literal["control"] = "control"
    id: str
    control: Control
    refusal: str | None = None
    """Why the control was refused, and so had no effect."""
    cause: RefusalCause | None = None
    under_way: Literal[True] | None = None
    """The control's effect takes time, and an `answer` item follows when it is complete."""
    allow: tuple[str, ...] | None = None
    """For an approval with `always`: what the session's `allow` becomes, as by a `settings` control."""
    blob: str | None = None
    """For a descendant's result that `after_call` must see: the stored input that has its text, for the child."""

    @property
    def leaves_id_free(self) -> bool:
        """A hook could not decide, so the sender may try again. A parent does not, and needs the answer kept."""
        return self.cause == "hook-error" and not self.id.startswith(FROM_PARENT)


class Crashed(_Item):
    """The application reported a failure."""

    kind: Literal["crash"] = "crash"
    id: str
    reason: str


class Rejected(_Item):
    """An input was malformed, or its settings were refused. Its id stays free for a corrected input."""

    kind: Literal["rejected"] = "rejected"
    id: str | None = None
    reason: str
    digest: str | None = None
    """A hash of a malformed signal, by which its redelivery is known."""
    cause: RefusalCause | None = None


NoteCause = Literal[
    "heartbeat", "correction", "gap", "cut-off", "empty", "call", "repeat", "interrupt", "date", "reset", "workspace",
    "uploads", "plan", "plan-lifted",
]  # fmt: skip
PlanNote = Literal["kept", "dropped"]
"""Whether the context still has the note which says that a plan has begun, or may have lost it, as to a compaction."""


class Note(_Item):
    """A message from the harness to the model."""

    kind: Literal["note"] = "note"
    cause: NoteCause
    text: str
    date: str | None = None
    calls_made: int | None = None
    """After a gap: the number from which new calls are counted."""
    uploads: Placed | None = None
    """The model gets this with the inputs that brought the files, and does not see `text`."""


class Checking(_Item):
    """The last reply is being checked against the output schema."""

    kind: Literal["check"] = "check"


class Remedies(Record):
    """The changes made to a request so that its provider accepts it."""

    reasoning: int | None = None
    """Responses up to this seq are sent without their opaque parts, such as signed reasoning."""
    images: int | None = None
    """Images up to this seq are replaced by notes."""
    documents: int | None = None
    """The same for PDFs."""
    order: Literal[True] | None = None
    """Messages are merged and padded so that user and assistant strictly alternate."""
    unseen: tuple[int, ...] | None = None
    """The results and failed inputs between each of these seqs and the response before it are replaced by notes."""
    trial: int | None = None
    """The seq of the trial whose compaction is in effect."""


class Turn(_Item):
    """A request to the model began. It is built from the items before this one."""

    kind: Literal["turn"] = "turn"
    number: int
    compaction: CompactionCause | None = None
    model: str | None = None
    """The fallback that is asked in place of the session's model."""
    remedies: Remedies | None = None
    waits: dict[str, str] | None = None
    """What each call now waits for, if the model was last told otherwise. Empty text means that it runs again."""


class Report(Record):
    """What the context builder left out of one request."""

    compacted_through: int | None = None
    """Items up to this seq were sent as a summary."""
    omitted_through: int | None = None
    """Items up to this seq were left out, since summarizing failed."""
    truncated: tuple[int, ...] | None = None
    """The seqs of items whose middle was cut."""
    omitted_images: tuple[str, ...] | None = None


class Responded(_Item):
    """The model responded, with text or tool calls."""

    kind: Literal["response"] = "response"
    model: str
    text: str | None = None
    calls: tuple[ToolCall, ...] | None = None
    stop: Literal["length", "refusal"] | None = None
    replay: JsonValue = None
    usage: Usage | None = None
    cost: float | None = None
    """In US dollars, estimated if there is no usage. None if the price is unknown."""
    tokens: int
    """The size of request and response, reported or else estimated."""
    report: Report | None = None
    attempts: int | None = None
    """How often the request was sent, if more than once."""
    cut_off: Estimate | None = None
    """The estimated cost of the attempts that broke off, which a provider bills too."""
    digest: str | None = None
    """Of the request: see `context/digests.py`."""


class Instruction(Record):
    """An input or a skill that a compaction keeps word for word."""

    seq: int
    text: str


class Compacted(_Item):
    """The context was compacted. From here on, requests hold this item in place of the items before `keep_from`."""

    kind: Literal["compaction"] = "compaction"
    keep_from: int
    summary: str | None = None
    failure: str | None = None
    """Why the most recently dropped items have no summary."""
    instructions: tuple[Instruction, ...]
    """The dropped inputs of the current task, verbatim."""
    skills: tuple[Instruction, ...] | None = None
    """The skills that were loaded, verbatim."""
    open_calls: tuple[str, ...]
    limit: int | None = None
    """How many characters are kept of each earlier message that is not an input."""
    input_limit: int | None = None
    configuration: Configuration
    """A copy of the configuration, so that no reader need look further back than `keep_from`."""
    usage: Usage | None = None
    cost: float | None = None
    estimated_tokens: int | None = None
    """The tokens of the request and the summary, if the provider reported no usage."""
    tokens: int
    """The estimated size of what is left."""
    attempts: int | None = None
    cut_off: Estimate | None = None
    digest: str | None = None


class Trial(_Item):
    """A compaction that applies only to the turns that name it. If it proves needed, a `compaction` item follows."""

    kind: Literal["trial"] = "trial"
    compaction: Compacted


class Recovery(_Item):
    """What the session does about a provider's error."""

    kind: Literal["recovery"] = "recovery"
    action: Literal["try", "helped", "keep", "skip", "fallback"]
    """To try a remedy, to note that it helped once, to keep it, to go without a summary, or to ask another model."""
    text: str
    remedy: Remedy | None = None
    then: tuple[Remedy, ...] | None = None
    """The remedies that could be tried next."""
    named: Literal[True] | None = None
    """The provider's error message points to this remedy."""
    after_retries: Literal[True] | None = None
    """The error could have been an outage, and had been retried for all of `retry_for`."""
    model: str | None = None


class Aborted(_Item):
    """A turn ended without a response."""

    kind: Literal["aborted"] = "aborted"
    cause: Literal["error", "overflow", "interrupt"]
    message: str | None = None
    attempts: int | None = None
    turn: int | None = None
    text: str | None = None
    """What the model had written of its reply. It stays for people to read, and the model does not see it again."""
    cut_off: Estimate | None = None
    digest: str | None = None


class Translated(_Item):
    """A tool call was checked, giving an error or its operations.

    A call that is held later, or amended, gets a second.
    """

    kind: Literal["call"] = "call"
    call_id: str
    tool: str
    error: str | None = None
    operations: tuple[Operation, ...] | None = None
    held: Literal[True] | None = None
    """The operations are pending until the call is approved. Otherwise they are running."""
    arguments: str | None = None
    """The arguments that an approver put in place of the model's."""
    reason: str | None = None
    """The approver's reason for that change."""
    why_held: str | None = None
    """For a held call: the reason that the hook `before_call` gave."""
    always: tuple[str, ...] | None = None
    """For a held call: the rules that an approval with `always` would add to the session's `allow`."""
    unsandboxed: Literal[True] | None = None
    """For a held call: it would run outside the sandbox."""
    wants_diff: Literal[True] | None = None
    """For a held call: a `diff` item is to follow, with what the call would change in its file."""


class Previewed(_Item):
    """What a held call would do to its file, for its approver. The model does not see it."""

    kind: Literal["diff"] = "diff"
    call_id: str
    diff: Diff


class OperationChanged(_Item):
    """An operation was approved, was sent to another host, or ended."""

    kind: Literal["operation"] = "operation"
    call_id: str
    id: str
    state: OperationState
    host: str | None = None
    """The host of this and later operations, if it has changed.

    If this operation's claim is in the store, the workspace stays where it is, and only such operations follow.
    """
    outcome: Outcome | None = None
    """It is kept only if the call's result does not follow at once."""


class Cancelling(_Item):
    """A call is being cancelled. It stays open until its host or its subagent confirms that."""

    kind: Literal["cancelling"] = "cancelling"
    call_id: str
    reason: str | None = None
    """Why the session cancelled the call by itself. None if a person or the model asked for it."""


class Waiting(_Item):
    """An operation began to wait for a result, a timer, a person or a subagent."""

    kind: Literal["waiting"] = "waiting"
    call_id: str
    id: str
    wait: Wait


class Granted(_Item):
    """The root session allowed or refused the subagent of an `Agent` call, in this session or in a descendant."""

    kind: Literal["grant"] = "grant"
    call_id: str
    refusal: str | None = None


class Reserved(_Item):
    """Room in the tree's budget was reserved for these requests, which are named as in a bulletin."""

    kind: Literal["reserved"] = "reserved"
    call_id: str | None = None
    """The call that leads to these requests. Without it, they are all that a parent's budget allows its child."""
    requests: tuple[str, ...]


class Spawned(_Item):
    """An `Agent` call started its child session."""

    kind: Literal["child"] = "child"
    call_id: str
    session: str


class Heard(_Item):
    """A child reported to this session.

    The bulletin's verdicts and outcome are left out, as they get their own items.
    """

    kind: Literal["bulletin"] = "bulletin"
    bulletin: Bulletin


class Bound(_Item):
    """A child inherited its bounds. This comes at its start, and again whenever its parent has lost a right."""

    kind: Literal["bounds"] = "bounds"
    bounds: SettingsPatch
    tentative: SettingsPatch | None = None
    """Tighter bounds, which hold until the parent's worker has accepted or rejected the settings behind them."""
    parent: Parent | None = None
    host: str | None = None
    worker_rules: RuleLists | None = None
    workspace_rules: RuleLists | None = None
    began: float | None = None
    """These last five come with a child's first such item. A fork's also has `worker_rules`."""


class ReplyOwed(_Item):
    """An input's answer is to be sent to a workflow."""

    kind: Literal["reply-to"] = "reply-to"
    id: str
    to: ReplyTo


class Replied(_Item):
    """An input's answer was sent to a workflow. If it cannot be delivered, a second such item says why."""

    kind: Literal["reply"] = "reply"
    id: str | None = None
    to: ReplyTo
    owed: Literal[True] | None = None
    """This settles a `reply-to` item. The reply to a malformed signal does not, though it may have the same id."""
    failure: str | None = None


class Resulted(_Item):
    """The one result of a call, as the model sees it."""

    kind: Literal["result"] = "result"
    call_id: str
    tool: str
    text: str
    is_error: Literal[True] | None = None
    images: tuple[Image, ...] | None = None
    files: tuple[StoredFile, ...] | None = None
    """The files that the call hands to the user."""
    cause: ResultCause | None = None
    """What kind of error it is."""
    file: FileUse | None = None

    @property
    def instructions(self) -> tuple[InstructionFile, ...]:
        """The instruction files of subfolders that the model gets after this result."""
        return (self.file and self.file.instructions) or ()


class Backgrounded(_Item):
    """A call's command keeps running after the call's result."""

    kind: Literal["background"] = "background"
    call_id: str


class Exited(_Item):
    """A background command ended. `text` has its output since the model last looked, and how it ended."""

    kind: Literal["exit"] = "exit"
    call_id: str
    text: str
    is_error: Literal[True] | None = None


class Answered(_Item):
    """These inputs were settled. `state` says how, and `text` is the answer or the reason that there is none."""

    kind: Literal["answer"] = "answer"
    inputs: tuple[str, ...]
    state: AnswerState
    text: str
    cause: Literal["hook"] | None = None
    """A hook refused to go on, and `text` is the reason that it gave for the sender."""
    files: tuple[FileRef, ...] | None = None


class ForkPoint(Record):
    """What a fork takes over from the state that the session had at `seq`."""

    seq: int
    configuration: Configuration | None = None
    requested: SettingsPatch
    unfinished: bool
    reply: str
    tokens: int
    files: FilesRead | None = None
    unplaced: tuple[LoggedFile, ...] | None = None
    plan_note: PlanNote | None = None
    unseen: tuple[int, ...] | None = None
    """If the point is a reply: the seqs of the inputs that joined while it was written. The fork leaves them out."""
    title: str | None = None


class Forked(_Item):
    """The session was forked at an earlier point. The items between that point and this one are an abandoned branch."""

    kind: Literal["fork"] = "fork"
    point: ForkPoint
    parent: str | None = None
    """The session that this one was forked from. None for a fork in place."""
    open_calls: dict[str, str] | None = None
    """The tool of each call that had no result at the point. Their results follow."""


class Closed(_Item):
    """The session closed. A new input reopens it."""

    kind: Literal["closed"] = "closed"
    reason: StopReason


def _as_stored(data: Any) -> Any:
    if not isinstance(data, dict):
        return data
    check_version(data.get("v", ITEM_VERSION), [ITEM_VERSION], "a log item")
    return upgrade_item(data)


Item = Annotated[
    Opened
    | Configured
    | Deployed
    | Hooked
    | ReviewingInput
    | Reviewed
    | ReviewingCall
    | ReviewingOutcome
    | Arrived
    | Accepted
    | Received
    | Dequeued
    | Controlled
    | Crashed
    | Rejected
    | Note
    | Checking
    | Turn
    | Responded
    | Compacted
    | Trial
    | Recovery
    | Aborted
    | Translated
    | Previewed
    | OperationChanged
    | Cancelling
    | Waiting
    | Granted
    | Reserved
    | Spawned
    | Heard
    | Bound
    | ReplyOwed
    | Replied
    | Resulted
    | Backgrounded
    | Exited
    | Answered
    | Forked
    | Closed,
    Field(discriminator="kind"),
    BeforeValidator(_as_stored),
]


def as_typed(item: Received | Dequeued) -> str:
    """A message as people are shown it."""
    return (isinstance(item, Received) and item.typed) or item.text


def images_of(item: Item) -> tuple[Image, ...]:
    holder = item.input if isinstance(item, Arrived) else item
    if isinstance(holder, Resulted | Received | ExternalInput):
        return holder.images or ()
    return ()


def files_of(item: Item) -> tuple[StoredFile, ...]:
    holder = item.input if isinstance(item, Arrived) else item
    if isinstance(holder, Resulted | Received | ExternalInput):
        return holder.files or ()
    return ()


def blobs_of(item: Item) -> list[str]:
    """The keys of the blobs that an item refers to."""
    if isinstance(item, Note) and item.uploads and item.uploads.listing:
        return [item.uploads.listing]
    return [*(image.blob for image in images_of(item)), *(key for file in files_of(item) for key in file.chunks)]


def sent_settings(item: Item) -> SettingsPatch:
    """The settings that a sender gave, if this item records any."""
    match item:
        case Opened(settings=settings) | Forked(point=ForkPoint(requested=settings)):
            return settings
        case Controlled(control=ChangeSettings(settings=settings), refusal=None):
            return settings
        case Controlled(allow=allow) if allow:
            return {"allow": list(allow)}
        case Arrived():
            return settings_of(item.input)
    return {}


def input_id(item: Item) -> str | None:
    """The id that this item uses up, if it records an input."""
    if isinstance(item, Controlled):
        return None if item.leaves_id_free else item.id
    return item.id if isinstance(item, Received | Crashed) else None


def used_ids(items: Iterable[Item]) -> dict[str, int]:
    """The input ids that these items use up, each with the seq of the first item to do so.

    An input that was stopped before it joined the conversation is named only by its answer.
    """
    used: dict[str, int] = {}
    for item in items:
        ids = item.inputs if isinstance(item, Answered) else [input_id(item)]
        for one in ids:
            if one:
                used.setdefault(one, item.seq)
    return used
