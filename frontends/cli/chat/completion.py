"""Completion in `chat`: of a command at the start of a line, and of a path after an @."""

import os
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from cachetools.func import ttl_cache
from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document

from dawam.frontends.cli.text import safe
from dawam.local.named_files import NamedFiles

from .attachments import mention_of

_BEGUN_MENTION = re.compile(r'(?<![^\s(])@(?:"(?P<quoted>[^"\n]*)|(?P<bare>[^\s"]*))\Z')
_BEGUN_COMMAND = re.compile(r"/[^\s/]*")
_UNWRITABLE = re.compile('["\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]')
"""A quote would end a mention. The others would steer the terminal, reorder a row, or are not text."""
_SEARCHED_PATHS = 20_000
_OFFERED = 50
_GENERATED_FOLDERS = ("node_modules", "__pycache__", "venv")


def fuzzy(query: str, paths: Iterable[str]) -> list[str]:
    """The paths that have the query's characters in order, in any case. The closest matches come first."""
    query = query.lower()
    # Each step skips to the next wanted character and never goes back, so that no name makes this slow.
    in_order = re.compile("".join(f"[^{re.escape(one)}]*+{re.escape(one)}" for one in query))

    def rank(path: str) -> tuple[bool, bool, bool, bool, int, int, str]:
        whole = path.lower().rstrip("/")
        name = whole.rpartition("/")[2]
        closeness = (not name.startswith(query), query not in name, query not in whole, not in_order.match(name))
        return *closeness, whole.count("/"), len(whole), whole

    return sorted((path for path in paths if in_order.match(path.lower())), key=rank)


@dataclass
class ChatCompleter(Completer):
    commands: Mapping[str, str]
    """What each command does."""
    files: NamedFiles

    def applies_to(self, document: Document) -> bool:
        return bool(_BEGUN_COMMAND.fullmatch(document.text) or _BEGUN_MENTION.search(document.text_before_cursor))

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterable[Completion]:
        if begun := _BEGUN_MENTION.search(document.text_before_cursor):
            for path in self._paths(begun["quoted"] or begun["bare"] or "")[:_OFFERED]:
                yield Completion(mention_of(path), -len(begun[0]), display=path)
        elif _BEGUN_COMMAND.fullmatch(typed := document.text):
            for name, does in self.commands.items():
                if name.startswith(typed) and name.isprintable():
                    yield Completion(name, -len(typed), display_meta=safe(does))

    def _paths(self, typed: str) -> list[str]:
        """If a folder has been typed, such as `src/` or `~/`, search there. Otherwise search the whole workspace."""
        before, slash, query = typed.rpartition("/")
        prefix = before + slash
        if not os.path.isdir(self.files.path(prefix)):  # noqa: PTH112
            prefix, query = "", typed
        paths = _paths_under(self.files.path(prefix))
        shown = paths if query.startswith(".") else (path for path in paths if "/." not in f"/{path}")
        return [prefix + path for path in fuzzy(query, shown)]


@ttl_cache(maxsize=8, ttl=5)
def _paths_under(folder: Path) -> list[str]:
    return list(islice(_walk(folder), _SEARCHED_PATHS))


def _walk(top: Path) -> Iterator[str]:
    """Breadth first, so that a huge tree loses only its deepest paths. A folder's path ends in a slash."""
    unread = deque([""])
    while unread:
        folder = unread.popleft()
        _, folders, files = next(os.walk(top / folder), ("", list[str](), list[str]()))
        paths = [*(f"{folder}{name}/" for name in folders), *(folder + name for name in files)]
        yield from (path for path in paths if not _UNWRITABLE.search(path))
        for name in folders:
            is_link = os.path.islink(top / folder / name)  # noqa: PTH114 Path's own method can raise.
            if not (name.startswith(".") or name in _GENERATED_FOLDERS or is_link):
                unread.append(f"{folder}{name}/")
