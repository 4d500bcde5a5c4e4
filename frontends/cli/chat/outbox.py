"""What the user of `chat` has asked for and is not done yet. It is done in order, and nothing typed is lost."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NoReturn

from dawam.client import building
from dawam.client.client import Image, as_parts
from dawam.client.connection import ServerError
from dawam.frontends.cli.text import Line
from dawam.local.attached import AttachedSession
from dawam.local.named_files import Attachment
from dawam.local.serving import POLL_SECONDS
from dawam.session.errors import DawamError, UsageError
from dawam.session.inputs import inbox
from dawam.session.inputs.content import placeholder
from dawam.session.log.items import Answered, Item, Received, Rejected

from .messages import WaitingMessages

Action = Callable[[], Awaitable[object]]
_DELIVERY_SECONDS = 10


class Outbox:
    def __init__(self, attached: AttachedSession, messages: WaitingMessages, show: Callable[[Line], None]) -> None:
        self._attached = attached
        self._messages = messages
        self._show = show
        self._actions: asyncio.Queue[Action] = asyncio.Queue()
        self._unlogged: dict[str, str] = {}
        """The text of each message that is not in the log yet, by input id."""

    @property
    def has_unlogged_messages(self) -> bool:
        return bool(self._unlogged)

    def put(self, action: Action) -> None:
        self._actions.put_nowait(action)

    def control(self, control: inbox.Control) -> None:
        self.put(partial(self.send, self._attached.control(control)))

    def say(
        self, message: inbox.ExternalInput, attachments: Sequence[Attachment], if_unsent: Callable[[], None]
    ) -> None:
        """Send a message. What the user typed comes first, since titles and lists show a message's start."""

        async def send() -> None:
            try:
                await self.send(message, attachments)
            except UsageError:
                if_unsent()
                raise

        files = [placeholder("File", one.name) for one in attachments if isinstance(one, Path)]
        images = [placeholder("Image", one.name or "") for one in attachments if isinstance(one, Image)]
        self._unlogged[message.id] = message.text
        self._messages.typed(message.id, "\n".join([message.text, *images, *files]))
        self.put(send)

    async def send(self, message: inbox.Input, attachments: Sequence[Attachment] = ()) -> None:
        try:
            if attachments and isinstance(message, inbox.ExternalInput):
                message = await self._with_attachments(message, attachments)
            await self._attached.send(message)
        except ServerError:
            raise
        except DawamError as error:
            self._messages.drop(message.id)
            raise UsageError(f"{error}\nNot sent: {self._unlogged.pop(message.id, 'the command')}") from None

    def note_logged(self, items: Sequence[Item]) -> None:
        for item in items:
            if isinstance(item, Received | Rejected) and item.id in self._unlogged:
                del self._unlogged[item.id]
            elif isinstance(item, Answered):
                self._unlogged = {key: text for key, text in self._unlogged.items() if key not in item.inputs}

    async def deliver(self) -> NoReturn:
        """Run the actions one at a time. Every server error is retried, and not only an outage."""
        while True:
            action = await self._actions.get()
            while True:
                try:
                    await action()
                except ServerError:
                    await asyncio.sleep(POLL_SECONDS)
                    continue
                except DawamError as error:
                    self._show(Line(f"! {error}", "red"))
                break
            self._actions.task_done()

    async def until_empty(self) -> None:
        try:
            await asyncio.wait_for(self._actions.join(), _DELIVERY_SECONDS)
        except TimeoutError:
            raise DawamError("some input was not delivered:\n" + "\n".join(self._unlogged.values())) from None

    async def _with_attachments(
        self, message: inbox.ExternalInput, attachments: Sequence[Attachment]
    ) -> inbox.ExternalInput:
        target = self._attached.target
        # The images are checked first, so that nothing is uploaded for a message that cannot be sent.
        parts = await as_parts([message.text, *(one for one in attachments if not isinstance(one, Path))])
        uploads = [await target.client.upload(target.session, one) for one in attachments if isinstance(one, Path)]
        return building.checked(inbox.ExternalInput, **dict(message) | {"payload": (*parts, *uploads)})
