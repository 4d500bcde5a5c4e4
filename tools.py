"""An application's own tools and agents: `tool`, `Tool` and `Agent`, and the checks that a worker makes of them."""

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
    """A tool that a worker can offer to the model. The usual way to make one is `@tool`."""

    translator: Translator
    """Describes the tool to the model, turns a call into operations, and turns their outcomes into its result."""
    executors: Sequence[Executor] = ()
    """These run the operations, on the worker that holds the workspace."""
    needs_approval: bool = False
    """Whether every call is held for approval."""
    holds: Predicate | None = field(default=None, kw_only=True)
    """Decides which calls are held, if only some are. `tool` makes it from a function given as `needs_approval`."""


@dataclass(frozen=True)
class Agent:
    """A subagent to which the model can hand a task. A field that is None is inherited from the parent session."""

    name: str
    _: KW_ONLY
    description: str
    """Tells the model when to use this agent."""
    system_prompt: str | None = None
    tools: Sequence[str] | None = None
    """Names or globs. The agent gets those of its parent's tools that match."""
    model: str | None = None
    output: type[BaseModel] | None = None
    """The agent must answer with JSON that this pydantic model accepts."""
    max_turns: int | None = None


class _Options(TypedDict, total=False):
    name: str | None
    retry_safe: bool
    read_only: bool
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
    read_only: bool = False,
    needs_approval: bool | Callable[..., object] = False,
    version: int = 1,
    timeout: float | timedelta | None = None,
) -> Tool | Callable[[Callable[..., Any]], Tool]:
    """Make a tool from a typed function or method, sync or async. Its docstring describes the tool to the model.

    The function's parameters are the tool's arguments. Alternatively, its only parameter is a pydantic model of them.
    The worker fills in a parameter of type `ToolContext`, and the model does not see it.

    Args:
        name: The tool's name. By default it is the function's.
        retry_safe: Lets the function run again for the same call if its worker dies. Otherwise it runs at most once.
        read_only: Says that the function changes nothing, so that it may run during a plan.
        needs_approval: True holds every call for approval. A function decides for each call. It takes any of the
            tool's parameters by name, and must be quick and do no I/O.
        version: Increase it when the arguments change their meaning. A call made under another version is not run.
        timeout: How long a call may take, in seconds or as a timedelta.
    """

    def make(function: Callable[..., Any]) -> Tool:
        inner = function.func if isinstance(function, partial) else function
        bound = function.keywords if isinstance(function, partial) else {}
        tool_name = name or getattr(inner, "__name__", None) or type(inner).__name__
        try:
            seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
            _check_function(function, version, seconds)
            given = inspect.signature(function, eval_str=True).parameters.values()
            parameters = Parameters(tool_name, inner.__module__, [one for one in given if one.name not in bound])
            translator = FunctionTranslator(
                tool_name,
                inspect.getdoc(inner) or "",
                parameters.arguments,
                retry_safe=retry_safe,
                version=version,
                read_only=read_only,
            )
            _check_schema(translator.definition.parameters)
            holds = parameters.predicate(needs_approval) if callable(needs_approval) else None
        except (NameError, TypeError, PydanticUserError) as error:
            raise UsageError(f"tool {tool_name}: {str(error).splitlines()[0]}") from None
        executor = FunctionExecutor(tool_name, translator.work, function, parameters, seconds)
        holds_every_call = holds is None and bool(needs_approval)
        return Tool(translator, [executor], holds_every_call, holds=holds)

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
    """Refuse anything that is not a tool, two tools of one name, and two executors of one type."""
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
    """The executors of these tools. Those of function tools are given the worker's blob store."""
    executors = [executor for one in tools for executor in one.executors]
    return [replace(one, store=store) if isinstance(one, FunctionExecutor) else one for one in executors]


def context_types(tools: Sequence[Tool]) -> list[TypeAdapter[Any]]:
    """The types that function tools declare for a session's `context`."""
    functions = [executor for one in tools for executor in one.executors if isinstance(executor, FunctionExecutor)]
    return [kind for one in functions for kind in one.parameters.context_types]


def define_agents(agents: Sequence[Agent], known: Collection[str] | None) -> list[AgentDefinition]:
    """Check the agents, and return their definitions. `known` names the worker's tools, unless some are unknown."""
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
            raise UsageError(f"each agent needs a name of its own, but {agent.name!r} is blank or already taken")
        for pattern in definition.tools or ():
            if known is not None and not any(fnmatchcase(name, pattern) for name in known):
                raise UsageError(f"agent {agent.name}: there is no tool {pattern!r}. There are: {', '.join(known)}")
        defined[agent.name] = definition
    return list(defined.values())


def load_attribute(reference: str, what: str) -> object:
    """Import what `module:attribute` names. The module may be in the current folder."""
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    try:
        return pkgutil.resolve_name(reference)
    except Exception as error:
        raise UsageError(f"cannot load the {what} {reference!r}: {type(error).__name__}: {error}") from None


def load_tools(reference: str) -> list[Tool]:
    found = load_attribute(reference, "tools")
    tools: list[Any] = list(found) if isinstance(found, list | tuple) else [found]
    if not all(isinstance(one, Tool) for one in tools):
        raise UsageError(f"{reference!r} is not a tool or a list of tools. Name it as module:attribute, and use @tool")
    return tools
