"""Dawam: a durable, asynchronous agent harness on Temporal. These names are its whole Python API."""

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import items as items
    from . import testing as testing
    from . import workflow as workflow
    from .activities.llm.base import Adapter, ProviderError
    from .activities.operations.base import Executor, OperationManager, ToolContext, ToolError
    from .activities.tools.function.executor import Deferred
    from .activities.tools.images.attachments import Image
    from .client.client import Client
    from .client.connection import ServerError
    from .client.finding import Page
    from .client.schedules import Schedule
    from .client.typed import TypedAnswer
    from .config import Config
    from .frontends.web import asgi
    from .frontends.web.access import Access
    from .plugin import Plugin
    from .session.calls.operations import Assignment, Operation, Outcome, Result, Work
    from .session.context.builder import Context, ContextBuilder, build_context
    from .session.context.messages import (
        AssistantMessage,
        Reply,
        Request,
        ToolCall,
        ToolDefinition,
        ToolMessage,
        Usage,
        UserMessage,
    )
    from .session.errors import DawamError, UnknownSessionError, UsageError
    from .session.inputs.state import Answer
    from .session.log.items import Item
    from .session.settings.fields import Settings
    from .session.status import Status
    from .session.summary import Summary
    from .store.blobs.base import BlobStore
    from .store.live import Live
    from .tools import Agent, Tool, tool
    from .translators.base import InvalidCallError, ModelTranslator
    from .worker import Worker

# Imported on first use, so that `dawam --help` need not wait for Temporal's client.
_MODULES = {
    "activities.llm.base": "Adapter ProviderError",
    "activities.operations.base": "Executor OperationManager ToolContext ToolError",
    "activities.tools.function.executor": "Deferred",
    "activities.tools.images.attachments": "Image",
    "client.client": "Client",
    "client.connection": "ServerError",
    "client.finding": "Page",
    "client.schedules": "Schedule",
    "client.typed": "TypedAnswer",
    "config": "Config",
    "frontends.web": "asgi",
    "frontends.web.access": "Access",
    "plugin": "Plugin",
    "session.calls.operations": "Assignment Operation Outcome Result Work",
    "session.inputs.state": "Answer",
    "session.context.builder": "Context ContextBuilder build_context",
    "session.context.messages": "AssistantMessage Reply Request ToolCall ToolDefinition ToolMessage Usage UserMessage",
    "session.errors": "DawamError UnknownSessionError UsageError",
    "session.log.items": "Item",
    "session.settings.fields": "Settings",
    "session.status": "Status",
    "session.summary": "Summary",
    "store.blobs.base": "BlobStore",
    "store.live": "Live",
    "tools": "Agent Tool tool",
    "translators.base": "InvalidCallError ModelTranslator",
    "worker": "Worker",
}

__all__ = [
    "Access",
    "Adapter",
    "Agent",
    "Answer",
    "Assignment",
    "AssistantMessage",
    "BlobStore",
    "Client",
    "Config",
    "Context",
    "ContextBuilder",
    "DawamError",
    "Deferred",
    "Executor",
    "Image",
    "InvalidCallError",
    "Item",
    "Live",
    "ModelTranslator",
    "Operation",
    "OperationManager",
    "Outcome",
    "Page",
    "Plugin",
    "ProviderError",
    "Reply",
    "Request",
    "Result",
    "Schedule",
    "ServerError",
    "Settings",
    "Status",
    "Summary",
    "Tool",
    "ToolCall",
    "ToolContext",
    "ToolDefinition",
    "ToolError",
    "ToolMessage",
    "TypedAnswer",
    "UnknownSessionError",
    "Usage",
    "UsageError",
    "UserMessage",
    "Work",
    "Worker",
    "asgi",
    "build_context",
    "tool",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name in ("items", "testing", "workflow"):
        return _load(name)
    for module, names in _MODULES.items():
        if name in names.split():
            return getattr(_load(module), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def _load(module: str) -> Any:
    """Temporal's workflow sandbox is given the process's own module, since it could not import all that we do."""
    passing_through: AbstractContextManager[None] = nullcontext()
    if "temporalio" in sys.modules:
        from temporalio.workflow import unsafe

        passing_through = unsafe.imports_passed_through()
    with passing_through:
        # The sandbox hooks this function, and not importlib's.
        __import__(f"{__name__}.{module}")
    return sys.modules[f"{__name__}.{module}"]


if "temporalio" in sys.modules:
    from temporalio.workflow import unsafe as _unsafe

    # The sandbox first imports a workflow's file with no deadline, while a workflow task has two seconds.
    if _unsafe.in_sandbox():
        _load("workflow")
