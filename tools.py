"""A host's own tools: a translator together with the executors of its operations."""

import inspect
import pkgutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin, overload

from pydantic import BaseModel, Field, PydanticUserError, create_model

from .activities.operations.base import Executor, ToolContext
from .activities.operations.function import Bind, FunctionExecutor
from .session.errors import UsageError
from .translators.base import Translator
from .translators.function import FunctionTranslator


@dataclass(frozen=True)
class Tool:
    translator: Translator
    executors: Sequence[Executor] = ()
    needs_approval: bool = False


@overload
def tool(function: Callable[..., Any], /) -> Tool: ...
@overload
def tool(
    *, name: str | None = None, retry_safe: bool = False, needs_approval: bool = False
) -> Callable[[Callable[..., Any]], Tool]: ...
def tool(
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    retry_safe: bool = False,
    needs_approval: bool = False,
) -> Tool | Callable[[Callable[..., Any]], Tool]:
    """Make a tool of a typed function, sync or async. Its docstring describes it to the model.

    Its parameters are the arguments, or else its one parameter is a pydantic model of them. A parameter of type
    ToolContext is filled in by the worker. The function runs at most once for a call unless it is `retry_safe`.
    """
    make = partial(_function_tool, name=name, retry_safe=retry_safe, needs_approval=needs_approval)
    return make(function) if function else make


def _function_tool(function: Callable[..., Any], *, name: str | None, retry_safe: bool, needs_approval: bool) -> Tool:
    inner, bound = (function.func, function.keywords) if isinstance(function, partial) else (function, {})
    name = name or getattr(inner, "__name__", None) or type(inner).__name__
    try:
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError("it must return its result, not yield it")
        parameters = inspect.signature(function, eval_str=True).parameters.values()
        arguments, bind = _read_parameters(name, inner.__module__, [one for one in parameters if one.name not in bound])
        translator = FunctionTranslator(name, inspect.getdoc(inner) or "", arguments, retry_safe=retry_safe)
        _check_schema(translator.definition.parameters)
    except (NameError, TypeError, PydanticUserError) as error:
        raise UsageError(f"tool {name}: {str(error).splitlines()[0]}") from None
    return Tool(translator, [FunctionExecutor(f"function/{name}", function, arguments, bind)], needs_approval)


def _read_parameters(name: str, module: str, parameters: Sequence[inspect.Parameter]) -> tuple[type[BaseModel], Bind]:
    for one in parameters:
        if one.annotation is one.empty or one.kind not in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY):
            raise TypeError(f"the parameter {one.name!r} must be a named one with a type")
    contexts = [one.name for one in parameters if _is_context(one.annotation)]
    given = [one for one in parameters if one.name not in contexts]
    whole = len(given) == 1 and inspect.isclass(given[0].annotation) and issubclass(given[0].annotation, BaseModel)
    # By alias, since pydantic keeps names such as `schema` and `_id` for itself.
    fields: dict[str, Any] = {
        f"field_{one.name}": (
            Annotated[one.annotation, Field(alias=one.name)],
            ... if one.default is one.empty else one.default,
        )
        for one in given
    }

    def bind(call: BaseModel, context: ToolContext) -> dict[str, Any]:
        values = {one.name: call if whole else getattr(call, f"field_{one.name}") for one in given}
        return values | dict.fromkeys(contexts, context)

    return given[0].annotation if whole else create_model(name, __module__=module, **fields), bind


def _is_context(hint: Any) -> bool:
    wraps_another = get_origin(hint) in (Annotated, Union, UnionType)
    return hint is ToolContext or (wraps_another and any(map(_is_context, get_args(hint))))


def _check_schema(schema: dict[str, Any]) -> None:
    if schema.get("type") != "object":
        raise TypeError("providers take only an object as a tool's arguments")
    if ToolContext.__name__ in schema.get("$defs", {}):
        raise TypeError("ToolContext must be a parameter of its own, or the model could set it")


def check_tools(tools: Sequence[Tool]) -> None:
    names, executors = set[str](), dict[str, Executor]()
    for one in tools:
        if not isinstance(one, Tool):
            raise UsageError(f"{getattr(one, '__name__', one)!r} is not a tool. Use @tool, or Tool(translator, ...)")
        if (name := one.translator.definition.name) in names:
            raise UsageError(f"two tools are named {name!r}")
        names.add(name)
        for executor in one.executors:
            if executors.setdefault(executor.type, executor) is not executor:
                raise UsageError(f"two executors have the type {executor.type!r}. Rename one, or share one instance")


def load_tools(reference: str) -> list[Tool]:
    """The tool, or list of tools, that `module:attribute` names. The module may be in the current folder."""
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    try:
        found = pkgutil.resolve_name(reference)
    except Exception as error:
        raise UsageError(f"cannot load the tools {reference!r}: {type(error).__name__}: {error}") from None
    tools = list(found) if isinstance(found, list | tuple) else [found]
    if not all(isinstance(one, Tool) for one in tools):
        raise UsageError(f"{reference!r} is not a tool or a list of tools. Name it as module:attribute, and use @tool")
    return tools
