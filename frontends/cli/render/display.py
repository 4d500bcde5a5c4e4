"""Drawing on a terminal with rich. Everything passes through `safe` first, and nothing is read as rich's markup."""

from collections.abc import Callable
from dataclasses import dataclass

from markdown_it import MarkdownIt
from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.live import Live
from rich.markdown import Heading, Markdown
from rich.segment import SegmentLines
from rich.text import Text

from dawam.frontends.cli.text import Line, safe

_STREAMED_CHARACTERS = 4000
_STREAMED_LINES = 12
_INDENT = "    "


class _Heading(Heading):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        """Rich would centre a title, far from its text on a wide screen."""
        yield self.text


class _Markdown(Markdown):
    elements = Markdown.elements | {"heading_open": _Heading}


@dataclass
class _Labelled:
    line: Line

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        label, style = Text(safe(self.line.label), self.line.style), self.line.style
        if label.cell_len > options.max_width / 2 - len(_INDENT):
            yield label
            label = Text(_INDENT)
        for row in Text(safe(self.line.text), style).wrap(console, max(options.max_width - label.cell_len, 1)):
            yield Text.assemble(label, row)
            label = Text(" " * label.cell_len)


def markdown(text: str) -> Markdown:
    """Render Markdown, but keep line breaks, show HTML as text, and show each link's address."""
    rendered = _Markdown("", hyperlinks=False, justify="default", code_theme="ansi_dark")
    rendered.parsed = MarkdownIt(options_update={"html": False}).enable(["strikethrough", "table"]).parse(safe(text))
    for token in (child for block in rendered.parsed for child in block.children or ()):
        # Parsing decodes entities and the %1b of a link, which can produce new control characters.
        token.content = safe(token.content)
        if token.type == "softbreak":
            token.type = "hardbreak"
    return rendered


def renderable(line: Line) -> RenderableType:
    if line.style == "markdown":
        return markdown(line.text)
    if line.label:
        return _Labelled(line)
    return Group(_row(line)) if line.clipped else Text(safe(line.text), line.style)


def _row(line: Line) -> Text:
    return Text(safe(line.text), line.style, no_wrap=True, overflow="ellipsis")


def print_markdown(text: str) -> None:
    Console().print(markdown(text))


def draw_live_region(console: Console, streamed: str, lines: list[Line]) -> RenderableType:
    """The end of the text being streamed, above one row for each line."""
    parts: list[RenderableType] = []
    if streamed.strip():
        rows = console.render_lines(markdown(streamed[-_STREAMED_CHARACTERS:]), pad=False)
        parts.append(SegmentLines(rows[-min(_STREAMED_LINES, max(console.height // 3, 1)) :], new_lines=True))
    return Group(*parts, *map(_row, lines))


class Display:
    """Scrolling lines, above a live region that is redrawn."""

    def __init__(self, live_region: Callable[[], tuple[str, list[Line]]]) -> None:
        self._console = Console(stderr=True)
        self._live_region = live_region
        self._live: Live | None = None

    def start(self) -> None:
        # Use a new `Live`. A restarted one erases as many rows as it last drew, whatever has been printed since.
        self._live = Live(
            console=self._console,
            get_renderable=lambda: draw_live_region(self._console, *self._live_region()),
            transient=True,
            refresh_per_second=8,
            redirect_stdout=False,
        )
        self._live.start()

    def stop(self) -> None:
        if self._live:
            self._live.stop()

    def print(self, line: Line) -> None:
        self._console.print(renderable(line))
