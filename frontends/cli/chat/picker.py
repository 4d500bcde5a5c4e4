"""`chat --resume`: picking one of a workspace's sessions by its title."""

import asyncio
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent

from dawam.client.connection import Connection
from dawam.frontends.cli.render.formatting import duration
from dawam.frontends.cli.text import note, safe
from dawam.local.hosting import used_in
from dawam.session.errors import BlobError, UsageError, VersionError

_MOST_SESSIONS = 200
_READS_AT_ONCE = 8
_ROWS = 12


@dataclass
class _Sessions(Completer):
    """Offers the sessions whose title or id has every word that was typed."""

    rows: Mapping[str, tuple[str, str]]
    """The title and the age of each session."""

    def matching(self, typed: str) -> list[str]:
        words = typed.lower().split()
        return [one for one, (title, _) in self.rows.items() if all(word in f"{title} {one}".lower() for word in words)]

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterable[Completion]:
        for session in self.matching(document.text):
            title, age = self.rows[session]
            yield Completion(safe(session), -len(document.text), f"{age:>7}  {title}", safe(session))


async def pick_session(connection: Connection, workspace: Path) -> str:
    workspace = workspace.expanduser().resolve()
    sessions = _Sessions(await _rows(connection, workspace))
    if not sessions.rows:
        raise UsageError(f"no session has been run in {workspace} yet")
    keys = KeyBindings()

    @keys.add("enter")
    def pick(event: KeyPressEvent) -> None:
        # Choosing a row puts its id on the line.
        typed = event.current_buffer.text
        if found := [typed] if typed in sessions.rows else sessions.matching(typed):
            event.app.exit(result=found[0])

    @keys.add("escape", eager=True)
    @keys.add("c-c")
    @keys.add("c-d")
    def leave(event: KeyPressEvent) -> None:
        event.app.exit(result="")

    prompt: PromptSession[str] = PromptSession(
        "Type to search. Up and Down choose.\nEnter opens that, or else the first.\n> ",
        completer=sessions,
        key_bindings=keys,
        reserve_space_for_menu=_ROWS,
        erase_when_done=True,
    )
    buffer = prompt.default_buffer
    # The library opens its menu only when text is inserted.
    buffer.on_text_changed += lambda _: buffer.start_completion()
    if not (session := await prompt.prompt_async(pre_run=buffer.start_completion)):
        raise asyncio.CancelledError
    return session


async def _rows(connection: Connection, workspace: Path) -> dict[str, tuple[str, str]]:
    """The workspace's sessions, with the one that was last active first."""
    reads = asyncio.Semaphore(_READS_AT_ONCE)
    found: list[tuple[float, str, str]] = []

    async def read(session: str) -> None:
        try:
            async with reads:
                view = await connection.view(session)
        except (BlobError, VersionError) as error:
            note(f"{session} is left out: {error}")
            return
        if view.state.seq:
            found.append((view.state.at, session, view.state.title or "(no title)"))

    await asyncio.gather(*map(read, islice(dict.fromkeys(used_in(connection.config, workspace)), _MOST_SESSIONS)))
    return {one: (safe(title), duration(time.time() - at, 0)) for at, one, title in sorted(found, reverse=True)}
