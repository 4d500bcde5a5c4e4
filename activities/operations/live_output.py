"""Showing watchers the latest lines of a running command. They ride on its heartbeats, and stay out of history."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from dawam.activities.bell import Bell
from dawam.activities.credentials import Credentials
from dawam.activities.heartbeat import heartbeating, slow_interval
from dawam.activities.tools.bash.output_buffer import OutputBuffer
from dawam.session.calls.operations import Assignment
from dawam.workflows.payloads import LatestLines

_INTERVAL = 0.4


@contextmanager
def showing(
    assignment: Assignment, output_buffer: OutputBuffer, credentials: Credentials, bell: Bell
) -> Iterator[None]:
    """Heartbeat slowly, and at once if there is new output while someone watches."""

    def lines() -> LatestLines:
        return LatestLines(operation=assignment.operation.id, text=credentials.redact(output_buffer.latest_lines()))

    async def keep_up() -> None:
        shown = 0
        while True:
            await asyncio.sleep(_INTERVAL)
            if output_buffer.size != shown:
                await bell.rings(assignment.session)
                shown = output_buffer.size
                beat()

    with heartbeating(slow_interval, lines) as beat:
        task = asyncio.create_task(keep_up())
        try:
            yield
        finally:
            task.cancel()
