"""Which id a call has on the wire.

The log knows a call only by our id, since providers repeat and omit theirs. But a signature may name the provider's
id, and some models stop making calls when their ids look foreign, so that id is kept in `replay` and sent back. Text
still uses ours: a call's placeholder gives it, and so the model knows it for a late result or for `Cancel`.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from dawam.session.context.messages import AssistantMessage, Message, ToolMessage
from dawam.session.text import clean

_LIKE_OURS = re.compile(r"call\d{5,}")
"""A model may imitate our ids, and a later call of ours could then have the same one."""


def storable_id(value: Any) -> str:
    """A reply's `replay` is dropped whole if it cannot be stored, and an odd id must not cause that."""
    return clean(str(value or ""))


def with_provider_ids(messages: Sequence[Message], valid: str, ids_in: Callable[[Any], list[str]]) -> Iterator[Message]:
    """The messages, with each call and its result under the provider's id if that fits `valid` and is still free.

    The first call keeps an id that is repeated, so a new message never changes those before it.
    """
    taken: set[str] = set()
    renamed: dict[str, str] = {}
    for message in messages:
        if isinstance(message, AssistantMessage) and message.replay:
            theirs = ids_in(message.replay)
            if len(theirs) == len(message.calls):
                for call, call_id in zip(message.calls, theirs, strict=True):
                    if re.fullmatch(valid, call_id) and call_id not in taken and not _LIKE_OURS.fullmatch(call_id):
                        taken.add(call_id)
                        renamed[call.id] = call_id
                calls = [call.model_copy(update={"id": renamed.get(call.id, call.id)}) for call in message.calls]
                message = replace(message, calls=calls)
        elif isinstance(message, ToolMessage) and message.call_id in renamed:
            message = replace(message, call_id=renamed[message.call_id])
        yield message
