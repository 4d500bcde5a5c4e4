"""Mapping a function's parameters to a tool's arguments and context, and binding them for a call."""

import inspect
import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import BaseModel, Field, TypeAdapter, create_model

from dawam.activities.operations.base import ToolContext
from dawam.session.calls.tools import CallInfo
from dawam.translators.base import extra_of
from dawam.translators.registry import Predicate


class Parameters:
    """A function's parameters. Those of type `ToolContext` get the context, and the model gives the others.

    If the others are just one pydantic model, its fields are the tool's arguments.
    """

    def __init__(self, tool: str, module: str, parameters: Sequence[inspect.Parameter]) -> None:
        """Raises TypeError for a parameter that a tool cannot have."""
        for one in parameters:
            if one.annotation is one.empty or not _is_named(one):
                raise TypeError(f"the parameter {one.name!r} must be a named one with a type")
        self._contexts = {one.name: kind for one in parameters if (kind := _context_type(one.annotation))}
        self.context_types = [kind for kind in self._contexts.values() if isinstance(kind, TypeAdapter)]
        self._given = given = [one for one in parameters if one.name not in self._contexts]
        only = given[0].annotation if len(given) == 1 else None
        self._takes_model = inspect.isclass(only) and issubclass(only, BaseModel)
        # The names are aliases, since pydantic reserves field names such as `schema` and `_id`.
        fields: dict[str, Any] = {
            f"field_{one.name}": (
                Annotated[one.annotation, Field(alias=one.name)],
                ... if one.default is one.empty else one.default,
            )
            for one in given
        }
        self.arguments: type[BaseModel] = (
            given[0].annotation if self._takes_model else create_model(tool, __module__=module, **fields)
        )

    def bind(self, call: BaseModel, context: ToolContext) -> dict[str, Any]:
        """The function's keyword arguments. Raises ValidationError if the context is not of its declared type."""
        values = {one.name: call if self._takes_model else getattr(call, f"field_{one.name}") for one in self._given}
        for name, kind in self._contexts.items():
            is_typed = isinstance(kind, TypeAdapter)
            values[name] = replace(context, context=_validate_context(kind, context.context)) if is_typed else context
        return values

    def predicate(self, function: Callable[..., object]) -> Predicate:
        """Wrap a `needs_approval` function, so that it gets the parameters that it names.

        Raises TypeError unless each of its required parameters is one of the tool's, or a field of the tool's one
        model.
        """
        known = [*(one.name for one in self._given), *self._contexts]
        fields = [name for name in self.arguments.model_fields if self._takes_model and name not in known]
        wanted = inspect.signature(function).parameters.values()
        if inspect.iscoroutinefunction(function):
            raise TypeError("needs_approval runs in workflow code, so it cannot be async")
        for one in wanted:
            is_needed = one.default is one.empty and one.kind != one.VAR_KEYWORD
            if is_needed and not (_is_named(one) and one.name in known + fields):
                raise TypeError(
                    f"needs_approval takes {one.name!r}, but the tool has only: {', '.join(known + fields)}"
                )
        takes_all = any(one.kind == one.VAR_KEYWORD for one in wanted)
        names = known if takes_all else [one.name for one in wanted if one.name in known + fields]

        def needs_approval(arguments: dict[str, Any], circumstances: CallInfo) -> bool:
            call = self.arguments.model_validate_json(json.dumps(arguments), extra=extra_of(self.arguments))
            context = ToolContext(
                "",
                circumstances.session,
                Path(circumstances.workspace),
                circumstances.context,
                circumstances.call_id,
                circumstances.input_id,
            )
            values = {name: getattr(call, name) for name in fields} | self.bind(call, context)
            return bool(function(**{name: values[name] for name in names}))

        return needs_approval


def _validate_context(kind: Any, context: object) -> Any:
    """Validate by way of JSON, the form in which it was sent, so that a strict model accepts a date or a UUID."""
    return kind.validate_json(json.dumps(context))


def _is_named(parameter: inspect.Parameter) -> bool:
    return parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)


def _context_type(hint: Any) -> TypeAdapter[Any] | bool:
    """The adapter for `T` in `ToolContext[T]`, True for a bare `ToolContext`, and False for any other type."""
    if get_origin(hint) is ToolContext:
        return TypeAdapter(get_args(hint)[0])
    if get_origin(hint) in (Annotated, Union, UnionType):
        return next(filter(None, map(_context_type, get_args(hint))), False)
    return hint is ToolContext
