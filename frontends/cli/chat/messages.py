"""People's messages in `chat`. Each is shown as waiting until a request takes it to the model."""

from dawam.frontends.cli.render.line import Line
from dawam.session.inputs import inbox
from dawam.session.log import items as log
from dawam.session.text import one_line


class Messages:
    def __init__(self) -> None:
        self._waiting: dict[str, str] = {}
        self._joined: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def typed(self, input_id: str, text: str) -> None:
        self._waiting[input_id] = text

    def drop(self, input_id: str) -> None:
        self._waiting.pop(input_id, None)

    def give_up(self) -> list[Line]:
        """End every wait, since the session has halted."""
        return self._end(set(self._waiting))

    def tell(self, item: log.Item) -> list[Line]:
        """The messages whose wait this item ends."""
        match item:
            case log.Arrived(input=inbox.ExternalInput() as message):
                self._waiting.setdefault(message.id, message.text)
            case log.Received(delivery="queue"):
                self._waiting.setdefault(item.id, item.text)
            case log.Received() | log.Dequeued():
                self._waiting.setdefault(item.id, item.text)
                self._joined.add(item.id)
            case log.Turn(compaction=None):
                return self._end(self._joined)
            case log.Answered():
                return self._end(set(item.inputs))
            case log.Rejected(id=str(input_id)):
                return self._end({input_id})
        return []

    def rows(self) -> list[Line]:
        return [Line(f"> (waiting) {one_line(text, 200)}", "dim") for text in self._waiting.values()]

    def _end(self, ids: set[str]) -> list[Line]:
        texts = [self._waiting.pop(input_id) for input_id in list(self._waiting) if input_id in ids]
        self._joined = self._joined - ids
        return [line for text in texts for line in (Line(""), Line(f"> {text}", "bold"))]
