"""Separating a leading thought from the answer, for servers that leave a model's reasoning in its text."""

import re

_TAGS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "[THINK]": "[/THINK]",
    "</think>": "",  # The chat template opened a thought, and the model closed it at once.
}
_BLOCK = "|".join(rf"{re.escape(start)}.*?(?:{re.escape(end)}|\Z)" for start, end in _TAGS.items())
_LEADING = re.compile(rf"(?:\s*(?:{_BLOCK}))+\s*", re.DOTALL)
_LONE_END = re.compile(r"""(?<![ "'(])</think>\s*""")


def split_thought(text: str, *, may_be_open: bool = False) -> tuple[str, str]:
    """Return the thought with its tags, and the answer. A thought that is never closed leaves no answer.

    `may_be_open` is for a chat template that writes the opening tag itself, so that the reply has only the closing one.
    """
    found = _LEADING.match(text)
    if not found and may_be_open:
        found = _LONE_END.search(text)
        if found and _is_quoting(text[: found.start()]):
            found = None
    end = found.end() if found else 0
    return text[:end], text[end:]


def _is_quoting(before: str) -> bool:
    """Whether a closing tag after this text is part of the answer: inside a pair of tags, code or JSON."""
    return "<think>" in before or before.count("`") % 2 == 1 or before.lstrip().startswith(("{", "[", '"'))


class LiveAnswer:
    """Filters a leading thought out of streamed text. It holds back only text that may be part of a tag."""

    def __init__(self) -> None:
        self._held = ""
        self._end = ""
        """The closing tag of the open thought, or empty if no thought is open."""
        self._has_thought = self._is_answering = False

    def feed(self, piece: str) -> str:
        if self._is_answering:
            return piece
        self._held += piece
        while self._end in self._held:
            rest = self._held[self._held.index(self._end) + len(self._end) :]
            start = next((tag for tag in _TAGS if rest.lstrip().startswith(tag)), None)
            if start is None:
                self._held, self._end = rest.lstrip() if self._has_thought else rest, ""
                self._is_answering = not any(tag.startswith(rest.lstrip()) for tag in _TAGS)
                return self._held if self._is_answering else ""
            self._held, self._end, self._has_thought = rest.lstrip().removeprefix(start), _TAGS[start], True
        self._held = self._held[-len(self._end) :]
        return ""
