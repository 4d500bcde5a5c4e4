"""How much of a call's result a person is shown as it comes: the end of its output, or the diff of an edit."""

from collections.abc import Callable

from dawam.session.text import one_line

from .line import Line

_LAST_LINES = 6
_DIFF_LINES = 40
_DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan"}


def result_lines(head: Line, tool: str, text: str, is_error: bool, where: str | None) -> list[Line]:
    """`head` gets the gist. `where` says how to see what is left out."""
    rows = text.replace("\r\n", "\n").rstrip().split("\n")
    gist, style, most = "", _dim, _LAST_LINES
    if tool in ("Edit", "Write") and not is_error:
        gist, style, most = rows.pop(0), diff_style, _DIFF_LINES
    elif tool in ("Read", "SkillUse") and not is_error and len(rows) > 1:
        gist, rows = f"{len(rows)} lines", []
    elif len(rows) == 1 or (len(rows) == 2 and tool == "Bash" and len(rows[0]) < 40):
        gist, rows = " ".join(rows), []
    elif tool == "Bash":
        gist = rows.pop()
    shown = _indented(rows[:most] if style is diff_style else rows[-most:], style)
    if len(rows) > most:
        more = Line(f"    … {len(rows) - most} more lines{f': {where}' if where else ''}", "dim", clipped=True)
        shown.insert(len(shown) if style is diff_style else 0, more)
    return [Line(f"{head.text}: {one_line(gist, 300)}" if gist else head.text, head.style), *shown]


def whole_result(tool: str, text: str) -> list[Line]:
    style = diff_style if tool in ("Edit", "Write") else lambda _: ""
    return [Line(f"    {row}", style(row)) for row in text.replace("\r\n", "\n").rstrip().split("\n")]


def output_lines(text: str) -> list[Line]:
    """The latest lines of a running command."""
    return _indented(text.rstrip().split("\n"), _dim)


def diff_style(row: str) -> str:
    return _DIFF_STYLES.get(row[:1], "dim")


def _dim(row: str) -> str:
    return "dim"


def _indented(rows: list[str], style: Callable[[str], str]) -> list[Line]:
    """Every row is indented, so that none can pass for a line of ours."""
    return [Line(f"    {row[:300]}", style(row), clipped=True) for row in rows]
