"""A call's result as the terminal shows it while a session works: the end of the output, or the start of a diff."""

from dawam.frontends.cli.text import Line
from dawam.session.text import one_line

_LAST_LINES = 6
_DIFF_LINES = 40
_DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan"}


def result_lines(head: Line, tool: str, text: str, is_error: bool, where: str | None) -> list[Line]:
    """`head` with a short summary added, and then part of the result. `where` says how to see the rest."""
    rows = _rows(text)
    if tool in ("Edit", "Write") and not is_error:
        summary, diff = rows[0], rows[1:]
        body = [*map(_diff_line, diff[:_DIFF_LINES]), *_left_out(len(diff) - _DIFF_LINES, where)]
    else:
        summary, output = _split_summary(tool, rows, is_error)
        body = [*_left_out(len(output) - _LAST_LINES, where), *_indented(output[-_LAST_LINES:])]
    title = f"{head.text}: {one_line(summary, 300)}" if summary else head.text
    return [Line(title, head.style), *body]


def _split_summary(tool: str, rows: list[str], is_error: bool) -> tuple[str, list[str]]:
    """The text for the heading, and the rows to show under it."""
    if tool in ("Read", "SkillUse") and not is_error and len(rows) > 1:
        return f"{len(rows)} lines", []
    is_short_output = tool == "Bash" and len(rows) == 2 and len(rows[0]) < 40
    if len(rows) == 1 or is_short_output:
        return " ".join(rows), []
    if tool == "Bash":
        return rows[-1], rows[:-1]  # The last row says how the command ended.
    return "", rows


def _left_out(count: int, where: str | None) -> list[Line]:
    if count <= 0:
        return []
    hint = f": {where}" if where else ""
    return [Line(f"    … {count} more lines{hint}", "dim", clipped=True)]


def whole_result(tool: str, text: str) -> list[Line]:
    style = diff_style if tool in ("Edit", "Write") else lambda _: ""
    return [Line(f"    {row}", style(row)) for row in _rows(text)]


def output_lines(text: str) -> list[Line]:
    """The latest lines of a running command."""
    return _indented(text.rstrip().split("\n"))


def diff_style(row: str) -> str:
    return _DIFF_STYLES.get(row[:1], "dim")


def _rows(text: str) -> list[str]:
    return text.replace("\r\n", "\n").rstrip().split("\n")


def _diff_line(row: str) -> Line:
    """A changed row wraps and is not clipped, since the change may be at its end."""
    if row.startswith(("+", "-")):
        return Line(row[1:], diff_style(row), label=f"    {row[0]}")
    return Line(f"    {row}", diff_style(row), clipped=True)


def _indented(rows: list[str]) -> list[Line]:
    """Every row is indented, so that none can be mistaken for a line that Dawam wrote."""
    return [Line(f"    {row[:300]}", "dim", clipped=True) for row in rows]
