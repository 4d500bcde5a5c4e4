"""Signal-with-start, by which an input reaches a session whether or not its workflow is open."""

from temporalio.client import Client

from dawam.session.inputs import inbox
from dawam.workflows.payloads import SIGNAL, WORKFLOW
from dawam.workflows.scheduling import task_timeout


async def signal_with_start(
    temporal: Client, session: str, queue: str, signal: inbox.Input | inbox.StoredInput
) -> None:
    """`queue` counts only if a new run has to be started."""
    await temporal.start_workflow(
        WORKFLOW,
        id=session,
        task_queue=queue,
        task_timeout=task_timeout(queue),
        start_signal=SIGNAL,
        start_signal_args=[signal],
    )
