"""Choosing the id under which a tool call and its result are sent back to the provider.

The log knows a call only by Dawam's id, since providers repeat and omit theirs. But signed reasoning may refer to the
provider's id, and some models stop making calls when the ids look foreign. So the provider's id is kept in the reply's
`replay` field and sent back where possible. Text for the model still uses Dawam's id. The model learns that id from the
call's placeholder result, and needs it to match a late result or to use `Cancel`.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from dawam.session.context.messages import AssistantMessage, Message, ToolMessage
from dawam.session.text import clean

_LIKE_OURS = re.compile(r"call\d{5,}")
"""A model may imitate Dawam's ids, and its id could then collide with that of a later call."""


def storable_id(value: Any) -> str:
    """Clean a provider's id. One invalid character would otherwise cause the reply's whole `replay` to be dropped."""
    return clean(str(value or ""))


def with_provider_ids(messages: Sequence[Message], valid: str, ids_in: Callable[[Any], list[str]]) -> Iterator[Message]:
    """Give each call and its result the provider's id, if that matches the pattern `valid` and is still unused.

    If an id is repeated, the first call keeps it, so that a new message never changes an earlier one.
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
