"""Users' messages in `chat`. Each is shown as waiting until a turn sends it to the model, and is then printed."""

from dawam.frontends.cli.render.feed import message_lines
from dawam.frontends.cli.text import Line
from dawam.session.inputs import inbox
from dawam.session.inputs.content import typed_of
from dawam.session.log import items as log
from dawam.session.text import one_line


class WaitingMessages:
    def __init__(self) -> None:
        self._waiting: dict[str, str] = {}
        """The text of each message that the model has not been sent, by input id."""
        self._joined: set[str] = set()
        """The ids of the waiting messages that have joined the conversation, which the next turn will send."""

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def typed(self, input_id: str, text: str) -> None:
        self._waiting[input_id] = text

    def drop(self, input_id: str) -> None:
        self._waiting.pop(input_id, None)

    def release_all(self) -> list[Line]:
        """The lines of every waiting message, for when the session has halted. They stop waiting."""
        return self._release(set(self._waiting))

    def lines_for(self, item: log.Item) -> list[Line]:
        """Apply an item, and return the lines of the messages that stop waiting because of it."""
        match item:
            case log.Arrived(input=inbox.ExternalInput() as message):
                self._waiting.setdefault(message.id, typed_of(message.payload) or message.text)
            case log.Received(delivery="queue"):  # Only older logs have this.
                self._waiting.setdefault(item.id, item.text)
            case log.Received() | log.Dequeued():
                self._waiting.setdefault(item.id, log.as_typed(item))
                self._joined.add(item.id)
            case log.Turn(compaction=None):
                return self._release(self._joined)
            case log.Answered():
                return self._release(set(item.inputs))
            case log.Rejected(id=str(input_id)):
                return self._release({input_id})
        return []

    def rows(self) -> list[Line]:
        return [Line(f"> (waiting) {one_line(text, 200)}", "dim") for text in self._waiting.values()]

    def _release(self, ids: set[str]) -> list[Line]:
        texts = [self._waiting.pop(input_id) for input_id in list(self._waiting) if input_id in ids]
        self._joined = self._joined - ids
        return [line for text in texts for line in (Line(""), *message_lines(text))]
