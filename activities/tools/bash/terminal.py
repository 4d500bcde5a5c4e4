"""Turning a command's output into the text that a terminal would show, including its scrollback.

wcwidth finds the escape sequences and measures characters. A full emulator such as pyte does not fit: its grid turns
tabs into spaces, breaks long lines and pads short ones, while most output is plain text that must stay as it is. So a
row here is a plain string, and becomes a list of cells only when the cursor works on it.
"""

import codecs
import re
from dataclasses import dataclass, field

from wcwidth import wcswidth, wcwidth
from wcwidth.escape_sequences import ZERO_WIDTH_PATTERN

from .supervisor.command import TERMINAL_SIZE

_HEIGHT, _WIDTH = TERMINAL_SIZE
_FARTHEST_COLUMN = 500
"""A pipe has no right edge, so this limits how long a cursor movement can make a row."""
_TAB = 8
_COLOUR = re.compile(r"\x1b\[[0-9;:]*m")
_CONTROL = re.compile(rf"(?=[\x07\x08\x0e\x0f\r\x1b])({ZERO_WIDTH_PATTERN.pattern}|\r(?!\n)|[^\r])")
_UNFINISHED = re.compile(r"(?:\r|\x1b(?:\[[0-?]*[ -/]*|[\]P^_][^\x07\x1b\n]*\x1b?|[ -/]*))\Z")
_LONGEST_SEQUENCE = 1 << 16
_FUNCTION = re.compile(r"\x1b\[(\d{0,9})(?:;(\d{0,9}))?([@-~])")
_ALTERNATE_SCREEN = re.compile(r"\x1b\[\?(?:47|1047|1049)([hl])")
_SYNONYMS = {"\x1b7": "\x1b[s", "\x1b8": "\x1b[u", "\x1bM": "\x1b[A"}


@dataclass(slots=True)
class _Row:
    cells: list[str] = field(default_factory=list)
    """One for each column. A tab or a wide character is followed by empty strings for its other columns."""
    ending: str = "\n"
    """Empty if the row has wrapped."""
    is_redrawn: bool = False

    def add(self, text: str) -> None:
        for index, part in enumerate(text.split("\t")):
            if index:
                self.cells += ["\t", *[""] * (-(len(self.cells) + 1) % _TAB)]
            self.cells += _cells(part)

    def put(self, column: int, cells: str | list[str]) -> None:
        end = column + len(cells)
        if column < len(self.cells):
            self.is_redrawn = True
            self.split_at(column)
            self.split_at(end)
        else:
            self.cells += " " * (column - len(self.cells))
        self.cells[column:end] = cells

    def split_at(self, column: int) -> None:
        """Turn a tab or a wide character that spans this column into spaces."""
        cells, start, end = self.cells, column, column
        while end < len(cells) and not cells[end]:
            end += 1
        if end > column:
            while start and not cells[start]:
                start -= 1
            cells[start:end] = " " * (end - start)

    def text(self, cursor: int = 0) -> str:
        if not (self.is_redrawn and self.ending):
            return "".join(self.cells) + self.ending
        # Programs erase text by writing spaces. Spaces before the cursor stay, since a prompt ends with one.
        return "".join(self.cells[:cursor]) + "".join(self.cells[cursor:]).rstrip(" ") + "\n"


class Screen:
    """Takes output in pieces, which may be split anywhere. Bytes that are not UTF-8 pass through."""

    def __init__(self, *, is_terminal: bool) -> None:
        self._is_terminal = is_terminal
        self._decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        self._unfinished = ""
        self._rows: list[str | _Row] = [_Row()]
        self._y = self._x = 0
        self._saved = 0, 0
        self._main_screen: tuple[list[str | _Row], int, int] | None = None

    def feed(self, data: bytes, *, is_last: bool = False) -> None:
        text, self._unfinished = self._unfinished + self._decoder.decode(data, is_last), ""
        if unfinished := _UNFINISHED.search(text, max(len(text) - _LONGEST_SEQUENCE, 0)):
            text, self._unfinished = text[: unfinished.start()], unfinished[0]
        text = _COLOUR.sub("", text)
        if self._is_terminal:
            text = text.replace("\r\n", "\n")
        position = 0
        for control in _CONTROL.finditer(text):
            if control.start() > position:
                self._print(text[position : control.start()])
            self._apply_control(control[0])
            position = control.end()
        self._print(text[position:])

    def shown(self, last_rows: int = 0) -> bytes:
        """The text of all the rows, or of only the last `last_rows`."""
        end = len(self._rows)
        while end - 1 > self._y and not self._text(end - 1).strip():
            end -= 1
        start = max(end - last_rows, 0) if last_rows else 0
        text = "".join(
            [row if isinstance(row, str) else self._text(y) for y, row in enumerate(self._rows[start:end], start)]
        )
        is_last_row_open = end - 1 == self._y or end == len(self._rows)
        return (text.removesuffix("\n") if is_last_row_open else text).encode(errors="surrogateescape")

    def _text(self, y: int) -> str:
        row = self._rows[y]
        return row if isinstance(row, str) else row.text(self._x if y == self._y else 0)

    @property
    def _top(self) -> int:
        """The first row that has not scrolled away."""
        return max(len(self._rows) - _HEIGHT, 0)

    @property
    def _row(self) -> _Row:
        row = self._rows[self._y]
        if isinstance(row, str):
            text = row.removesuffix("\n").removesuffix("\r")
            row = self._rows[self._y] = _Row(ending=row[len(text) :])
            row.add(text)
        return row

    def _print(self, text: str) -> None:
        if "\n" not in text:
            self._write(text)
            return
        *lines, rest = text.split("\n")
        # On a terminal, the lines that the cursor can still reach have to be wrapped.
        plain_until = len(lines) - _HEIGHT * self._is_terminal
        index = 0
        while index < len(lines):
            if index < plain_until and self._y == len(self._rows) - 1 and not self._x and not self._row.cells:
                self._rows[-1:] = [*(f"{line}\n" for line in lines[index:plain_until]), _Row()]
                self._y, index = len(self._rows) - 1, plain_until
                continue
            line = lines[index]
            self._write(line.removesuffix("\r"))
            self._next_row("\r\n" if line.endswith("\r") else "\n")
            index += 1
        self._write(rest)

    def _next_row(self, ending: str) -> None:
        self._row.ending = ending
        self._y, self._x = self._y + 1, 0
        if self._y == len(self._rows):
            self._rows.append(_Row())
            if top := self._top:
                self._rows[top - 1] = self._text(top - 1)  # Cells take much more memory.

    def _write(self, text: str) -> None:
        for index, part in enumerate(text.split("\t")):
            if index and self._x == len(self._row.cells):
                self._row.add("\t")
            if index:
                self._x += _TAB - self._x % _TAB
            while part and _is_mark(part[0]) and 0 < self._x <= len(self._row.cells):
                _attach(part[0], self._row.cells, self._x)
                part = part[1:]
            cells, start = _cells(part), 0
            while self._is_terminal and len(cells) - start > (room := max(_WIDTH - self._x, 0)):
                end = start + room - (not cells[start + room])
                self._row.put(self._x, cells[start:end])
                self._next_row("")
                start = end
            if cells:
                self._row.put(self._x, cells[start:])
                self._x += len(cells) - start

    def _apply_control(self, control: str) -> None:
        if control == "\r":
            self._x = 0
        elif control == "\b":
            self._x = max(self._x - 1, 0)
        elif function := _FUNCTION.fullmatch(_SYNONYMS.get(control, control)):
            self._apply(function[3], int(function[1] or 0), int(function[2] or 0))
        elif control in ("\x1bD", "\x1bE"):
            self._next_row("\n")
        elif control == "\x1bc":
            self._erase_rows(2)
            self._move(self._top, 0)
        elif switch := _ALTERNATE_SCREEN.fullmatch(control):
            if switch[1] == "h" and not self._main_screen:
                self._main_screen = self._rows, self._y, self._x
                self._rows, self._y, self._x = [*self._rows[: self._top], _Row()], self._top, 0
            elif switch[1] == "l" and self._main_screen:
                (self._rows, self._y, self._x), self._main_screen = self._main_screen, None

    def _apply(self, function: str, first: int, second: int) -> None:
        """Apply one of the control functions of ECMA-48. Those that change no text are ignored."""
        y, x, count = self._y, self._x, first or 1
        match function:
            case "K":
                self._erase_in_row(first)
            case "A" | "F":
                self._move(y - count, x if function == "A" else 0)
            case "B" | "E":
                self._move(y + count, x if function == "B" else 0)
            case "C" | "D":
                self._move(y, x + count if function == "C" else x - count)
            case "G" | "`":
                self._move(y, count - 1)
            case "H" | "f" | "d":
                self._move(self._top + count - 1, x if function == "d" else second - 1)
            case "s":
                self._saved = y, x
            case "u":
                self._move(*self._saved)
            case "J":
                self._erase_rows(first)
            case "X":
                self._row.put(x, " " * min(count, len(self._row.cells) - x))
            case "P":
                self._row.split_at(x)
                del self._row.cells[x : x + count]
            case "@":
                self._row.split_at(x)
                self._row.cells[x:x] = " " * min(count, _WIDTH)
            case "L":
                self._rows[y:y] = ["\n"] * min(count, _HEIGHT)
            case "M":
                del self._rows[y : y + count]
                self._move(y, 0)

    def _move(self, y: int, x: int) -> None:
        # A program that writes to a pipe cannot know a height, and may redraw any number of rows.
        self._y = min(max(y, self._top * self._is_terminal), max(self._top + _HEIGHT - 1, self._y))
        self._rows += ["\n"] * (self._y + 1 - len(self._rows))
        self._x = min(max(x, 0), _WIDTH - 1 if self._is_terminal else max(_FARTHEST_COLUMN, self._x))

    def _erase_in_row(self, part: int) -> None:
        """Part 0 is from the cursor on, 1 is up to it, and 2 is all."""
        row = self._row
        if part == 1:
            row.put(0, " " * (self._x + 1))
        else:
            start = 0 if part else self._x
            row.split_at(start)
            del row.cells[start:]
            row.ending = "\n"

    def _erase_rows(self, part: int) -> None:
        """`part` is as in `_erase_in_row`. Part 3 asks to erase the scrollback, which is ignored."""
        if part in (0, 2):
            del self._rows[self._y + 1 :]
        if part in (1, 2):
            self._rows[self._top : self._y] = ["\n"] * (self._y - self._top)
        if part < 3:
            self._erase_in_row(part)


def _cells(text: str) -> str | list[str]:
    """The content of each column. If every character takes one column, that is the string itself."""
    if text.isascii() or wcswidth(text) == len(text):
        return text
    cells: list[str] = []
    for character in text:
        if cells and _is_mark(character):
            _attach(character, cells, len(cells))
        else:
            cells += [character, ""] if wcwidth(character) == 2 else [character]
    return cells


def _is_mark(character: str) -> bool:
    """Whether it shares the column of the character before it, as an accent does."""
    return not character.isascii() and wcwidth(character) == 0


def _attach(mark: str, cells: list[str], column: int) -> None:
    while column > 1 and not cells[column - 1]:
        column -= 1
    cells[column - 1] += mark
