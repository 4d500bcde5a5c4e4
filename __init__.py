"""Dawam: a durable, asynchronous agent harness on Temporal. These names are its whole Python API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .activities.llm.base import Adapter, ProviderError
    from .activities.operations.base import Executor, OperationManager, ToolContext
    from .client import Client
    from .config import Config
    from .connection import ServerError
    from .session.context import Context, ContextBuilder, build_context
    from .session.errors import DawamError, UnknownSessionError, UsageError
    from .session.items import Item
    from .session.messages import (
        AssistantMessage,
        Reply,
        Request,
        ToolCall,
        ToolDefinition,
        ToolMessage,
        Usage,
        UserMessage,
    )
    from .session.operations import Assignment, Operation, Outcome, Result, Work
    from .session.settings import Settings
    from .session.state import Answer
    from .session.status import Status
    from .store.blobs import BlobStore
    from .store.live import Live
    from .tools import Tool, tool
    from .translators.base import InvalidCallError, ModelTranslator
    from .worker import Worker

# Imported on first use, so that `dawam --help` need not wait for Temporal's client.
_MODULES = {
    "activities.llm.base": "Adapter ProviderError",
    "activities.operations.base": "Executor OperationManager ToolContext",
    "client": "Client",
    "config": "Config",
    "connection": "ServerError",
    "session.context": "Context ContextBuilder build_context",
    "session.errors": "DawamError UnknownSessionError UsageError",
    "session.items": "Item",
    "session.messages": "AssistantMessage Reply Request ToolCall ToolDefinition ToolMessage Usage UserMessage",
    "session.operations": "Assignment Operation Outcome Result Work",
    "session.settings": "Settings",
    "session.state": "Answer",
    "session.status": "Status",
    "store.blobs": "BlobStore",
    "store.live": "Live",
    "tools": "Tool tool",
    "translators.base": "InvalidCallError ModelTranslator",
    "worker": "Worker",
}

__all__ = [
    "Adapter", "Answer", "Assignment", "AssistantMessage", "BlobStore", "Client", "Config", "Context", "ContextBuilder",
    "DawamError", "Executor", "InvalidCallError", "Item", "Live", "ModelTranslator", "Operation", "OperationManager",
    "Outcome", "ProviderError", "Reply", "Request", "Result", "ServerError", "Settings", "Status", "Tool", "ToolCall",
    "ToolContext", "ToolDefinition", "ToolMessage", "UnknownSessionError", "Usage", "UsageError", "UserMessage", "Work",
    "Worker", "build_context", "tool",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names.split():
            return getattr(import_module(f".{module}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
