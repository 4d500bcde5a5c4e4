"""The executors of the built-in tools."""

from dawam.activities.credentials import Credentials
from dawam.activities.operations.base import Executor
from dawam.activities.sandbox.factory import Sandboxes
from dawam.store.blobs.base import BlobStore

from .bash.executors import BashExecutor, BashInputExecutor, BashOutputExecutor
from .files.executors import EditExecutor, ReadExecutor, WriteExecutor
from .images.view_image import ViewImageExecutor
from .skill_use import SkillUseExecutor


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
