"""The OpenAPI description, made from the routes and the models that they read and write."""

import re
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any, Literal

from pydantic import TypeAdapter

from dawam.session.record import Record

from .routes import Route


class Problem(Record):
    error: str


def describe(routes: Sequence[Route]) -> dict[str, Any]:
    mode: Literal["validation"] = "validation"
    kinds = [Problem, *(kind for one in routes for kind in (one.gives, one.body) if kind and not isinstance(kind, str))]
    schemas, shared = TypeAdapter.json_schemas(
        [(kind, mode, TypeAdapter(kind)) for kind in kinds], ref_template="#/components/schemas/{model}"
    )

    def content(kind: Any) -> dict[str, Any]:
        return {
            "content": {kind: {}} if isinstance(kind, str) else {"application/json": {"schema": schemas[kind, mode]}}
        }

    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        paths.setdefault(route.path, {})[route.method.lower()] = {
            "operationId": route.handle.__name__,
            "description": route.handle.__doc__,
            "parameters": _parameters(route),
            **({"requestBody": {"required": True, **content(route.body)}} if route.body else {}),
            "responses": {
                str(route.status): {"description": "Success", **content(route.gives)},
                "default": {"description": "A refusal, with its cause", **content(Problem)},
            },
        }
    return {
        "openapi": "3.1.0",
        "info": {"title": "Dawam", "version": version("dawam")},
        # Relative to this document, so that it holds wherever the app is mounted.
        "servers": [{"url": "."}],
        "security": [{"token": []}],
        "paths": paths,
        "components": {"schemas": shared["$defs"], "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
    }


def _parameters(route: Route) -> list[dict[str, Any]]:
    in_query = route.query.model_json_schema()["properties"] if route.query else {}
    return [
        *(
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in re.findall(r"{(\w+)}", route.path)
        ),
        *({"name": name, "in": "query", "schema": schema} for name, schema in in_query.items()),
    ]
