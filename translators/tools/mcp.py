"""The translator of an MCP server's tool. It needs only the recorded definition, and never the server.

Arguments are checked in workflow code, against a schema that a third party wrote. So the check is partial: it knows
only cheap keywords, and stops after a fixed amount of work. Skipping a check can only let more calls through to the
server, which checks them too.
"""

import itertools
import json
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from dawam.session.calls.operations import Outcome, Result, Work
from dawam.session.context.messages import ToolDefinition
from dawam.session.record import Record
from dawam.session.text import one_line
from dawam.translators.base import InvalidCallError, plain_result

MCP = "mcp"

_CHECKED = (
    *("type", "enum", "const", "$ref", "allOf", "anyOf", "oneOf"),
    *("properties", "required", "additionalProperties", "minProperties", "maxProperties"),
    *("items", "prefixItems", "minItems", "maxItems", "minLength", "maxLength"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
)
_STEPS = 1000
_CHARACTERS_A_STEP = 8000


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


class _LeftToServerError(Exception):
    """Ends a check that would be too expensive to finish."""


def _problems(schema: dict[str, Any], arguments: dict[str, Any]) -> list[str]:
    import jsonschema

    errors: list[Any] = []
    # An exception comes from a faulty or expensive schema, and not from the call. Errors found before it still count.
    with suppress(Exception):
        for error in itertools.islice(_validator(schema, arguments).iter_errors(arguments), 10):
            errors.append(error)
    causes = (jsonschema.exceptions.best_match([error]) for error in errors)
    return [
        one_line(f"{cause.json_path.removeprefix('$.')}: {_message(cause)}", 400).removeprefix("$: ")
        for cause in causes
    ]


def _validator(schema: dict[str, Any], arguments: dict[str, Any]) -> Any:
    """A validator that knows only the keywords in `_CHECKED`, and has a limited number of steps."""
    import jsonschema
    import referencing

    stock = jsonschema.Draft202012Validator.VALIDATORS
    text = json.dumps(schema)
    # One step may compare or quote all of the schema and the arguments, so the larger they are, the fewer it gets.
    steps = _STEPS // (1 + (len(text) + len(json.dumps(arguments))) // _CHARACTERS_A_STEP)

    def check(keyword: str, validator: Any, value: Any, instance: Any, part: dict[str, Any]) -> Any:
        nonlocal steps
        steps -= 1 + sum(len(one) for one in (value, instance) if isinstance(one, dict | list))
        if steps < 0 or (keyword == "$ref" and value != "#" and not value.startswith("#/")):
            raise _LeftToServerError
        if keyword == "additionalProperties" and "patternProperties" in part:
            return ()
        # Two choices may differ only in what goes unchecked, so a value that fits both is not refused.
        return stock["anyOf" if keyword == "oneOf" else keyword](validator, value, instance, part)

    def without_identity(part: dict[str, Any]) -> dict[str, Any]:
        """`$schema` would bring the stock validator back, and `$id` would make each reference search the schema."""
        return {key: value for key, value in part.items() if not (key in ("$schema", "$id") and isinstance(value, str))}

    checks = {keyword: partial(check, keyword) for keyword in _CHECKED}
    bounded = jsonschema.validators.create(meta_schema={}, validators=checks)
    # An empty registry fetches nothing.
    return bounded(json.loads(text, object_hook=without_identity), registry=referencing.Registry())


def _message(error: Any) -> str:
    """Shorten the wrong value that a message starts with, so that there is room for the reason."""
    value = repr(error.instance)
    return str(error.message).replace(value, one_line(value, 60), 1)
