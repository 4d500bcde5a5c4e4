"""Each command's arguments and help. A command imports what does its work only when it runs, so `--help` is quick."""

import os
import sys
from collections.abc import Coroutine
from typing import Any, NoReturn

from typer import Exit

from dawam.frontends.cli.text import Code


def finish(command: Coroutine[Any, Any, int | None]) -> NoReturn:
    import asyncio

    try:
        code = asyncio.run(command)
        sys.stdout.flush()
    except (KeyboardInterrupt, asyncio.CancelledError):
        code = Code.INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        code = Code.CLOSED_PIPE
    raise Exit(code or 0)
