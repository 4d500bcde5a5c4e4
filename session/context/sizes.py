"""How text is counted against a model's context window."""

CHARACTERS_PER_TOKEN = 4
IMAGE_TOKENS = 1600
DEFAULT_CONTEXT_WINDOW = 100_000
"""For a model that the price list does not know. If it is too large, the provider's overflow error corrects it."""
COMPACT_AT = 0.8
_LARGEST_MESSAGE = 0.6


def message_limit(context_window: int) -> int:
    """The characters that one message may take."""
    return int(context_window * _LARGEST_MESSAGE * CHARACTERS_PER_TOKEN)


def tokens(text: str, images: int = 0) -> int:
    return len(text) // CHARACTERS_PER_TOKEN + images * IMAGE_TOKENS
