"""The activity `Deliver`, which sends an input for a workflow, since workflow code cannot signal-with-start.

The caller may be any workflow, written in any language, so the result and the errors are never encrypted.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from pydantic import ValidationError
from temporalio import activity

from dawam.client import sending
from dawam.client.connection import Connection, ServerError
from dawam.session.errors import DawamError, StoreUnavailableError, UsageError
from dawam.session.inputs import inbox
from dawam.session.record import explain
from dawam.store.blobs.codec import ForeignError
from dawam.workflows.payloads import Activity, AddressedInput, Delivered

UNDELIVERABLE = "Undeliverable"
"""The type of the error for a delivery that would fail again if it were retried."""


class Deliverer:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    # With a typed parameter, Temporal would fail a wrong argument before this code ran, and retry that for ever.
    @activity.defn(name=Activity.DELIVER)
    async def deliver(self, *arguments: Any) -> Delivered:
        """This is safe to repeat, since a session ignores an input whose id it has seen."""
        with as_activity_errors():
            addressed = _read(arguments)
            message = inbox.read_input(json.dumps(addressed.input))
            if not isinstance(message, inbox.ExternalInput):
                await sending.require_session(self._connection, addressed.session)
            queue = addressed.task_queue or activity.info().task_queue
            queue = await sending.deliver(self._connection, addressed.session, message, queue)
            return Delivered(id=message.id, task_queue=queue)


def _read(arguments: Sequence[Any]) -> AddressedInput:
    usage = 'Deliver takes one JSON object, {"session": ID, "input": INPUT}'
    if len(arguments) != 1 or not isinstance(arguments[0], dict):
        raise UsageError(usage)
    try:
        return AddressedInput.model_validate(arguments[0])
    except ValidationError as error:
        raise UsageError(f"{usage}: {explain(error)}") from None


@contextmanager
def as_activity_errors() -> Iterator[None]:
    """Turn Dawam's errors into ones that any workflow can read. Temporal then retries an outage, and nothing else."""
    try:
        yield
    except (ServerError, StoreUnavailableError) as error:
        raise ForeignError(str(error), type="Unavailable") from None
    except DawamError as error:
        raise ForeignError(str(error), type=UNDELIVERABLE, non_retryable=True) from None
