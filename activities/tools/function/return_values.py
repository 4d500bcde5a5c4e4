"""Converting what a tool's function returns into JSON. The model gets its data or an error, and never a `repr`."""

import dataclasses
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from types import SimpleNamespace
from typing import Any

from pydantic_core import to_jsonable_python

from dawam.store.blobs.files import File

MOST_ITEMS = 100_000
"""How many items are taken from a generator, which may never end."""


class UnusableResultError(Exception):
    """The message is for the model. The cause may quote the application's code, so only the logger gets it."""


def as_json(value: object) -> Any:
    """Raises UnusableResultError. Its message says that the tool ran, so that the model does not repeat it."""
    reader = _Reader()
    try:
        return reader.read(value)
    except Exception as error:
        problem = f"holds {reader.unusable}" if reader.unusable else f"could not be read ({type(error).__name__})"
        raise UnusableResultError(f"It ran, but its result {problem}.") from error


class _Reader:
    def __init__(self) -> None:
        self.unusable: str | None = None
        """Describes the value that could not be converted. It is kept here, since pydantic wraps our exceptions."""

    def read(self, value: Any) -> Any:
        if value is None or type(value) in (str, int, bool):
            return value
        match value:
            case float() if not math.isfinite(value):
                return json.dumps(value)  # As a number it would become null.
            case _ if hasattr(type(value), "__pydantic_serializer__"):
                pass
            case File():
                self.unusable = "a file inside another value, where the user would not get it"
                raise TypeError("return a dawam.File by itself, or in a list beside the other values")
            case Mapping():
                return self._pairs(value.items())
            case list() | tuple() | set() | frozenset():
                return [self.read(item) for item in value]
            case Iterator():
                items = [self.read(item) for item in islice(value, MOST_ITEMS + 1)]
                return items if len(items) <= MOST_ITEMS else [*items[:-1], "[further items were left out]"]
            case bytes() | bytearray():
                try:
                    return value.decode()
                except UnicodeDecodeError:
                    self.unusable = "bytes that are not UTF-8 text"
                    raise
            case _ if dataclasses.is_dataclass(type(value)):
                return self._attributes(value, dataclasses.fields(value))
        return to_jsonable_python(value, fallback=self._unknown_to_pydantic)

    def _unknown_to_pydantic(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, SimpleNamespace):
            return self.read(vars(value))
        if hasattr(kind, "_asdict"):  # SQLAlchemy's rows.
            return self.read(value._asdict())
        if hasattr(kind, "keys") and hasattr(kind, "items"):
            return self._pairs(value.items())
        if hasattr(kind, "keys") and hasattr(kind, "__getitem__"):
            keys = list(value.keys())
            # A row of sqlite3 can have two columns of one name, and gives its values in their order.
            values = value if isinstance(value, Sequence) else [value[key] for key in keys]
            return self._pairs(zip(keys, values, strict=True))
        if hasattr(kind, "tolist"):  # Arrays and NumPy's numbers.
            return self.read(value.tolist())
        if (text := str(value)) != repr(value) and " at 0x" not in text:  # Its class defines a readable `__str__`.
            return text
        if hasattr(kind, "__attrs_attrs__"):
            return self._attributes(value, kind.__attrs_attrs__)
        if isinstance(value, Iterable):
            return self.read(iter(value))
        # Do not fall back to its attributes, since those of a client or a connection hold secrets.
        self.unusable = f"an object of the type {kind.__name__}, which is neither text nor JSON"
        raise TypeError(f"return a dict, a dataclass or a pydantic model in place of {kind.__name__}")

    def _attributes(self, value: object, fields: Iterable[Any]) -> dict[str, Any]:
        return {field.name: self.read(getattr(value, field.name)) for field in fields}

    def _pairs(self, pairs: Iterable[tuple[Any, Any]]) -> Any:
        """A JSON object, or a list of pairs if two keys would collide."""
        read = [[self.read(key), self.read(value)] for key, value in pairs]
        named = {key if isinstance(key, str) else json.dumps(key, ensure_ascii=False): value for key, value in read}
        return named if len(named) == len(read) else read
