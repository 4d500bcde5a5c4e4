"""What Tab completes in `chat`: a command, or a path after an @."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter, WordCompleter
from prompt_toolkit.document import Document


@dataclass
class ChatCompleter(Completer):
    commands: list[str]
    folder: Path

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterable[Completion]:
        word = document.get_word_before_cursor(WORD=True)
        if word.startswith("@"):
            paths = PathCompleter(get_paths=lambda: [str(self.folder)], expanduser=True)
            for one in paths.get_completions(Document(word[1:]), complete_event):
                is_hidden = one.display_text.startswith(".") and not word.rpartition("/")[2].lstrip("@")
                if one.display_text.isprintable() and not is_hidden:
                    yield Completion(one.text + "/" * one.display_text.endswith("/"), display=one.display)
        elif document.text.startswith("/"):
            yield from WordCompleter(self.commands, sentence=True).get_completions(document, complete_event)
