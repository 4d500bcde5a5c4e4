"""The activity that gives an event to the hook `on_event`. Temporal retries it until the hook returns."""

from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from dawam.activities.heartbeat import heartbeating, slow_interval
from dawam.session.hooks.protocol import Notification
from dawam.store.blobs.base import BlobStore
from dawam.workflows.payloads import Activity, StoredEvent

from .calling import HookCaller, HookError


class Notifier:
    def __init__(self, hooks: HookCaller, store: BlobStore) -> None:
        self._hooks = hooks
        self._store = store

    @activity.defn(name=Activity.NOTIFY)
    async def notify(self, stored: StoredEvent) -> None:
        with heartbeating(slow_interval):
            # The blob is gone if the event has been delivered, or if its session has been removed.
            if (data := await self._store.get(stored.blob)) is None:
                return
            self._hooks.require()
            notification = Notification.model_validate_json(data)
            try:
                await self._hooks.call("on_event", notification.event, session=notification.session, returns=object)
            except HookError as error:
                raise ApplicationError(str(error), category=ApplicationErrorCategory.BENIGN) from None
            await self._store.delete(stored.blob)
