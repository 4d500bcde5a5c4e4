"""Reading a command's output from its supervisor's files, as a terminal would show it."""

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
_RECENT_BYTES = 2**20
_CONTEXT_BYTES = 2**16
"""How much old output is read again, since new output may redraw it."""
_LONGEST_LINE = 1000


class OutputBuffer:
    """One command's output, and how much of it the model has seen.

    Sizes and positions count every byte that was printed, including those that the supervisor did not keep.
    """

    def __init__(self, folder: Path, operation_id: str) -> None:
        self._output = output_path(folder, operation_id)
        self._latest, self._seen, self._report, self._tty = (
            folder / f"{operation_id}.{kind}" for kind in ("latest", "seen", "report", "tty")
        )
        self._recent: tuple[Screen, int, int] | None = None
        """A screen with the recent output, and the positions at which that output starts and ends."""

    @property
    def has_ended(self) -> bool:
        return self._report.exists()

    @property
    def size(self) -> int:
        return self._last(0)[0]

    def whole(self, total: int, path: Path) -> str:
        """The output of a command that has ended. If it is long, its head and tail, with a note that names `path`."""
        try:
            data = self._output.read_bytes()
        except FileNotFoundError:
            return f"[{total} bytes of output were deleted]" if total else ""
        parts = [data]
        if total > HEAD_BYTES + TAIL_BYTES:
            parts = [data[:HEAD_BYTES], data[HEAD_BYTES:][-TAIL_BYTES:]]
        shown = [self._render(part) for part in parts]
        dropped = max(total - sum(map(len, parts)), 0)
        text = _excerpt(shown, dropped, SHOWN_BYTES, path)
        if len(text.encode()) > SHOWN_BYTES * 1.1:  # An invalid byte takes three once it is replaced.
            text = _excerpt(shown, dropped, SHOWN_BYTES // 3, path)
        return text

    def unseen(self) -> tuple[int, str]:
        """The output's size, and the end of what the model has not seen. A line that was redrawn counts as unseen."""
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

    async def take_unseen(self) -> str | None:
        """Return the output that the model has not seen, and mark it as seen.

        Returns None if the command has ended, since its last output is reported with the exit code.
        """
        size, text = await asyncio.to_thread(self.unseen)
        if self.has_ended:
            return None
        write_atomically(self._seen, b"%d" % size)
        return text

    def latest_lines(self) -> str:
        shown = _tail(self._recent_screen().shown(last_rows=100).rstrip(), _LATEST_BYTES)
        return "\n".join(line.rstrip() for line in _text(shown).split("\n")[-_LATEST_LINES:])

    async def wait_for_text(self, text: str, seconds: float) -> bool:
        """Wait up to `seconds` for the text to appear in the output. Returns whether it did."""
        wanted = self._render(text.encode()).replace(b"\r\n", b"\n")
        deadline = time.monotonic() + seconds
        searched = 0
        while time.monotonic() < deadline:
            if (size := self.size) != searched:
                searched = size
                shown = await asyncio.to_thread(lambda: self._recent_screen().shown())
                if wanted in shown.replace(b"\r\n", b"\n"):
                    return True
            await asyncio.sleep(_POLL_SECONDS)
        return False

    async def wait_until_quiet(self, seconds: float) -> None:
        """Wait up to `seconds` for the command to stop printing for a moment."""
        deadline = time.monotonic() + seconds
        last_size = None
        while (size := self.size) != last_size and time.monotonic() < deadline and not self.has_ended:
            last_size = size
            await asyncio.sleep(_QUIET_SECONDS)

    def _screen(self) -> Screen:
        return Screen(is_terminal=self._tty.exists())

    def _render(self, data: bytes) -> bytes:
        screen = self._screen()
        screen.feed(data, is_last=True)
        return screen.shown()

    def _recent_screen(self) -> Screen:
        """A screen with the recent output. It is reused until it would have a gap or grow too large."""
        can_continue = False
        if self._recent:
            screen, start, end = self._recent
            size, data = self._last(_RECENT_BYTES, end)
            can_continue = end > 0 and size - len(data) == end and size - start <= 2 * _RECENT_BYTES
        if not can_continue:
            size, data = self._last(_RECENT_BYTES)
            screen, start = self._screen(), size - len(data)
        screen.feed(data)
        self._recent = screen, start, size
        return screen

    def _last(self, max_bytes: int, start: int = 0) -> tuple[int, bytes]:
        """The output's size, and up to `max_bytes` from its end, but nothing before the position `start`."""
        if latest := read_if_present(self._latest):
            count, _, data = latest.partition(b"\n")
            size = int(count)
            data = data[max(len(data) - min(max_bytes, size - start), 0) :]
        else:
            try:
                with self._output.open("rb") as file:
                    size = file.seek(0, 2)
                    data = file.read(size - file.seek(min(max(size - max_bytes, start), size)))
            except FileNotFoundError:
                return start, b""
        return size, _from_next_line(data) if len(data) < size - start else data


def _since(before: bytes, after: bytes) -> bytes:
    """The text that was appended. If earlier lines were redrawn, everything from the first of those."""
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


def _head(data: bytes, max_bytes: int) -> bytes:
    if len(data) <= max_bytes:
        return data
    head = data[:max_bytes]
    line_end = head.rfind(b"\n", -_LONGEST_LINE)
    return head if line_end < 0 else head[: line_end + 1]


def _tail(data: bytes, max_bytes: int) -> bytes:
    return _from_next_line(data[-max_bytes:]) if len(data) > max_bytes else data


def _from_next_line(data: bytes) -> bytes:
    """Drop a partial first line, unless it is very long. Half of a credential would escape redaction."""
    return data[data.find(b"\n", 0, _LONGEST_LINE) + 1 :]


def _text(data: bytes) -> str:
    return clean(data.decode(errors="replace"))
