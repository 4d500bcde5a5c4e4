"""Dawam: a durable, asynchronous agent harness on Temporal.

The imports below are the whole Python API. Type checkers follow them, but they never run: `__getattr__` imports each
name on its first use, so that `dawam --help` need not wait for Temporal's SDK to load. To export a name, add its import
and nothing else.
"""

import ast
import inspect
import sys
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import items as items
    from . import testing as testing
    from . import workflow as workflow
    from .activities.llm.base import Adapter as Adapter
    from .activities.llm.base import ProviderError as ProviderError
    from .activities.operations.base import Executor as Executor
    from .activities.operations.base import OperationManager as OperationManager
    from .activities.operations.base import ToolContext as ToolContext
    from .activities.operations.base import ToolError as ToolError
    from .activities.tools.function.executor import Deferred as Deferred
    from .activities.tools.images.attachments import Image as Image
    from .client.answers.typed import TypedAnswer as TypedAnswer
    from .client.client import Client as Client
    from .client.connection import ServerError as ServerError
    from .client.reading.finding import Page as Page
    from .client.schedules import Schedule as Schedule
    from .config import Config as Config
    from .frontends.web import asgi as asgi
    from .frontends.web.access import Access as Access
    from .plugin import Plugin as Plugin
    from .session.calls.operations import Assignment as Assignment
    from .session.calls.operations import Operation as Operation
    from .session.calls.operations import Outcome as Outcome
    from .session.calls.operations import Result as Result
    from .session.calls.operations import Work as Work
    from .session.context.builder import Context as Context
    from .session.context.builder import ContextBuilder as ContextBuilder
    from .session.context.builder import build_context as build_context
    from .session.context.messages import AssistantMessage as AssistantMessage
    from .session.context.messages import Reply as Reply
    from .session.context.messages import Request as Request
    from .session.context.messages import ToolCall as ToolCall
    from .session.context.messages import ToolDefinition as ToolDefinition
    from .session.context.messages import ToolMessage as ToolMessage
    from .session.context.messages import Usage as Usage
    from .session.context.messages import UserMessage as UserMessage
    from .session.errors import DawamError as DawamError
    from .session.errors import UnknownSessionError as UnknownSessionError
    from .session.errors import UsageError as UsageError
    from .session.inputs.state import Answer as Answer
    from .session.log.items import Item as Item
    from .session.settings.fields import Settings as Settings
    from .session.status import Status as Status
    from .session.summary import Summary as Summary
    from .store.blobs.base import BlobStore as BlobStore
    from .store.live import Live as Live
    from .tools import Agent as Agent
    from .tools import Tool as Tool
    from .tools import tool as tool
    from .translators.base import InvalidCallError as InvalidCallError
    from .translators.base import ModelTranslator as ModelTranslator
    from .worker import Worker as Worker


def _read_exports() -> dict[str, str | None]:
    """The module of each name in the block above. It is None for a name that is itself a module."""
    source = ast.parse(inspect.getsource(sys.modules[__name__]))
    block = next(statement for statement in source.body if isinstance(statement, ast.If))
    imports = [statement for statement in block.body if isinstance(statement, ast.ImportFrom)]
    return {alias.name: statement.module for statement in imports for alias in statement.names}


_EXPORTS = _read_exports()

if not TYPE_CHECKING:  # A type checker would take a computed list for an empty one.
    __all__ = sorted(name for name, module in _EXPORTS.items() if module)


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if module := _EXPORTS[name]:
        return getattr(_load(module), name)
    return _load(name)


def _load(module: str) -> ModuleType:
    """Import a submodule. Temporal's workflow sandbox could not load it anew, so it gets the process's own copy.

    A general library for lazy imports cannot do this, because the sandbox hooks `__import__` and not importlib.
    """
    passing_through: AbstractContextManager[None] = nullcontext()
    if "temporalio" in sys.modules:
        from temporalio.workflow import unsafe

        passing_through = unsafe.imports_passed_through()
    with passing_through:
        __import__(f"{__name__}.{module}")
    return sys.modules[f"{__name__}.{module}"]


if "temporalio" in sys.modules:
    from temporalio.workflow import unsafe as _unsafe

    # Load it now. The sandbox first imports a workflow's file with no deadline, but a workflow task has two seconds.
    if _unsafe.in_sandbox():
        _load("workflow")
