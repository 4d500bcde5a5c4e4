"""The adapter for Chat Completions, which copes with servers that refuse a field or truncate a prompt.

Servers differ in which fields they know, and `chat:` can name any server. The only way to find out is from an error
that names a field. The request is then sent again at once without that field, and the worker remembers the result.
"""

import logging
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from dawam.activities.llm.base import ProviderError
from dawam.activities.llm.http import HttpAdapter
from dawam.activities.llm.wordings import OPTIONAL_FIELDS, UNKNOWN_FIELD
from dawam.session.context.messages import Reply, Request

from .requests import Chat, fields_of

_WORD = re.compile(r"[^\W_]+(?:'\w+)?")
_FEWEST_KEPT_TOKENS = 1000
"""Ollama keeps at least half of its context. So a smaller count than this is no sign of truncation."""

logger = logging.getLogger("dawam")


@dataclass(frozen=True)
class ChatAdapter:
    wire: Chat
    http: HttpAdapter
    refused: set[str]
    """The fields that this server has refused for this model. All of the worker's sessions share the set."""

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
                newly_refused = named & (fields_of(wire.body(request)) - refused) if is_unknown else set()
                if not newly_refused:
                    self.refused.difference_update(named)  # The server may now require a field that it once refused.
                    raise
                refused |= newly_refused
        if "reasoning_effort" in refused - self.refused:
            logger.warning("the server of %s takes no reasoning effort, so the model's default holds", request.model)
        self.refused.update(refused)
        if self.wire.cuts_prompts and reply.usage:
            _check_not_cut(request, reply.usage.input_tokens)
        return reply


def _check_not_cut(request: Request, read: int) -> None:
    """A word takes at least one token, so a server that read fewer tokens than words has truncated the prompt."""
    words = sum(len(_WORD.findall(text)) for text in (request.system, *(one.text for one in request.messages)))
    if _FEWEST_KEPT_TOKENS <= read < words:
        raise ProviderError(
            f"the server read only {read} tokens of a prompt of {words} words. Raise its context length, and give the "
            "same number to --context-window",
            "overflow",
        )
