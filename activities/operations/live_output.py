"""Live output: the latest lines of a running command, which go to the live channel while someone is watching."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from temporalio import activity

from dawam.activities.credentials import Credentials
from dawam.activities.heartbeat import heartbeating, slow_interval
from dawam.activities.tools.bash.output_buffer import OutputBuffer
from dawam.session.calls.operations import Assignment
from dawam.store.live import keys
from dawam.store.live.channel import SHORTEST_LIFE, Channel, Reader, Writer

_INTERVAL = 3 * keys.MARK_SECONDS


class LiveOutput:
    def __init__(self, channel: Channel, credentials: Credentials) -> None:
        self._channel = channel
        self._credentials = credentials

    @contextmanager
    def sending(self, assignment: Assignment, output_buffer: OutputBuffer) -> Iterator[None]:
        """Heartbeat during the block, and send the command's lines whenever they change."""
        channel, run = self._channel, activity.info().workflow_run_id or ""
        writer: Writer | None = None
        sent_size: int | None = None

        def on_watched(mark: bytes) -> None:
            nonlocal writer, sent_size
            if mark:
                with suppress(OSError):
                    if (size := output_buffer.size) != sent_size:
                        frame = keys.Frame(text=self._credentials.redact(output_buffer.latest_lines()))
                        channel.remove(writer)
                        key, line = keys.output(run, assignment.operation.id), frame.to_line(channel.keyring)
                        writer, sent_size = channel.add(Writer(key, SHORTEST_LIFE, bytearray(line))), size
            elif writer:
                # The next watcher must not take old lines for the latest.
                channel.delete(writer)
                writer = sent_size = None

        # A command that ends before this first read never touches the channel.
        due = asyncio.get_running_loop().time() + _INTERVAL
        reader = channel.add(Reader(keys.watched(run), on_watched, _INTERVAL, due=due))
        try:
            with heartbeating(slow_interval):
                yield
        finally:
            channel.remove(reader)
            on_watched(b"")
