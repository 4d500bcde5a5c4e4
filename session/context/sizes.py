"""How text is counted against a model's context window."""

from collections.abc import Sequence

from dawam.session.files import StoredFile, documents_among

CHARACTERS_PER_TOKEN = 4
IMAGE_TOKENS = 1600
DEFAULT_CONTEXT_WINDOW = 100_000
"""For a model that the price list does not know. If it is too large, the provider's overflow error corrects it."""
COMPACT_AT = 0.8
_LARGEST_MESSAGE = 0.6
_BYTES_PER_PAGE = 50_000
_MOST_PAGES = 20
"""A larger PDF is often a scan of few pages. The provider's usage corrects the guess after one turn."""


def message_limit(context_window: int) -> int:
    """The characters that one message may take."""
    return int(context_window * _LARGEST_MESSAGE * CHARACTERS_PER_TOKEN)


def pages(files: Sequence[StoredFile]) -> int:
    """A guess at the pages of the PDFs among these files, each of which counts like an image."""
    return sum(min(1 + document.size // _BYTES_PER_PAGE, _MOST_PAGES) for document in documents_among(files))


def tokens(text: str, images: int = 0) -> int:
    return len(text) // CHARACTERS_PER_TOKEN + images * IMAGE_TOKENS
