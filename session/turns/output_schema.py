"""Checking an output schema, and checking an answer against it.

A pattern or nested references can make either check run for ever, so workers run them in a process that they can kill.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction
from functools import lru_cache
from typing import Any

from pydantic_core import SchemaValidator, core_schema

from dawam.session.text import one_line, parse_json

CHECKED_BY_SENDER = "x-checked-by-sender"
"""Marks the schema of a class that the sender validates with. The worker then only checks that the answer is JSON.

A class accepts more than its schema says, such as an alias or a value that a validator converts.
"""

_FENCED = re.compile(r"```\w*\s*?\n(.*)```", re.DOTALL)


def schema_problem(schema: dict[str, Any]) -> str | None:
    import jsonschema

    formats = jsonschema.FormatChecker(())
    formats.checks("regex", Exception)(lambda pattern: not isinstance(pattern, str) or bool(_matcher(pattern)))
    try:
        dialect: Any = jsonschema.validators.validator_for(schema)
        dialect.check_schema(schema, format_checker=formats)
    except jsonschema.SchemaError as error:
        return f"output_schema is not a JSON Schema: {error.json_path}: {error.message[:300]}"
    except Exception as error:
        return f"output_schema is not a JSON Schema: {one_line(str(error), 300)}"
    return None


def check_answer(reply: str, schema: Mapping[str, Any]) -> tuple[str, str | None]:
    """The reply's JSON, and what is wrong with it if anything is."""
    fenced = _FENCED.fullmatch(reply.strip())
    try:
        value = parse_json(fenced[1] if fenced else reply)
    except ValueError as error:
        return reply, f"it is not JSON: {error}"
    try:
        errors = () if schema.get(CHECKED_BY_SENDER) else _validator(schema).iter_errors(value)
        problems = [f"{error.json_path}: {one_line(error.message, 300)}" for error in errors]
    except Exception as error:
        problems = [f"the schema cannot be applied: {one_line(str(error), 300)}"]
    return json.dumps(value, ensure_ascii=False), "; ".join(problems[:10]) or None


def _validator(schema: Mapping[str, Any]) -> Any:
    """The stock validator, changed to handle decimal multiples and the patterns that `re` cannot read."""
    import jsonschema
    import referencing

    stock = jsonschema.validators.validator_for(schema)

    def multiple_of(validator: Any, step: float, value: Any, _: Any) -> Iterator[Any]:
        # Compare the decimals as they were written. In binary, 19.99 is not a multiple of 0.01.
        if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
            yield jsonschema.ValidationError(f"{value!r} is not a multiple of {step}")

    def pattern(validator: Any, wanted: str, value: Any, _: Any) -> Iterator[Any]:
        if validator.is_type(value, "string") and not _matcher(wanted)(value):
            yield jsonschema.ValidationError(f"{value!r} does not match {wanted!r}")

    def pattern_properties(validator: Any, parts: Mapping[str, Any], value: Any, _: Any) -> Iterator[Any]:
        for wanted, part in parts.items() if validator.is_type(value, "object") else ():
            for name in filter(_matcher(wanted), value):
                yield from validator.descend(value[name], part, path=name, schema_path=wanted)

    def additional_properties(validator: Any, allowed: Any, value: Any, part: Mapping[str, Any]) -> Any:
        if validator.is_type(value, "object"):
            matchers = [_matcher(wanted) for wanted in part.get("patternProperties", ())]
            value = {name: one for name, one in value.items() if not any(matches(name) for matches in matchers)}
        return stock.VALIDATORS["additionalProperties"](validator, allowed, value, _without("patternProperties", part))

    keywords = {
        "multipleOf": multiple_of,
        "pattern": pattern,
        "patternProperties": pattern_properties,
        "additionalProperties": additional_properties,
    }
    extended = jsonschema.validators.extend(stock, keywords)  # type: ignore[no-untyped-call]
    # `$schema` would bring the stock validator back. An empty registry keeps a remote $ref from being fetched.
    return extended(_without("$schema", schema), registry=referencing.Registry())


@lru_cache(maxsize=256)
def _matcher(pattern: str) -> Callable[[str], object]:
    r"""Pydantic's engine reads what JSON Schema has and `re` lacks, such as `\p{L}` and `(?<name>...)`."""
    try:
        return re.compile(pattern).search
    except re.error:
        return SchemaValidator(core_schema.str_schema(pattern=pattern)).isinstance_python


def _without(keyword: str, schema: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in schema.items() if name != keyword}
