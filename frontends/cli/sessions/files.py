"""`dawam files`: list the files that a session was sent and has handed back, and save them."""

import itertools
import json as json_module
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

from dawam.client.client import Client, Download
from dawam.frontends.cli.quiet import connect_quietly
from dawam.frontends.cli.render.formatting import table
from dawam.frontends.cli.text import command, note, out
from dawam.local.file_list import ListedFile, files_in_item, size_in_words
from dawam.session.errors import UsageError
from dawam.session.files import safe_name
from dawam.session.log import items as log


async def files(session: str, wanted: Sequence[str], folder: Path | None, *, json: bool) -> None:
    if json and folder:
        raise UsageError("--json cannot be used with --save")
    client = Client(await connect_quietly())
    found = _listed(await client.log(session))
    if wanted:
        # A number stays valid after a fork has left its item behind.
        everything = _listed(await client.log(session, abandoned=True))
        found = list(dict.fromkeys(_chosen(word, found, everything, session) for word in wanted))
    if not found:
        note("The session has no files.")
    elif folder:
        for file in found:
            out(str(await _save(await client.download(session, file.seq, file.index), folder)))
    elif json:
        for file in found:
            out(json_module.dumps(file.model_dump(mode="json"), ensure_ascii=False))
    else:
        rows = [(file.number, file.source, size_in_words(file.size), safe_name(file.name)) for file in found]
        out(table([("NUMBER", "FROM", "SIZE", "NAME"), *rows]))


def _listed(items: Sequence[log.Item]) -> list[ListedFile]:
    """A message that had to wait is in the log twice, and only the later item is listed."""
    joined = {item.id for item in items if isinstance(item, log.Received)}
    kept = (item for item in items if not (isinstance(item, log.Arrived) and item.input.id in joined))
    return [file for item in kept for file in files_in_item(item)]


def _chosen(word: str, current: Sequence[ListedFile], everything: Sequence[ListedFile], session: str) -> ListedFile:
    """The file with this number, or the latest one with this name."""
    matches = [one for one in everything if one.number == word] or [one for one in current if one.name == word]
    if not matches:
        raise UsageError(f"the session has no file {word!r}. To list its files: {command('files', session)}")
    return matches[-1]


async def _save(download: Download, folder: Path) -> Path:
    path, file = _create(folder, safe_name(download.name))
    try:
        with file:
            async for chunk in download.chunks:
                file.write(chunk)
    except BaseException:
        path.unlink(missing_ok=True)
        raise
    return path


def _create(folder: Path, name: str) -> tuple[Path, BinaryIO]:
    """Create a file under a free name. A model may have chosen the name, so this replaces nothing, not even a link."""
    folder.mkdir(parents=True, exist_ok=True)
    path, numbers = folder / name, itertools.count(2)
    stem, dot, suffix = name.partition(".")
    while True:
        try:
            return path, path.open("xb")
        except FileExistsError:
            path = folder / f"{stem}-{next(numbers)}{dot}{suffix}"
