"""Turning what an MCP server lists into tool definitions that every provider accepts.

A definition goes out with every request, so one that a provider refuses would stop the whole session.
"""

import hashlib
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import jsonschema
import referencing.exceptions
import referencing.jsonschema

from dawam.session.context.messages import ToolDefinition
from dawam.session.text import clean_json, one_line, shorten

MAX_SCHEMA_BYTES = 100_000
MAX_DESCRIPTION_CHARACTERS = 10_000
_MAX_MERGED = 200
_MAX_NAME = 64
_MAX_SERVER_NAME = 24
_ARGUMENT_NAME = re.compile(r"[A-Za-z0-9_.-]{1,64}")
_UNIONS = ("anyOf", "oneOf")
_DIALECT = referencing.jsonschema.DRAFT202012

Schema = dict[str, Any]


def define_tools(server: str, listed: Sequence[Any]) -> tuple[list[ToolDefinition], list[str]]:
    """Definitions in the order of their names, and a warning for each tool that is left out or cut down."""
    definitions: dict[str, ToolDefinition] = {}
    warnings = []
    for tool in clean_json(list(listed)):
        name = tool.get("name") if isinstance(tool, dict) else None
        subject = f"MCP server {server!r}: tool {one_line(repr(name))}"
        try:
            if not isinstance(name, str) or not name:
                raise ValueError("it has no name")
            if name in definitions:
                raise ValueError("an earlier tool has the same name")
            parameters, dropped = _adapt(tool.get("inputSchema") or {})
        except (ValueError, RecursionError) as error:
            warnings.append(f"{subject} is left out: {one_line(str(error), 200)}")
            continue
        if dropped:
            warnings.append(f"{subject} goes without {one_line(', '.join(dropped))}: providers refuse such names")
        description = shorten(str(tool.get("description") or tool.get("title") or name), MAX_DESCRIPTION_CHARACTERS)
        hints = tool.get("annotations")
        definitions[name] = ToolDefinition(
            name=alias(server, name),
            description=description,
            parameters=parameters,
            route=(server, name),
            read_only=True if isinstance(hints, dict) and hints.get("readOnlyHint") is True else None,
        )
    return sorted(definitions.values(), key=lambda definition: definition.name), warnings


def alias(server: str, tool: str) -> str:
    """The model's name for a tool, `mcp__SERVER__TOOL`. It depends only on these names, and not on other tools.

    All the tools of a server have the same prefix, so that one rule can cover them.
    """
    prefix = f"mcp__{_fit(server, _MAX_SERVER_NAME, r'[^A-Za-z0-9_-]|_(?=_)|_$')}__"
    return prefix + _fit(tool, _MAX_NAME - len(prefix), r"[^A-Za-z0-9_-]")


def _fit(name: str, room: int, forbidden: str) -> str:
    """The name if it is valid, or else its valid part and a hash. One that looks hashed is hashed too, to stay
    distinct.
    """
    allowed = re.sub(forbidden, "-", name)
    if allowed == name and len(name) <= room and not re.search(r"-[0-9a-f]{8}$", name):
        return name
    return f"{allowed[: room - 9]}-{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:8]}"


def _adapt(schema: Any) -> tuple[Schema, list[str]]:
    """The schema as a plain object of draft 2020-12, and the optional arguments that were dropped for their names."""
    if not isinstance(schema, dict):
        raise ValueError("its schema is not an object")
    if len(json.dumps(schema, allow_nan=False)) > MAX_SCHEMA_BYTES:
        raise ValueError(f"its schema is over {MAX_SCHEMA_BYTES} bytes")
    try:
        for part in _parts(schema):
            _modernize(part)
    except (AttributeError, TypeError):
        pass  # A keyword has a value of the wrong type. The check below says which.
    try:
        # Formats go unchecked, since a pattern may be in a dialect that Python lacks.
        jsonschema.Draft202012Validator.check_schema(schema, format_checker=jsonschema.FormatChecker(()))
    except jsonschema.SchemaError as error:
        raise ValueError(f"its schema is not valid at {error.json_path}: {error.message}") from None
    flat = _flatten(schema, schema, itertools.count())
    if "object" not in flat.get("type", "object"):
        raise ValueError("its arguments are not an object")
    dropped = [name for name in flat["properties"] if not _ARGUMENT_NAME.fullmatch(name)]
    for name in dropped:
        if name in flat.get("required", ()):
            raise ValueError(f"providers refuse the name of its argument {name!r}")
        del flat["properties"][name]
    flat = {**{key: flat[key] for key in flat if key not in ("not", "enum", "const")}, "type": "object"}
    for part in _parts(flat):
        if "$ref" in part:
            _target(part["$ref"], flat)
    return flat, dropped


def _parts(schema: Any) -> Iterator[Schema]:
    if isinstance(schema, dict):
        yield schema
        for part in _DIALECT.subresources_of(schema):
            yield from _parts(part)


def _modernize(part: Schema) -> None:
    """Rewrite, in place, the keywords that older drafts and careless servers spell differently."""
    part.pop("$schema", None)
    if isinstance(part.get("items"), list):
        part["prefixItems"], part["items"] = part["items"], part.pop("additionalItems", {})
    if part.get("type") == "array":
        part.setdefault("items", {})  # OpenAI refuses an array without it.
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(part.get(exclusive), bool) and part.pop(exclusive) and bound in part:
            part[exclusive] = part.pop(bound)
    for keyword in ("required", "properties", "description"):
        if part.get(keyword, ()) is None:
            del part[keyword]


def _flatten(schema: Schema | bool, root: Schema, merged: Iterator[int]) -> Schema:
    """Merge a top-level reference or union, which providers refuse, into one object that allows at least as much."""
    # References that each point twice to the next one would make the number of parts grow exponentially.
    if next(merged) > _MAX_MERGED:
        raise ValueError(f"its schema combines over {_MAX_MERGED} parts at the top, or refers to itself there")
    if isinstance(schema, bool):
        return {"properties": {}}
    flat = {key: value for key, value in schema.items() if key not in ("$ref", "allOf", *_UNIONS)}
    properties, required = dict(schema.get("properties", {})), list(schema.get("required", ()))
    # Each group is a choice among its members.
    groups = [schema[key] for key in _UNIONS if key in schema] + [[part] for part in schema.get("allOf", ())]
    if "$ref" in schema:
        groups.append([_target(schema["$ref"], root)])
    for group in groups:
        members = [_flatten(member, root, merged) for member in group]
        for name in dict.fromkeys(name for member in members for name in member["properties"]):
            choices = [member["properties"][name] for member in members if name in member["properties"]]
            distinct = [choice for place, choice in enumerate(choices) if choice not in choices[:place]]
            properties.setdefault(name, distinct[0] if len(distinct) == 1 else {"anyOf": distinct})
        needs = [member.get("required", []) for member in members]
        required += [name for name in needs[0] if name not in required and all(name in need for need in needs)]
        if len(set(map(frozenset, needs))) > 1:
            options = " or ".join(f"({', '.join(need)})" for need in needs)
            flat["description"] = f"{flat.get('description', '')} Give {options}.".strip()
    return {**flat, "properties": properties, **({"required": required} if required else {})}


def _target(reference: str, root: Schema) -> Any:
    try:
        target = referencing.Registry().resolver_with_root(_DIALECT.create_resource(root)).lookup(reference).contents
    except referencing.exceptions.Unresolvable:
        target = None
    if not isinstance(target, dict | bool):
        raise ValueError(f"its schema refers to {reference!r}, which is not in it")
    return target
