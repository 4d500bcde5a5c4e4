"""The executors of the built-in tools."""

from ...store.blobs import BlobStore
from ..credentials import Credentials
from .base import Executor
from .bash import BashExecutor
from .sandbox import Sandbox
from .skills import SkillUseExecutor
from .view_image import ViewImageExecutor


def builtin_executors(store: BlobStore, credentials: Credentials, sandbox: Sandbox | None) -> list[Executor]:
    return [BashExecutor(credentials, sandbox), ViewImageExecutor(store, sandbox), SkillUseExecutor(sandbox)]
