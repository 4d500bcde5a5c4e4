"""The list of the built-in tools' executors.

To add a built-in tool, start with the steps in `translators/tools/builtin.py`. Its executor goes in this folder, and in
the list below:

    class CountLinesExecutor:
        type = COUNT_LINES  # The type and the versions of the `Work` that its translator plans.
        versions = (1,)

        def __init__(self, sandboxes: Sandboxes) -> None:
            self._sandboxes = sandboxes

        async def run(self, operation: Operation, context: ToolContext) -> Outcome:
            call = CountLines.model_validate(operation.input)
            return Outcome(output=await asyncio.to_thread(self._count, call.path, context))

        def _count(self, name: str, context: ToolContext) -> int:
            scope = FileScope(self._sandboxes.of(context), context.confined)
            with open_file(named_path(name, context.workspace), context.workspace, scope) as file:
                return len(whole_text(file).splitlines())

An executor runs in the worker's process, outside the sandbox and on the event loop. So it must open files through
`files/access.py`, which applies the sandbox's limits, and do anything slow in a thread. To open a folder, call
`locate`, and then check what was opened as `open_file` does, since a command may swap the path for a link.

To fail, return `Outcome(state="failed", error=...)` or raise ToolError. Any other exception fails the call too, but is
logged as a bug. The operation manager takes care of running at most once, of cancelling, and of redacting and limiting
the output.
"""

from dawam.activities.credentials import Credentials
from dawam.activities.operations.base import Executor
from dawam.activities.sandbox.factory import Sandboxes
from dawam.store.blobs.base import BlobStore

from .bash.executors import BashExecutor, BashInputExecutor, BashOutputExecutor
from .files.attach import AttachExecutor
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
        AttachExecutor(store, credentials, sandboxes),
        ViewImageExecutor(store, sandboxes),
        SkillUseExecutor(sandboxes),
    ]
