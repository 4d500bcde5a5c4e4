"""Live output: the latest lines of a running command, sent in its activity's heartbeats and kept out of history."""

import asyncio
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from dawam.activities.bell import Bell
from dawam.activities.credentials import Credentials
from dawam.activities.heartbeat import heartbeating, slow_interval
from dawam.activities.tools.bash.output_buffer import OutputBuffer
from dawam.session.calls.operations import Assignment
from dawam.workflows.payloads import LatestLines

_INTERVAL = 0.4


@contextmanager
def sending_live_output(
    assignment: Assignment, output_buffer: OutputBuffer, credentials: Credentials, bell: Bell
) -> Iterator[None]:
    """Heartbeat slowly, and at once whenever there is new output while someone is watching the session."""

    def lines() -> LatestLines:
        return LatestLines(operation=assignment.operation.id, text=credentials.redact(output_buffer.latest_lines()))

    async def send_new_output() -> None:
        shown = 0
        while True:
            await asyncio.sleep(_INTERVAL)
            if output_buffer.size != shown:
                await bell.rings(assignment.session)
                shown = output_buffer.size
                beat()

    with heartbeating(slow_interval, lines) as beat:
        task = asyncio.create_task(send_new_output())
        try:
            yield
        finally:
            task.cancel()


class LiveOutput:
    def __init__(self, bell: Bell, credentials: Credentials) -> None:
        self._bell = bell
        self._credentials = credentials

    def sending(self, assignment: Assignment, output_buffer: OutputBuffer) -> AbstractContextManager[None]:
        return sending_live_output(assignment, output_buffer, self._credentials, self._bell)
