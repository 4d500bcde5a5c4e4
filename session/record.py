"""The base classes of everything that is serialized."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic.alias_generators import to_snake

from .errors import VersionError

Migration = Callable[[dict[str, Any]], dict[str, Any]]


class Record(BaseModel):
    """An immutable value. Its JSON leaves out what is None, so only None may be an optional field's default."""

    # A field whose Python name has changed keeps its stored name as an alias.
    model_config = ConfigDict(
        frozen=True, extra="forbid", defer_build=True, validate_by_name=True, serialize_by_alias=True
    )

    public: ClassVar[bool] = False
    """Whether clients that know nothing of Dawam read or write the record. It then stays plain JSON, with its nulls."""
    foreign: ClassVar[bool] = False
    """Whether the record goes to workflows that lack Dawam's codec.

    It is then never encrypted or stored by reference.
    """

    def without_content(self) -> Self:
        """What a foreign record may show in the clear when there are encryption keys."""
        return self

    def to_json(self) -> bytes:
        return self.__pydantic_serializer__.to_json(self, exclude_none=not self.public)


class StatePart(Record):
    """One concern's share of a session's `State`. It changes in place, so the coordinator works on a draft."""

    model_config = ConfigDict(frozen=False)

    def draft(self) -> Self:
        """A copy that can change on its own. What the lists and dicts hold is immutable, so it is shared."""
        containers = {name: value.copy() for name, value in vars(self).items() if isinstance(value, dict | list)}
        return self.model_copy(update=containers)


class Versioned(Record):
    """A record that outlives the release that wrote it. Each subclass is a format, whose version is its default `v`."""

    v: int = 1

    migrations: ClassVar[Mapping[int, Migration]] = {}
    """For each older version, the function that turns its JSON into that of the next."""

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, data: Any) -> Any:
        current = cls.model_fields["v"].default
        if not isinstance(data, dict) or data.get("v", current) == current:
            return data
        check_version(data["v"], [*cls.migrations, current], f"the stored {to_snake(cls.__name__).replace('_', ' ')}")
        for version in range(data["v"], current):
            data = cls.migrations[version](data)
        return data | {"v": current}


def check_version(found: object, supported: Collection[int], what: str) -> None:
    if found not in list(supported):
        raise VersionError(what, found, supported)


def explain(error: ValidationError) -> str:
    """One line that names each wrong field, and repeats none of the values."""
    problems = error.errors(include_url=False, include_input=False)[:10]
    return "; ".join(
        f"{'.'.join(map(str, problem['loc']))[:200]}: {problem['msg'][:300]}".removeprefix(": ") for problem in problems
    )
