"""A worker that a test can kill. It awaits one operation. Arguments: FOLDER ASSIGNMENT."""

import asyncio
import sys
from pathlib import Path

from dawam.activities.credentials import Credentials
from dawam.activities.operations.manager import LocalManager
from dawam.activities.sandbox.factory import Sandboxes
from dawam.activities.tools.bash.executors import BashExecutor
from dawam.config import Config
from dawam.session.calls.operations import Assignment


class Endless:
    type = "tool"
    versions = (1,)

    async def run(self, operation, context):
        (context.workspace / "started").write_text("yes\n")
        await asyncio.Event().wait()


if __name__ == "__main__":
    assignment = Assignment.model_validate_json(sys.argv[2])
    sandbox = Sandboxes(Config.load(), Path(assignment.workspace))
    manager = LocalManager(Path(sys.argv[1]), [BashExecutor(Credentials(), sandbox), Endless()], Credentials())
    asyncio.run(manager.watch(assignment))
