"""How the terminal and an editor name the files in a session's log."""

import shlex

from dawam.session.files import FileRef, safe_name
from dawam.session.log import items as log


class ListedFile(FileRef):
    source: str
    """`user`, or the tool that handed the file back."""

    @property
    def number(self) -> str:
        """What `dawam files` takes in place of a name, which need not be unique."""
        return f"{self.seq}/{self.index}"


def files_in_item(item: log.Item) -> list[ListedFile]:
    source = item.tool if isinstance(item, log.Resulted) else "user"
    return [
        ListedFile(seq=item.seq, index=index, name=file.name, media_type=file.media_type, size=file.size, source=source)
        for index, file in enumerate(log.files_of(item))
    ]


def how_to_save(session: str, file: FileRef) -> str:
    words = ["dawam", "files", session, f"{file.seq}/{file.index}", "--save", "."]
    return f"File: {safe_name(file.name)} ({size_in_words(file.size)}). To save it: {shlex.join(words)}"


def size_in_words(size: int) -> str:
    if size < 2**10:
        return f"{size} B"
    return f"{size / 2**10:.0f} KiB" if size < 2**20 else f"{size / 2**20:.1f} MiB"
