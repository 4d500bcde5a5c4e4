"""The base classes of everything that is serialized."""

from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from .errors import VersionError

VERSION = 1


class Record(BaseModel):
    """An immutable value. Its JSON leaves out what is None, so only None may be an optional field's default."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    public: ClassVar[bool] = False
    """Whether clients that know nothing of Dawam read or write it, so that it must stay plain JSON, nulls and all."""

    def to_json(self) -> bytes:
        return self.__pydantic_serializer__.to_json(self, exclude_none=not self.public)


class Versioned(Record):
    """A record that outlives the release that wrote it."""

    v: int = VERSION

    @model_validator(mode="before")
    @classmethod
    def _check_version(cls, data: Any) -> Any:
        return check_version(data, f"the stored {cls.__name__.lower()}")


def check_version(data: Any, what: str) -> Any:
    if isinstance(data, dict) and data.get("v", VERSION) != VERSION:
        raise VersionError(what, data["v"], [VERSION])
    return data


def explain(error: ValidationError) -> str:
    """One line that names each wrong field, and repeats none of the values."""
    problems = error.errors(include_url=False, include_input=False)[:10]
    return "; ".join(
        f"{'.'.join(map(str, problem['loc']))[:200]}: {problem['msg'][:300]}".removeprefix(": ") for problem in problems
    )
