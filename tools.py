"""A host's own tools: a translator together with the executors of its operations."""

import inspect
import pkgutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, get_type_hints, overload

from pydantic import BaseModel, create_model

from .activities.operations.base import Executor, ToolContext
from .activities.operations.function import FunctionExecutor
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
    name = name or function.__name__
    hints = get_type_hints(function, include_extras=True)
    fields: dict[str, Any] = {}
    for parameter in inspect.signature(function).parameters.values():
        if parameter.name not in hints or parameter.kind not in (
            parameter.POSITIONAL_OR_KEYWORD,
            parameter.KEYWORD_ONLY,
        ):
            raise UsageError(f"tool {name}: the parameter {parameter.name!r} must be a named one with a type")
        if hints[parameter.name] is not ToolContext:
            fields[parameter.name] = (
                hints[parameter.name],
                ... if parameter.default is parameter.empty else parameter.default,
            )
    contexts = [parameter for parameter, hint in hints.items() if hint is ToolContext and parameter != "return"]
    only = next(iter(fields.values()))[0] if len(fields) == 1 else None
    whole = inspect.isclass(only) and issubclass(only, BaseModel)
    arguments: type[BaseModel] = only if whole and only else create_model(name, **fields)

    def bind(call: BaseModel, context: ToolContext) -> dict[str, Any]:
        return (dict.fromkeys(fields, call) if whole else dict(call)) | dict.fromkeys(contexts, context)

    translator = FunctionTranslator(name, inspect.getdoc(function) or "", arguments, retry_safe=retry_safe)
    return Tool(translator, [FunctionExecutor(f"function/{name}", function, arguments, bind)], needs_approval)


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
