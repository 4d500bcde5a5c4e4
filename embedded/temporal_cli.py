"""Finds the `temporal` program, which contains the embedded server, or fetches it once from conda-forge."""

import shutil
from pathlib import Path

from dawam.activities.programs import fetched
from dawam.session.errors import DawamError

_PACKAGE = "temporalio-cli >=1.7,<2"


def temporal_binary() -> Path:
    """`temporal` from PATH, or else from the user's cache, where the first call fetches it."""
    if found := shutil.which("temporal"):
        return Path(found).absolute()
    try:
        return fetched("the Temporal server", _PACKAGE, "bin/temporal", "temporal")
    except OSError as error:
        raise DawamError(
            f"cannot fetch the Temporal server from conda-forge: {error}. "
            "Check the network, or put `temporal` on PATH, or set TEMPORAL_ADDRESS to a server that runs"
        ) from None
