"""The translator of an MCP server's tool. It needs only the recorded definition, never the server."""

import itertools
import re
from collections.abc import Sequence
from typing import Any

from ..session.messages import ToolDefinition
from ..session.operations import Outcome, Result, Work
from ..session.record import Record
from ..session.text import one_line
from .base import InvalidCallError, plain_result

MCP = "mcp"


class McpCall(Record):
    server: str
    tool: str
    arguments: dict[str, Any]


class McpTranslator:
    def __init__(self, definition: ToolDefinition) -> None:
        if definition.route is None:
            raise ValueError(f"{definition.name} is not a tool of an MCP server")
        self.definition = definition
        self._server, self._tool = definition.route

    def translate(self, arguments: dict[str, Any]) -> Sequence[Work]:
        if problems := _problems(self.definition.parameters, arguments):
            raise InvalidCallError("; ".join(problems))
        return [Work(type=MCP, input=McpCall(server=self._server, tool=self._tool, arguments=arguments).model_dump())]

    def format(self, outcomes: Sequence[Outcome]) -> Result:
        return plain_result(outcomes)


def _problems(schema: dict[str, Any], arguments: dict[str, Any]) -> list[str]:
    import jsonschema.validators
    import referencing.exceptions

    # Patterns are left to the server: they are in its dialect, and one that backtracks would stall the workflow.
    lenient = jsonschema.validators.extend(  # type: ignore[no-untyped-call]
        jsonschema.Draft202012Validator, {"pattern": lambda *_: ()}
    )
    validator = lenient(schema, registry=referencing.Registry())  # An empty registry fetches nothing.
    try:
        errors = list(itertools.islice(validator.iter_errors(arguments), 10))
    except (referencing.exceptions.Unresolvable, re.error, RecursionError):
        return []  # The fault is the schema's, and the server checks the call too.
    causes = (jsonschema.exceptions.best_match([error]) for error in errors)
    return [
        one_line(f"{cause.json_path.removeprefix('$.')}: {_message(cause)}", 400).removeprefix("$: ")
        for cause in causes
    ]


def _message(error: Any) -> str:
    """A message starts with the wrong value, which must not crowd out what is wrong with it."""
    value = repr(error.instance)
    return str(error.message).replace(value, one_line(value, 60), 1)
