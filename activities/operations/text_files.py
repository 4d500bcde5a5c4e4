"""The executors of Read, Edit and Write."""

import asyncio
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Generic, TypeVar

from ...session.operations import Operation, Outcome
from ...translators.files import EDIT, READ, WRITE, Edit, Read, Write
from ..sandbox.sandboxes import Sandboxes
from .base import ToolContext
from .editing import difference, lines_of, page, refuse_stand_ins, replaced
from .files import Bounds, UnusableFileError, named_path, open_file, whole_text
from .rewriting import rewrite

CallT = TypeVar("CallT", Read, Edit, Write)


class _FileExecutor(ABC, Generic[CallT]):
    versions = (1,)
    arguments: type[CallT]

    def __init__(self, sandboxes: Sandboxes) -> None:
        self._sandboxes = sandboxes

    async def run(self, operation: Operation, context: ToolContext) -> Outcome:
        call, bounds = (
            self.arguments.model_validate(operation.input),
            Bounds(self._sandboxes.of(context), context.confined),
        )
        path = named_path(call.path, context.workspace)
        try:
            return Outcome(output=await asyncio.to_thread(self._do, call, path, context.workspace, bounds))
        except UnusableFileError as error:
            return Outcome(state="failed", error=f"Cannot {self.arguments.__name__.lower()} {call.path}: {error}")

    @abstractmethod
    def _do(self, call: CallT, path: Path, workspace: Path, bounds: Bounds) -> str: ...


class ReadExecutor(_FileExecutor[Read]):
    type = READ
    arguments = Read

    def _do(self, call: Read, path: Path, workspace: Path, bounds: Bounds) -> str:
        with open_file(path, workspace, bounds) as file:
            return page(whole_text(file), call.offset, call.limit)


class EditExecutor(_FileExecutor[Edit]):
    type = EDIT
    arguments = Edit

    def _do(self, call: Edit, path: Path, workspace: Path, bounds: Bounds) -> str:
        places = 0

        def change(data: bytes | None) -> bytes:
            nonlocal places
            data, places = replaced(data or b"", call.old, call.new, every=bool(call.all))
            return data

        before, after = rewrite(path, workspace, bounds, change, create=False)
        done = f"Edited {call.path}" + (f" in {places} places" if places > 1 else "")
        return "\n".join([done, *difference(before or b"", after)])


class WriteExecutor(_FileExecutor[Write]):
    type = WRITE
    arguments = Write

    def _do(self, call: Write, path: Path, workspace: Path, bounds: Bounds) -> str:
        if call.path.endswith("/"):
            raise UnusableFileError("that is a folder's name")

        def change(data: bytes | None) -> bytes:
            if data:
                refuse_stand_ins(call.content, data)
            return call.content.encode()

        before, after = rewrite(path, workspace, bounds, change, create=True)
        if before is None:
            count = len(lines_of(after))
            is_unseen = bounds.sandbox and bounds.sandbox.view.at(bounds.sandbox.view.resolve(path)).is_own
            where = ". It is the sandbox's own, so the user does not see it" if is_unseen else ""
            return f"Created {call.path} with {count} line{'s' * (count != 1)}{where}"
        lost_crlf = ". Its line ends were CRLF, and are now LF" if b"\r\n" in before and b"\r\n" not in after else ""
        return "\n".join([f"Replaced {call.path}{lost_crlf}", *difference(before, after)])
