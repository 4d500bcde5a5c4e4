"""Each command's arguments and help. A command imports its implementation only when it runs, so `--help` is quick."""

import os
import sys
from collections.abc import Coroutine
from typing import Any, NoReturn

from typer import Exit

from dawam.frontends.cli.text import ExitCode


def finish(command: Coroutine[Any, Any, int | None]) -> NoReturn:
    """Run a command's coroutine, and exit with the code that it returns."""
    import asyncio

    try:
        code = asyncio.run(command)
        sys.stdout.flush()
    except (KeyboardInterrupt, asyncio.CancelledError):
        code = ExitCode.INTERRUPTED
    except BrokenPipeError:
        # Python flushes stdout again at exit, which would report the same error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        code = ExitCode.CLOSED_PIPE
    raise Exit(code or 0)
