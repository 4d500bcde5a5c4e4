"""Dawam: a durable, asynchronous agent harness on Temporal.

These names are its whole Python API. Each is imported on its first use, so that `dawam --help` need not wait for
Temporal's SDK to load. To export a name, add it to `_EXPORTS`, and to the imports that type checkers follow.
"""

import sys
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import items as items
    from . import testing as testing
    from . import workflow as workflow
    from .activities.hooks.base import Hold as Hold
    from .activities.hooks.base import Hooks as Hooks
    from .activities.hooks.base import Refuse as Refuse
    from .activities.hooks.base import Send as Send
    from .activities.llm.base import Adapter as Adapter
    from .activities.llm.base import ProviderError as ProviderError
    from .activities.operations.base import Executor as Executor
    from .activities.operations.base import OperationManager as OperationManager
    from .activities.operations.base import ToolContext as ToolContext
    from .activities.operations.base import ToolError as ToolError
    from .activities.tools.function.executor import Deferred as Deferred
    from .activities.tools.images.attachments import Image as Image
    from .backtests.report import Report as Report
    from .backtests.running import backtest as backtest
    from .client.answers.typed import TypedAnswer as TypedAnswer
    from .client.client import Client as Client
    from .client.connection import ServerError as ServerError
    from .client.erasing import Erasure as Erasure
    from .client.files import Download as Download
    from .client.reading.finding import Page as Page
    from .client.reading.requests import PastRequest as PastRequest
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
    from .session.files import FileRef as FileRef
    from .session.hooks.protocol import Call as Call
    from .session.hooks.protocol import Event as Event
    from .session.hooks.protocol import SessionInfo as SessionInfo
    from .session.inputs.content import FilePart as FilePart
    from .session.inputs.state import Answer as Answer
    from .session.log.items import Item as Item
    from .session.replay.differences import Difference as Difference
    from .session.settings.fields import Settings as Settings
    from .session.status import Status as Status
    from .session.summary import Summary as Summary
    from .store.blobs.base import BlobStore as BlobStore
    from .store.blobs.files import File as File
    from .store.live import Live as Live
    from .tools import Agent as Agent
    from .tools import Tool as Tool
    from .tools import tool as tool
    from .translators.base import InvalidCallError as InvalidCallError
    from .translators.base import ModelTranslator as ModelTranslator
    from .worker import Worker as Worker


_SUBMODULES = ("items", "testing", "workflow")
_EXPORTS = {
    "activities.hooks.base": "Hold Hooks Refuse Send",
    "activities.llm.base": "Adapter ProviderError",
    "activities.operations.base": "Executor OperationManager ToolContext ToolError",
    "activities.tools.function.executor": "Deferred",
    "activities.tools.images.attachments": "Image",
    "backtests.report": "Report",
    "backtests.running": "backtest",
    "client.answers.typed": "TypedAnswer",
    "client.client": "Client",
    "client.connection": "ServerError",
    "client.erasing": "Erasure",
    "client.files": "Download",
    "client.reading.finding": "Page",
    "client.reading.requests": "PastRequest",
    "client.schedules": "Schedule",
    "config": "Config",
    "frontends.web": "asgi",
    "frontends.web.access": "Access",
    "plugin": "Plugin",
    "session.calls.operations": "Assignment Operation Outcome Result Work",
    "session.context.builder": "Context ContextBuilder build_context",
    "session.context.messages": "AssistantMessage Reply Request ToolCall ToolDefinition ToolMessage Usage UserMessage",
    "session.errors": "DawamError UnknownSessionError UsageError",
    "session.files": "FileRef",
    "session.inputs.content": "FilePart",
    "session.hooks.protocol": "Call Event SessionInfo",
    "session.inputs.state": "Answer",
    "session.log.items": "Item",
    "session.replay.differences": "Difference",
    "session.settings.fields": "Settings",
    "session.status": "Status",
    "session.summary": "Summary",
    "store.blobs.base": "BlobStore",
    "store.blobs.files": "File",
    "store.live": "Live",
    "tools": "Agent Tool tool",
    "translators.base": "InvalidCallError ModelTranslator",
    "worker": "Worker",
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names.split()}

if not TYPE_CHECKING:  # A type checker would take a computed list for an empty one.
    __all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return _load(name)
    if name in _MODULE_OF:
        return getattr(_load(_MODULE_OF[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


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
