"""Going without the fields of a Chat Completions request that a strict server refuses.

Servers differ in which fields they know, and `chat:` can be any of them. So the only way to learn is from a refusal
that names the field. The request is then sent again at once, and the worker remembers what passed.
"""

import logging
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from ...session.messages import Reply, Request
from .base import ProviderError
from .chat import Chat, fields_of
from .http import HttpAdapter
from .wordings import OPTIONAL_FIELDS, UNKNOWN_FIELD

logger = logging.getLogger("dawam")


@dataclass(frozen=True)
class ChatAdapter:
    wire: Chat
    http: HttpAdapter
    refused: set[str]
    """What this server has refused for this model. All of the worker's sessions share it."""

    async def complete(self, request: Request, on_text: Callable[[str], None]) -> Reply:
        refused = frozenset(self.refused)
        while True:
            wire = replace(self.wire, refused=refused)
            try:
                reply = await replace(self.http, wire=wire).complete(request, on_text)
                break
            except ProviderError as error:
                named = {name for name, pattern in OPTIONAL_FIELDS.items() if re.search(pattern, str(error))}
                is_unknown = named and error.kind != "overflow" and UNKNOWN_FIELD.fits(str(error), None, False)
                if not is_unknown or not (more := named & fields_of(wire.body(request)) - refused):
                    self.refused.difference_update(named)  # The server may have come to demand one.
                    raise
                refused |= more
        if "reasoning_effort" in refused - self.refused:
            logger.warning("the server of %s takes no reasoning effort, so the model's default holds", request.model)
        self.refused.update(refused)
        return reply
