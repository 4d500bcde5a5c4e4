"""What a translator is, and the usual way to write one."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Generic, Protocol, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic.config import ExtraValues

from dawam.session.calls.operations import Outcome, Result, Work
from dawam.session.context.messages import ToolDefinition
from dawam.session.record import explain

ArgumentsT = TypeVar("ArgumentsT", bound=BaseModel)


class InvalidCallError(Exception):
    """The arguments are wrong. The message goes to the model, and nothing runs."""


class ToolError(Exception):
    """Raise this to tell the model why a call failed. For any other exception, the model learns only the type."""


class Translator(Protocol):
    """The half of a tool that runs in workflow code, so it may use no I/O, clock or randomness."""

    @property
    def definition(self) -> ToolDefinition: ...

    def translate(self, arguments: dict[str, Any]) -> Sequence[Work]:
        """Validate a call and describe its work, or raise InvalidCallError. The operations run side by side."""

    def format(self, outcomes: Sequence[Outcome]) -> Result:
        """Tell the model how the work ended. The outcomes are in the order of the work."""


class ModelTranslator(ABC, Generic[ArgumentsT]):
    """A translator whose arguments are a pydantic model. The model's docstring describes the tool."""

    name: str
    arguments: type[ArgumentsT]

    @cached_property
    def definition(self) -> ToolDefinition:
        schema = self.arguments.model_json_schema()
        if reference := schema.pop("$ref", None):  # The schema of a recursive model only points to itself.
            schema |= schema["$defs"][reference.rpartition("/")[2]]
        schema.pop("title", None)
        description = schema.pop("description", "")
        return ToolDefinition(name=self.name, description=description, parameters=schema)

    def translate(self, arguments: dict[str, Any]) -> Sequence[Work]:
        try:
            call = self.arguments.model_validate_json(json.dumps(arguments), extra=extra_of(self.arguments))
        except ValidationError as error:
            raise InvalidCallError(explain(error)) from None
        return self.plan(call)

    @abstractmethod
    def plan(self, call: ArgumentsT) -> Sequence[Work]:
        """Describe the work of a valid call."""

    def format(self, outcomes: Sequence[Outcome]) -> Result:
        return plain_result(outcomes)


def extra_of(arguments: type[BaseModel]) -> ExtraValues:
    """Refuse unknown fields unless the pydantic model sets `extra`. A misspelt one would be dropped silently."""
    return arguments.model_config.get("extra") or "forbid"


def plain_result(outcomes: Sequence[Outcome]) -> Result:
    """The default result: each outcome's error and output, unchanged."""
    lines = []
    for outcome in outcomes:
        if outcome.error:
            lines.append(outcome.error)
        if isinstance(outcome.output, str):
            lines.append(outcome.output)
        elif outcome.output is not None:
            lines.append(json.dumps(outcome.output, ensure_ascii=False))
    return Result(
        text="\n".join(lines),
        is_error=any(outcome.state != "completed" for outcome in outcomes),
        images=tuple(image for outcome in outcomes for image in outcome.images or ()) or None,
        files=tuple(file for outcome in outcomes for file in outcome.files or ()) or None,
    )
