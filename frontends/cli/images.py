"""The images that `--image` names. They are checked before anything is sent, so a wrong one makes no session."""

import asyncio
from collections.abc import Sequence
from pathlib import Path

from dawam.activities.tools.images.attachments import Image, as_parts
from dawam.session.errors import UsageError
from dawam.session.inputs.content import Parts


def with_images(text: str | None, paths: Sequence[Path] | None) -> str | Parts | None:
    if not paths:
        return text
    images = [_read(path) for path in paths]
    return asyncio.run(as_parts(images if text is None else [text, *images]))


def _read(path: Path) -> Image:
    """Up to just past the limit, for the check to refuse."""
    from dawam.activities.tools.images.scaling import MAX_FILE_BYTES

    try:
        with path.open("rb") as file:
            return Image(file.read(MAX_FILE_BYTES + 1), str(path))
    except OSError as error:
        raise UsageError(f"cannot use {path}: {error.strerror}") from None
