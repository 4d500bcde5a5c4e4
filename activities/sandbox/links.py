"""Opening a path that a running command may swap for a link at any moment."""

import errno
import os
from pathlib import Path


def open_without_links(real_path: Path | str) -> int:
    """A descriptor that only names the file. The kernel tells where it really led. This is for Linux alone."""
    descriptor = os.open(real_path, os.O_PATH)
    if os.readlink(f"/proc/self/fd/{descriptor}") != str(real_path):  # noqa: PTH115
        os.close(descriptor)
        raise OSError(errno.ELOOP, "A link has taken the place of a folder", str(real_path))
    return descriptor
