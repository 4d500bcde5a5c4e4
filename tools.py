"""An application's own tools, each a translator together with the executors of its operations, and its agents."""

import inspect
import pkgutil
import re
import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from datetime import timedelta
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any, TypedDict, Unpack, overload

from pydantic import BaseModel, PydanticUserError, TypeAdapter, ValidationError

from .activities.operations.base import Executor
from .activities.tools.function.executor import FunctionExecutor
from .activities.tools.function.parameters import Parameters
from .session.errors import UsageError
from .session.record import explain
from .session.settings.configuration import AgentDefinition
from .store.blobs.base import BlobStore
from .translators.base import Translator
from .translators.registry import Predicate
from .translators.tools.function import FunctionTranslator


@dataclass(frozen=True)
class Tool:
    translator: Translator
    executors: Sequence[Executor] = ()
    needs_approval: bool = False
    holds: Predicate | None = field(default=None, kw_only=True)
    """Says which calls need approval, if only some do. `tool` makes it."""


@dataclass(frozen=True)
class Agent:
    """A specialist that the model can hand a task to. What is left out is as the parent session has it."""

    name: str
    _: KW_ONLY
    description: str
    """Tells the model when to use it."""
    system_prompt: str | None = None
    tools: Sequence[str] | None = None
    """Names or globs. It gets those of its parent's tools that match."""
    model: str | None = None
    output: type[BaseModel] | None = None
    """Its answer is JSON that this model accepts."""
    max_turns: int | None = None


class _Options(TypedDict, total=False):
    name: str | None
    retry_safe: bool
    needs_approval: bool | Callable[..., object]
    version: int
    timeout: float | timedelta | None


@overload
def tool(function: Callable[..., Any], /, **options: Unpack[_Options]) -> Tool: ...
@overload
def tool(**options: Unpack[_Options]) -> Callable[[Callable[..., Any]], Tool]: ...
def tool(
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    retry_safe: bool = False,
    needs_approval: bool | Callable[..., object] = False,
    version: int = 1,
    timeout: float | timedelta | None = None,
) -> Tool | Callable[[Callable[..., Any]], Tool]:
    """Make a tool of a typed function or method, sync or async. Its docstring describes it to the model.

    Its parameters are the arguments, or else its one parameter is a pydantic model of them. A parameter of type
    ToolContext is filled in by the worker. The function runs at most once for a call unless it is `retry_safe`.
    `needs_approval` may be a quick function without I/O, which takes any of the tool's parameters by name.
    Raise `version` when the arguments come to mean something else: a call made under another version is not run.
    """

    def make(function: Callable[..., Any]) -> Tool:
        inner, bound = (function.func, function.keywords) if isinstance(function, partial) else (function, {})
        called = name or getattr(inner, "__name__", None) or type(inner).__name__
        try:
            seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
            _check_function(function, version, seconds)
            given = inspect.signature(function, eval_str=True).parameters.values()
            parameters = Parameters(called, inner.__module__, [one for one in given if one.name not in bound])
            translator = FunctionTranslator(
                called, inspect.getdoc(inner) or "", parameters.arguments, retry_safe=retry_safe, version=version
            )
            _check_schema(translator.definition.parameters)
            holds = parameters.predicate(needs_approval) if callable(needs_approval) else None
        except (NameError, TypeError, PydanticUserError) as error:
            raise UsageError(f"tool {called}: {str(error).splitlines()[0]}") from None
        executor = FunctionExecutor(called, translator.work, function, parameters, seconds)
        return Tool(translator, [executor], holds is None and bool(needs_approval), holds=holds)

    return make(function) if function else make


def _check_function(function: Callable[..., Any], version: object, seconds: object) -> None:
    if type(version) is not int or version < 1:
        raise TypeError(f"its version must be a whole number from 1 up, not {version!r}")
    if seconds is not None and not (isinstance(seconds, int | float) and seconds > 0):
        raise TypeError(f"its timeout must be a timedelta or a number of seconds above 0, not {seconds!r}")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError("it must return its result, not yield it")


def _check_schema(schema: dict[str, Any]) -> None:
    if schema.get("type") != "object":
        raise TypeError("providers take only an object as a tool's arguments")
    if any(re.fullmatch(r"ToolContext(_.*_)?", name) for name in schema.get("$defs", {})):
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


def executors_of(tools: Sequence[Tool], store: BlobStore) -> list[Executor]:
    executors = [executor for one in tools for executor in one.executors]
    return [replace(one, store=store) if isinstance(one, FunctionExecutor) else one for one in executors]


def context_types(tools: Sequence[Tool]) -> list[TypeAdapter[Any]]:
    functions = [executor for one in tools for executor in one.executors if isinstance(executor, FunctionExecutor)]
    return [kind for one in functions for kind in one.parameters.context_types]


def define_agents(agents: Sequence[Agent], known: Collection[str] | None) -> list[AgentDefinition]:
    """`known` has the names of the worker's tools, if they are all known."""
    defined: dict[str, AgentDefinition] = {}
    for agent in agents:
        if not isinstance(agent, Agent):
            raise UsageError(f"{agent!r} is not an agent. Use dawam.Agent(name, description=...)")
        fields = {name: value for name, value in vars(agent).items() if name != "output"}
        try:
            schema = agent.output.model_json_schema() if agent.output else None
            definition = AgentDefinition(**fields, output_schema=schema)
        except ValidationError as error:
            raise UsageError(f"agent {agent.name}: {explain(error)}") from None
        except (AttributeError, PydanticUserError):
            raise UsageError(f"agent {agent.name}: its output must be a pydantic model with a JSON Schema") from None
        if not agent.name.strip() or agent.name in defined:
            raise UsageError(f"each agent needs a name of its own, and {agent.name!r} is none")
        for pattern in definition.tools or ():
            if known is not None and not any(fnmatchcase(name, pattern) for name in known):
                raise UsageError(f"agent {agent.name}: there is no tool {pattern!r}. There are: {', '.join(known)}")
        defined[agent.name] = definition
    return list(defined.values())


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
