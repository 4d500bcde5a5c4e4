"""What each remedy does to a request, and which remedies would change a refused one. `recovery.py` picks among them.

Remedies work on the items that a context builder gets and on the messages that it returns, so they serve any builder.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from dawam.session.context import sizes
from dawam.session.context.builder import Context, ContextBuilder, build_context, characters
from dawam.session.context.compaction import SHARES, plan_compaction
from dawam.session.context.conversation import read_conversation
from dawam.session.context.messages import AssistantMessage, Image, Message, ToolMessage, UserMessage
from dawam.session.files import PDF, StoredFile, documents_among
from dawam.session.inputs.inbox import Delivery
from dawam.session.log import items as log
from dawam.session.log.items import Item, Remedies, Remedy

_ACKNOWLEDGED = "Noted."
_REFUSED_RESULT = (
    "[The call ended, but the provider refuses requests that hold its result. Do not fetch the same text again.]"
)
_REFUSED_INPUT = "[A message is left out here, since the provider refuses requests that hold it.]"
_WORTHWHILE = 0.9
"""A shrinking remedy is tried only if it leaves less than this share of the size before it."""


def request_for(window: Sequence[Item], build: ContextBuilder = build_context) -> Context:
    """The content of the request of the turn that ends this window."""
    context = build(remedied(window))
    return replace(context, messages=plain_order(context.messages)) if _remedies(window).order else context


def remedied(window: Sequence[Item], *, with_trial: bool = True) -> Sequence[Item]:
    """The items, changed by the remedies that their last turn names."""
    remedies = _remedies(window)
    if remedies == Remedies():
        return window
    keep_from = 0
    images_through = remedies.images or 0
    is_refused = False  # True while going back from a try of `unseen` to the response before it.
    settled: set[str] = set()
    left_out: set[int] = set()
    items: list[Item] = []
    for item in reversed(window):
        match item:
            case log.Trial(compaction=compaction) if item.seq == remedies.trial and with_trial:
                item, keep_from = compaction.model_copy(update={"seq": item.seq}), compaction.keep_from
            case log.Recovery() if item.seq in (remedies.unseen or ()):
                is_refused = True
            case log.Answered() if is_refused:
                settled.update(item.inputs)
            case log.Received() | log.Dequeued() if is_refused and item.id in settled:
                item = log.Received(seq=item.seq, at=item.at, id=item.id, text=_REFUSED_INPUT, delivery=_delivery(item))
                left_out.add(item.seq)
            case log.Responded():
                is_refused = False
                if item.seq <= (remedies.reasoning or 0):
                    item = item.model_copy(update={"replay": None})
            case log.Exited() if is_refused:
                item = item.model_copy(update={"text": _REFUSED_RESULT})
            case log.Resulted() if is_refused:
                item = item.model_copy(update={"text": _REFUSED_RESULT, "images": None, "file": None})
            case log.Resulted(images=images) | log.Received(images=images) if images and item.seq <= images_through:
                item = item.model_copy(update={"text": _with_refusal(item.text, images), "images": None})
        if isinstance(item, log.Received) and item.seq <= (remedies.documents or 0):
            item = _without_documents(item)
        if item.seq >= keep_from:
            items.append(item)
    return [_without_uploads(item, left_out) for item in reversed(items)]


def _with_refusal(text: str, refused: Sequence[Image | StoredFile]) -> str:
    return f"{text}\n[Not shown, since the model's provider refuses it: {_names(refused)}]"


def _without_documents(item: log.Received) -> log.Received:
    if not (documents := documents_among(item.files or ())):
        return item
    others = tuple(file for file in item.files or () if file.media_type != PDF)
    return item.model_copy(update={"text": _with_refusal(item.text, documents), "files": others})


def _without_uploads(item: Item, left_out: set[int]) -> Item:
    """The text of a file goes with its input."""
    if not (left_out and isinstance(item, log.Note) and item.uploads):
        return item
    texts = {seq: text for seq, text in item.uploads.texts.items() if seq not in left_out}
    return item.model_copy(update={"uploads": item.uploads.model_copy(update={"texts": texts})})


def plain_order(messages: Sequence[Message]) -> list[Message]:
    """Make user and assistant alternate, and let only the assistant or another result follow a tool's result.

    Some protocols can carry a result's images only in a user message, so those images are moved to one.
    """
    plain: list[Message] = []
    moved: list[Image] = []

    def add_user(message: UserMessage) -> None:
        if plain and isinstance(last := plain[-1], UserMessage):
            images, documents = (*last.images, *message.images), (*last.documents, *message.documents)
            plain[-1] = UserMessage(f"{last.text}\n\n{message.text}", images, documents)
            return
        if plain and _is_result(plain[-1]):
            plain.append(AssistantMessage(_ACKNOWLEDGED))
        plain.append(message)

    for index, message in enumerate(messages):
        match message:
            case UserMessage():
                add_user(message)
            case AssistantMessage():
                plain.append(message)
            case ToolMessage():
                plain.append(replace(message, images=()) if message.images else message)
                moved += message.images
                if moved and not any(map(_is_result, messages[index + 1 : index + 2])):
                    add_user(UserMessage(f"[From the results above: {_names(moved)}]", tuple(moved)))
                    moved = []
    return plain


def useful_remedies(window: Sequence[Item], refused: Context) -> tuple[Remedy, ...]:
    """The remedies that would change the request that was refused."""
    messages, whole = refused.messages, remedied(window, with_trial=False)
    last_reply = max((item.seq for item in whole if isinstance(item, log.Responded)), default=0)
    unseen = [item for item in whole if item.seq > last_reply]
    settled = {input_id for item in unseen if isinstance(item, log.Answered) for input_id in item.inputs}
    changes: dict[Remedy, bool] = {
        "reasoning": any(isinstance(one, AssistantMessage) and one.replay is not None for one in messages),
        "documents": any(isinstance(one, UserMessage) and one.documents for one in messages),
        "images": any(not isinstance(one, AssistantMessage) and one.images for one in messages),
        "order": plain_order(messages) != list(messages),
        "unseen": any(
            isinstance(item, log.Resulted | log.Exited)
            or (isinstance(item, log.Received | log.Dequeued) and item.id in settled)
            for item in unseen
        ),
    }
    tokens = refused.characters // sizes.CHARACTERS_PER_TOKEN
    refused_size, milder = sum(map(characters, messages)), math.inf
    for remedy in SHARES:
        plan = plan_compaction(whole, "overflow", tokens, (), remedy)
        # A provider may refuse the request for a summary as well, so a smaller one counts as a change.
        left = plan.left
        size = left + (plan.request.characters if plan.request else 0)
        changes[remedy] = left < refused_size * _WORTHWHILE and size < milder * _WORTHWHILE
        if changes[remedy]:
            milder = size
    conversation = read_conversation(whole)
    has_older = any(not entry.is_input or entry.seq < conversation.settled_through for entry in conversation.entries)
    changes["omit"] = has_older or conversation.compaction is not None
    return tuple(remedy for remedy, is_useful in changes.items() if is_useful)


def _remedies(window: Sequence[Item]) -> Remedies:
    turn = window[-1]
    assert isinstance(turn, log.Turn)
    return turn.remedies or Remedies()


def _delivery(item: log.Received | log.Dequeued) -> Delivery | None:
    return item.delivery if isinstance(item, log.Received) else None


def _is_result(message: Message) -> bool:
    return isinstance(message, ToolMessage)


def _names(shown: Sequence[Image | StoredFile]) -> str:
    return ", ".join(one.name for one in shown)
