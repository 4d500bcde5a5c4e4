"""The executors of the built-in tools."""

from ...store.blobs import BlobStore
from ..credentials import Credentials
from ..sandbox.sandboxes import Sandboxes
from .base import Executor
from .bash import BashExecutor
from .running import BashInputExecutor, BashOutputExecutor
from .skills import SkillUseExecutor
from .text_files import EditExecutor, ReadExecutor, WriteExecutor
from .view_image import ViewImageExecutor


def builtin_executors(store: BlobStore, credentials: Credentials, sandboxes: Sandboxes) -> list[Executor]:
    return [
        BashExecutor(credentials, sandboxes),
        BashOutputExecutor(),
        BashInputExecutor(sandboxes),
        ReadExecutor(credentials, sandboxes),
        EditExecutor(credentials, sandboxes),
        WriteExecutor(credentials, sandboxes),
        ViewImageExecutor(store, sandboxes),
        SkillUseExecutor(sandboxes),
    ]
