"""Long pastes in `chat`. The prompt shows a short marker in place of each.

A line is read for commands and for `@PATH` while it has the markers. So nothing that a paste hides can run or attach.
"""

import re

_MARKER = re.compile(r"\[Paste \d+: [\d,]+ \w+\]")
_MOST_LINES = 5
_MOST_CHARACTERS = 800


class Pastes:
    def __init__(self) -> None:
        self._texts: dict[str, str] = {}
        """By marker. They are kept after they are sent, since the Up key brings a line back with its markers."""

    def fold(self, pasted: str) -> str:
        """What to insert into the prompt for a paste."""
        text = pasted.replace("\r\n", "\n").replace("\r", "\n")
        lines = text.rstrip("\n").count("\n") + 1
        if lines <= _MOST_LINES and len(text) <= _MOST_CHARACTERS:
            return text
        size = f"{lines:,} lines" if lines > 1 else f"{len(text):,} characters"
        marker = f"[Paste {len(self._texts) + 1}: {size}]"
        self._texts[marker] = text
        return marker

    def unfold(self, line: str) -> str:
        return _MARKER.sub(lambda marker: self._texts.get(marker[0], marker[0]), line)

    def are_whole(self, line: str) -> bool:
        """False if an edit has left a piece of a marker, which would be sent in place of its paste."""
        rest = _MARKER.sub(lambda marker: "" if marker[0] in self._texts else marker[0], line)
        return not any(half in rest for marker in self._texts for half in marker.split(":"))

    def marker_at_end(self, text: str) -> str:
        """The marker that the text ends with, or an empty string."""
        return next((marker for marker in self._texts if text.endswith(marker)), "")
