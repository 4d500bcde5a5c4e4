"""The files that go with a message in `chat`: those that it names as `@PATH`, and those that `/attach` has added."""

import os
import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from dawam.frontends.cli.text import Line
from dawam.local.named_files import Attachment, NamedFiles
from dawam.session.text import one_line

_MENTION = re.compile(r'(?<![^\s(])@(?:"(?P<quoted>[^"\n]+)"|(?P<bare>\S+))')
_PUNCTUATION = ".,;:!?)'\"`"


def mention_of(path: str) -> str:
    """How to write a path in a message. A folder's quote stays open, so that the rest of a path can follow."""
    if not any(map(str.isspace, path)):
        return f"@{path}"
    return f'@"{path}' if path.endswith("/") else f'@"{path}"'


class Attachments:
    def __init__(self, files: NamedFiles, added: Sequence[Path]) -> None:
        self._files = files
        self.added = list(added)

    def add(self, typed: str) -> None:
        """Take one path as it was typed, or else several as a shell quotes them, which a drop on a terminal gives."""
        paths = [self._path(typed)]
        if not os.path.lexists(paths[0]):
            with suppress(ValueError):
                paths = [self._path(word) for word in shlex.split(typed)]
        self._files.check([*self.added, *paths])
        self.added += paths

    def drop(self) -> None:
        self.added = []

    def put_back(self, added: Sequence[Path]) -> None:
        self.added[:0] = added

    def take(self, message: str, *, outside: bool = True) -> list[Attachment]:
        """What goes with this message. Without `outside`, a name of a file outside the workspace is only text.

        If a file cannot be sent, this raises UsageError and keeps the added ones.
        """
        files = self._files
        named = {name: path for name, path in self._named_in(message).items() if outside or files.is_in_workspace(path)}
        files.check([*named.values(), *self.added])
        attachments = [*map(files.attachment, named), *self.added]
        self.drop()
        return attachments

    def rows(self, message: str) -> list[Line]:
        """What would go with the message that is being typed."""
        names = [*self._named_in(message), *(path.name for path in self.added)]
        return [Line(f"+ {one_line(name)} goes with your next message", "dim") for name in names]

    def _named_in(self, message: str) -> dict[str, Path]:
        """A word such as `@ann` or `@dataclass` names no file, and is only text. So is a folder."""
        named = {}
        for mention in _MENTION.finditer(message):
            written = mention["quoted"] or mention["bare"]
            for name in (written, written.rstrip(_PUNCTUATION)):
                if os.path.isfile(path := self._files.path(name)):  # noqa: PTH113
                    named[name] = path
                    break
        return named

    def _path(self, word: str) -> Path:
        """Tab completes a path after an @."""
        return self._files.path(word.removeprefix("@"))
