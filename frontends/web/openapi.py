"""The OpenAPI description, made from the table of routes. Pydantic supplies the schemas."""

import re
from collections.abc import Mapping
from functools import cache
from importlib.metadata import version
from typing import Any

from pydantic import TypeAdapter

from dawam.session.record import Record

from .routes import ROUTES, Route

Json = dict[str, Any]


class Problem(Record):
    error: str


@cache
def description() -> Json:
    schemas, definitions = _schemas()
    paths: dict[str, Json] = {}
    for route in ROUTES:
        paths.setdefault(route.path, {})[route.method.lower()] = _operation(route, schemas)
    return {
        "openapi": "3.1.0",
        "info": {"title": "Dawam", "version": version("dawam")},
        # The URL is relative to this document, so it is right wherever the app is mounted.
        "servers": [{"url": "."}],
        "security": [{"token": []}],
        "paths": paths,
        "components": {"schemas": definitions, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
    }


def _schemas() -> tuple[dict[Any, Json], Json]:
    """The schema of each type that a route takes or returns, and the definitions that those schemas refer to."""
    types: list[Any] = [Problem]
    for route in ROUTES:
        types += [one for one in (route.returns, route.body) if one and not isinstance(one, str)]
    schemas, shared = TypeAdapter.json_schemas(
        [(one, "validation", TypeAdapter(one)) for one in types], ref_template="#/components/schemas/{model}"
    )
    return {one: schema for (one, _), schema in schemas.items()}, shared["$defs"]


def _operation(route: Route, schemas: Mapping[Any, Json]) -> Json:
    def content(type_or_media_type: Any) -> Json:
        if isinstance(type_or_media_type, str):
            return {type_or_media_type: {}}
        return {"application/json": {"schema": schemas[type_or_media_type]}}

    operation: Json = {
        "operationId": route.handler.__name__,
        "description": route.handler.__doc__,
        "parameters": _parameters(route),
    }
    if route.body:
        operation["requestBody"] = {"required": True, "content": content(route.body)}
    operation["responses"] = {
        str(route.status): {"description": "Success", "content": content(route.returns)},
        "default": {"description": "A refusal, with its cause", "content": content(Problem)},
    }
    return operation


def _parameters(route: Route) -> list[Json]:
    parameters: list[Json] = []
    for name in re.findall(r"{(\w+)}", route.path):
        parameters.append({"name": name, "in": "path", "required": True, "schema": {"type": "string"}})
    if route.query:
        for name, schema in route.query.model_json_schema()["properties"].items():
            parameters.append({"name": name, "in": "query", "schema": schema})
    return parameters
