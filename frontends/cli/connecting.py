"""The connection of a command whose own output is all that a person should see."""

import logging

from temporalio.runtime import Runtime, TelemetryConfig

from dawam.client.connection import Connection, connect
from dawam.config import Config
from dawam.store.blobs.room import outages

from .text import note


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(record.getMessage())


OUTAGE_NOTES = _Notes()


def quieten() -> None:
    # The SDK logs each retried activity with a traceback. What matters of that reaches the person as progress.
    logging.getLogger().addHandler(logging.NullHandler())
    outages.addHandler(OUTAGE_NOTES)
    Runtime.set_default(Runtime(telemetry=TelemetryConfig(logging=None)), error_if_already_set=False)


async def connected(config: Config | None = None) -> Connection:
    quieten()
    return await connect(config or Config.load())
