"""The activity that sends a schedule's firing to its session, once the session has answered the previous firing."""

from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from dawam.activities.heartbeat import heartbeating
from dawam.client import building, schedules, sending
from dawam.client.connection import Connection
from dawam.session.inputs import inbox
from dawam.session.state import State
from dawam.store.log.reader import SessionView
from dawam.workflows.payloads import Activity, Firing, firing_prefix

from .delivery import as_activity_errors


class FiringSender:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    @activity.defn(name=Activity.FIRE)
    async def fire(self, firing: Firing) -> None:
        connection, session = self._connection, firing.scheduled.session
        with heartbeating(), as_activity_errors(), connection.explaining():
            # A relay workflow can outlive its schedule, and must not bring a removed session back.
            if await schedules.is_removed(connection, session):
                return
            found = await sending.locate(connection, session)
            view = await connection.logs.view(session, with_pending=True)
            # Wait only for an open session. A terminated one answers nothing until an input resumes it.
            if found.is_open and (earlier := _unanswered(session, view) - {firing.id}):
                raise ApplicationError(
                    f"waiting for the answer to {min(earlier)}",
                    type="Overlap",
                    category=ApplicationErrorCategory.BENIGN,
                )
            await sending.deliver(connection, session, _input(firing, view.state), activity.info().task_queue)


def _unanswered(session: str, view: SessionView) -> set[str]:
    """The ids of the firings that the session is working on, has queued, or has not read yet."""
    state = view.state
    unread = [
        incoming.id
        for incoming in map(inbox.read, view.pending)
        if incoming.id and state.inputs.answer(incoming.id).state == "unknown"
    ]
    return {
        one
        for one in (*state.inputs.unanswered, *state.inputs.queued, *unread)
        if one.startswith(firing_prefix(session))
    }


def _input(firing: Firing, state: State) -> inbox.ExternalInput:
    """The schedule's settings start a new session. Later they are only overrides, and so cannot loosen its rules."""
    prompt, settings = firing.scheduled.prompt, dict(firing.scheduled.settings)
    if not state.configuration:
        return building.external(prompt, firing.id, "queue", settings=settings)
    settings.pop("expire_after", None)  # It belongs to the whole session.
    # The operations queue cannot be overridden. If the session's differs, it rejects the firing and logs the reason.
    if settings.get("operations_queue") == state.settings.after_inputs().operations_queue:
        settings.pop("operations_queue", None)
    return building.external(prompt, firing.id, "queue", overrides=settings)
