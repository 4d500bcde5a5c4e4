"""What a command has printed, as a terminal would show it, read from the files that its supervisor keeps."""

import asyncio
import time
from pathlib import Path

from dawam.activities.operations.claim import output_path
from dawam.session.text import clean
from dawam.store.blobs.disk import read_if_present, write_atomically

from .supervisor.output import HEAD_BYTES, TAIL_BYTES
from .terminal import Screen

SHOWN_BYTES = 30_000
_POLL_SECONDS = 0.05
_QUIET_SECONDS = 0.25
_LATEST_LINES = 5
_LATEST_BYTES = 2000
_FOLLOWED_BYTES = 2**20
_CONTEXT_BYTES = 2**16
"""How much old output is read again, since new output may redraw it."""
_LONGEST_LINE = 1000


class OutputBuffer:
    """Positions count all the bytes that were printed, whether or not they were kept."""

    def __init__(self, folder: Path, operation_id: str) -> None:
        self._output = output_path(folder, operation_id)
        self._latest, self._seen, self._report, self._tty = (
            folder / f"{operation_id}.{kind}" for kind in ("latest", "seen", "report", "tty")
        )
        self._followed: tuple[Screen, int, int] | None = None
        """A screen, and the positions between which it has been given the output."""

    @property
    def has_ended(self) -> bool:
        return self._report.exists()

    @property
    def size(self) -> int:
        return self._last(0)[0]

    def whole(self, total: int, path: Path) -> str:
        """All of an ended command's output, or else its head and tail. The model knows its file as `path`."""
        try:
            data = self._output.read_bytes()
        except FileNotFoundError:
            return f"[{total} bytes of output were deleted]" if total else ""
        parts = [data]
        if total > HEAD_BYTES + TAIL_BYTES:
            parts = [data[:HEAD_BYTES], data[HEAD_BYTES:][-TAIL_BYTES:]]
        shown = [self._show(part) for part in parts]
        dropped = max(total - sum(map(len, parts)), 0)
        text = _excerpt(shown, dropped, SHOWN_BYTES, path)
        if len(text.encode()) > SHOWN_BYTES * 1.1:  # An invalid byte takes three once it is replaced.
            text = _excerpt(shown, dropped, SHOWN_BYTES // 3, path)
        return text

    def unseen(self) -> tuple[int, str]:
        """The size, and the end of what the model has not been shown. A line that was redrawn is shown again."""
        seen = int(read_if_present(self._seen) or 0)
        size, data = self._last(HEAD_BYTES, max(seen - _CONTEXT_BYTES, 0))
        start = size - len(data)
        old = max(seen - start, 0)
        screen = self._screen()
        screen.feed(data[:old])
        before = screen.shown()
        screen.feed(data[old:], is_last=self.has_ended)
        new = _since(before, screen.shown())
        text = _tail(new, SHOWN_BYTES)
        omitted = max(start - seen, 0) + len(new) - len(text)
        return size, (f"[{omitted} earlier bytes omitted]\n" if omitted else "") + _text(text)

    async def look(self) -> str | None:
        """What the model has not been shown, and from now on has.

        None if the command has ended: its last output belongs with the exit code.
        """
        size, text = await asyncio.to_thread(self.unseen)
        if self.has_ended:
            return None
        write_atomically(self._seen, b"%d" % size)
        return text

    def latest_lines(self) -> str:
        shown = _tail(self._follow().shown(last_rows=100).rstrip(), _LATEST_BYTES)
        return "\n".join(line.rstrip() for line in _text(shown).split("\n")[-_LATEST_LINES:])

    async def shows(self, text: str, seconds: float) -> bool:
        """Wait for a text to be shown, and say whether it was in time."""
        wanted, deadline, searched = self._show(text.encode()).replace(b"\r\n", b"\n"), time.monotonic() + seconds, 0
        while time.monotonic() < deadline:
            if searched != (searched := self.size):
                shown = await asyncio.to_thread(lambda: self._follow().shown())
                if wanted in shown.replace(b"\r\n", b"\n"):
                    return True
            await asyncio.sleep(_POLL_SECONDS)
        return False

    async def pauses(self, seconds: float) -> None:
        """Wait until the command has been quiet for a moment."""
        deadline, size = time.monotonic() + seconds, None
        while size != (size := self.size) and time.monotonic() < deadline and not self.has_ended:  # noqa: ASYNC110
            await asyncio.sleep(_QUIET_SECONDS)

    def _screen(self) -> Screen:
        return Screen(is_terminal=self._tty.exists())

    def _show(self, data: bytes) -> bytes:
        screen = self._screen()
        screen.feed(data, is_last=True)
        return screen.shown()

    def _follow(self) -> Screen:
        """A screen with the recent output. It is given only what is new, until that has a gap or grows too large."""
        if self._followed:
            screen, start, end = self._followed
            size, data = self._last(_FOLLOWED_BYTES, end)
        if not self._followed or size - len(data) != end or size - start > 2 * _FOLLOWED_BYTES or not end:
            size, data = self._last(_FOLLOWED_BYTES)
            screen, start = self._screen(), size - len(data)
        screen.feed(data)
        self._followed = screen, start, size
        return screen

    def _last(self, most: int, start: int = 0) -> tuple[int, bytes]:
        """The size, and the last bytes from a position on."""
        if latest := read_if_present(self._latest):
            count, _, data = latest.partition(b"\n")
            size = int(count)
            data = data[max(len(data) - min(most, size - start), 0) :]
        else:
            try:
                with self._output.open("rb") as file:
                    size = file.seek(0, 2)
                    data = file.read(size - file.seek(min(max(size - most, start), size)))
            except FileNotFoundError:
                return start, b""
        return size, _from_next_line(data) if len(data) < size - start else data


def _since(before: bytes, after: bytes) -> bytes:
    """What was added, or else everything from the first line that has changed."""
    if after.startswith(before):
        return after[len(before) :]
    position = 0
    for line in before.splitlines(keepends=True):
        if not after.startswith(line, position):
            break
        position += len(line)
    return after[position:]


def _excerpt(parts: list[bytes], dropped: int, limit: int, path: Path) -> str:
    """The output's head and tail. There are two parts if the supervisor has dropped what was between them."""
    size = sum(map(len, parts))
    if len(parts) == 1 and size <= limit:
        return _text(parts[0])
    head, tail = _head(parts[0], limit // 2), _tail(parts[-1], limit // 2)
    total = size + dropped
    kept = "More of its start and end is" if dropped else "All of it is"
    note = f"[{total - len(head) - len(tail)} of {total} bytes omitted. {kept} in {path}]"
    return "\n".join([_text(head).removesuffix("\n"), clean(note), _text(tail)])


def _head(data: bytes, most: int) -> bytes:
    head = data[:most]
    return head[: head.rfind(b"\n", -_LONGEST_LINE) + 1 or None] if len(data) > most else data


def _tail(data: bytes, most: int) -> bytes:
    return _from_next_line(data[-most:]) if len(data) > most else data


def _from_next_line(data: bytes) -> bytes:
    """Cuts are made between lines where those are short: half of a credential would escape redaction."""
    return data[data.find(b"\n", 0, _LONGEST_LINE) + 1 :]


def _text(data: bytes) -> str:
    return clean(data.decode(errors="replace"))
