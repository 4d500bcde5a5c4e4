"""The unit in which the terminal is written to."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Line:
    text: str
    style: str = ""
    """One of rich's, or `markdown`."""
    clipped: bool = False
    """A terminal shows only what fits in one row."""
