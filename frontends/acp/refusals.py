"""Whether a prompt that the model refused can be dropped.

The stop reason `refusal` promises an editor that the model will see neither the prompt nor what followed it again. A
fork keeps that promise. But the model must not forget what its calls have done, or lose another person's message. If a
fork would do either, the prompt stays, and its stop reason is the usual `end_turn`.
"""

from collections.abc import Sequence

from dawam.session.inputs import inbox
from dawam.session.log import items as log
from dawam.session.state import State
from dawam.translators.tools.builtin import READING_TOOLS


def point_before(items: Sequence[log.Item], input_id: str) -> int | None:
    """The seq at which a fork drops only this input and its turns, or None. `items` must be the whole log."""
    start = next((index for index, item in enumerate(items) if _input_of(item) == input_id), None)
    if start is None:
        return None
    before = State.of(items[:start])
    if before.inputs.unanswered or before.inputs.queued or before.calls.open:
        return None
    if any(_must_stay(one, input_id) for one in items[start:]):
        return None
    return before.seq


def _input_of(item: log.Item) -> str | None:
    match item:
        case log.Arrived(input=inbox.ExternalInput(id=input_id)) | log.Received(id=input_id):
            return input_id
    return None


def _must_stay(item: log.Item, input_id: str) -> bool:
    match item:
        case log.Translated(error=None):
            return item.tool not in READING_TOOLS
        case log.Exited() | log.Crashed() | log.Forked():
            return True
    return _input_of(item) not in (None, input_id)
