"""The executors of Read, Edit and Write."""

import asyncio
import hashlib
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Generic, TypeVar

from ...session.files_read import ALL_LINES, FileUse
from ...session.operations import Operation, Outcome
from ...translators.files import EDIT, READ, WRITE, Edit, Read, Write
from ..credentials import Credentials
from ..sandbox.sandboxes import Sandboxes
from .base import ToolContext
from .editing import difference, lines_of, page, refuse_stand_ins, replaced
from .files import Bounds, UnusableFileError, locate, named_path, open_file, whole_text
from .rewriting import rewrite

CallT = TypeVar("CallT", Read, Edit, Write)


class _FileExecutor(ABC, Generic[CallT]):
    versions = (1,)
    arguments: type[CallT]

    def __init__(self, credentials: Credentials, sandboxes: Sandboxes) -> None:
        self._credentials = credentials
        self._sandboxes = sandboxes

    async def run(self, operation: Operation, context: ToolContext) -> Outcome:
        call, bounds = (
            self.arguments.model_validate(operation.input),
            Bounds(self._sandboxes.of(context), context.confined),
        )
        path = named_path(call.path, context.workspace)
        try:
            return await asyncio.to_thread(self._do, call, path, context.workspace, bounds)
        except UnusableFileError as error:
            return Outcome(state="failed", error=f"Cannot {self.arguments.__name__.lower()} {call.path}: {error}")

    @abstractmethod
    def _do(self, call: CallT, path: Path, workspace: Path, bounds: Bounds) -> Outcome: ...


class ReadExecutor(_FileExecutor[Read]):
    type = READ
    arguments = Read

    def _do(self, call: Read, path: Path, workspace: Path, bounds: Bounds) -> Outcome:
        with open_file(path, workspace, bounds) as file:
            data = whole_text(file)
        use = FileUse(path=str(locate(path, workspace, bounds)), digest=digest_of(data))
        return Outcome(output=page(data, call.offset, call.limit), file=use)


class EditExecutor(_FileExecutor[Edit]):
    type = EDIT
    arguments = Edit

    def _do(self, call: Edit, path: Path, workspace: Path, bounds: Bounds) -> Outcome:
        places = 0

        def change(data: bytes | None) -> bytes:
            nonlocal places
            data, places = replaced(data or b"", call.old, call.new, every=bool(call.all))
            return data

        before, after = rewrite(path, workspace, bounds, change, create=False)
        done = f"Edited {call.path}" + (f" in {places} places" if places > 1 else "")
        use = _change(locate(path, workspace, bounds), before, after).model_copy(update={"unseen": ALL_LINES})
        return Outcome(output="\n".join([done, *difference(before or b"", after)]), file=use)


class WriteExecutor(_FileExecutor[Write]):
    type = WRITE
    arguments = Write

    def _do(self, call: Write, path: Path, workspace: Path, bounds: Bounds) -> Outcome:
        if call.path.endswith("/"):
            raise UnusableFileError("that is a folder's name")

        def change(data: bytes | None) -> bytes:
            if data:
                refuse_stand_ins(call.content, data)
            return call.content.encode()

        before, after = rewrite(path, workspace, bounds, change, create=True)
        use = _change(locate(path, workspace, bounds), before, after)
        if before is None:
            count = len(lines_of(after))
            is_unseen = bounds.sandbox and bounds.sandbox.view.at(bounds.sandbox.view.resolve(path)).is_own
            where = ". It is the sandbox's own, so the user does not see it" if is_unseen else ""
            return Outcome(output=f"Created {call.path} with {count} line{'s' * (count != 1)}{where}", file=use)
        lost_crlf = ". Its line ends were CRLF, and are now LF" if b"\r\n" in before and b"\r\n" not in after else ""
        if len(text := before.decode(errors="replace")) <= 50_000:
            use = use.model_copy(update={"replaced": self._credentials.redact(text)})
        return Outcome(output="\n".join([f"Replaced {call.path}{lost_crlf}", *difference(before, after)]), file=use)


def digest_of(data: bytes) -> str:
    return hashlib.sha1(b"blob %d\0%b" % (len(data), data), usedforsecurity=False).hexdigest()


def _change(path: Path, before: bytes | None, after: bytes) -> FileUse:
    old = None if before is None else digest_of(before)
    return FileUse(path=str(path), digest=digest_of(after), changed=True, before=old)
