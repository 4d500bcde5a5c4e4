"""The executors of Read, Edit and Write."""

import asyncio
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Generic, TypeVar

from dawam.activities.credentials import Credentials
from dawam.activities.operations.base import ToolContext
from dawam.activities.sandbox.factory import Sandboxes
from dawam.activities.workspace.instructions import subfolder_instructions
from dawam.session.calls.files_read import ALL_LINES, NO_FILE, FilesRead, FileUse
from dawam.session.calls.operations import EDIT, READ, WRITE, Operation, Outcome
from dawam.session.text import clean
from dawam.translators.tools.files import Edit, Read, Write

from .access import FileScope, MissingFileError, UnusableFileError, as_text, locate, named_path, whole_file
from .display import digest_of, page, short_diff, shown_lines
from .edit import apply_edit
from .line_ends import has_final_line_end, line_end_changes
from .look_alikes import open_named_file, refuse_look_alike
from .saving import FoundFile, rewrite
from .write import UnseenFileError, apply_write, replaced_text

CallT = TypeVar("CallT", Read, Edit, Write)


def apply_change(
    file: FoundFile,
    call: Edit | Write,
    workspace: Path,
    scope: FileScope,
    files: FilesRead | None,
    credentials: Credentials,
) -> tuple[bytes, int]:
    """A file's content after a call, and the number of places that changed. A call and its preview share this."""
    if file.data is None:
        refuse_look_alike(named_path(call.path, workspace), workspace, scope)
    if isinstance(call, Edit):
        if file.data is None:
            raise MissingFileError
        return apply_edit(file.data, call, credentials)
    if call.path.endswith("/"):
        raise UnusableFileError("that is a folder's name")
    return apply_write(file, call.content, files, credentials), 1


class _FileExecutor(ABC, Generic[CallT]):
    versions = (1,)
    arguments: type[CallT]

    def __init__(self, credentials: Credentials, sandboxes: Sandboxes) -> None:
        self._credentials = credentials
        self._sandboxes = sandboxes

    async def run(self, operation: Operation, context: ToolContext) -> Outcome:
        call = self.arguments.model_validate(operation.input)
        scope = FileScope(self._sandboxes.of(context), context.confined)
        try:
            outcome = await asyncio.to_thread(
                self._run_in_thread, call, named_path(call.path, context.workspace), context, scope
            )
        except UnusableFileError as error:
            return self._failure(call, str(error))
        if not (context.instructions and outcome.file and outcome.state == "completed"):
            return outcome
        found = subfolder_instructions(context.instructions, outcome.file, context.workspace, scope)
        files = tuple(
            one.model_copy(update={"text": self._credentials.redact(one.text)})
            for one in await asyncio.to_thread(list, found)
        )
        return outcome.model_copy(update={"file": outcome.file.model_copy(update={"instructions": files or None})})

    @abstractmethod
    def _run_in_thread(self, call: CallT, path: Path, context: ToolContext, scope: FileScope) -> Outcome: ...

    def _failure(self, call: CallT, why: str, use: FileUse | None = None) -> Outcome:
        return Outcome(state="failed", error=f"Cannot {self.arguments.__name__.lower()} {call.path}: {why}", file=use)

    def _change(
        self, call: Edit | Write, path: Path, context: ToolContext, scope: FileScope
    ) -> tuple[FoundFile, bytes, int]:
        def change(file: FoundFile) -> tuple[bytes, int]:
            return apply_change(file, call, context.workspace, scope, context.files, self._credentials)

        return rewrite(path, context.workspace, scope, change)

    def _diff(self, before: bytes, after: bytes) -> list[str]:
        old, new = shown_lines(before, self._credentials), shown_lines(after, self._credentials)
        return short_diff(old, new) + line_end_changes(before, after)


class ReadExecutor(_FileExecutor[Read]):
    type = READ
    arguments = Read

    def _run_in_thread(self, call: Read, path: Path, context: ToolContext, scope: FileScope) -> Outcome:
        real_path = locate(path, context.workspace, scope)
        try:
            with open_named_file(path, context.workspace, scope) as file:
                data = whole_file(file)
        except MissingFileError as error:
            return self._failure(call, str(error), _file_use(path, real_path, None))
        if (content := as_text(data)) is None:
            raise UnusableFileError("it has NUL bytes, so it is binary", "Use Bash, or ViewImage for an image")
        text, unseen = page(shown_lines(content.encode(), self._credentials), call.offset, call.limit)
        return Outcome(output=text, file=_file_use(path, real_path, data).model_copy(update={"unseen": unseen}))


class EditExecutor(_FileExecutor[Edit]):
    type = EDIT
    arguments = Edit

    def _run_in_thread(self, call: Edit, path: Path, context: ToolContext, scope: FileScope) -> Outcome:
        file, after, places = self._change(call, path, context, scope)
        done = f"Edited {call.path}" + (f" in {places} places" if places > 1 else "")
        use = _file_use_of_change(path, file, after).model_copy(update={"unseen": ALL_LINES})
        return Outcome(output="\n".join([done, *self._diff(file.data or b"", after)]), file=use)


class WriteExecutor(_FileExecutor[Write]):
    type = WRITE
    arguments = Write

    def _run_in_thread(self, call: Write, path: Path, context: ToolContext, scope: FileScope) -> Outcome:
        try:
            file, after, _ = self._change(call, path, context, scope)
        except UnseenFileError as error:
            return self._refusal(call, path, error, lacks_read=bool(context.files and context.files.lacks_read))
        given = call.content.encode()
        kept = {"replaced": self._credentials.redact(replaced_text(file.data)), "verbatim": after == given or None}
        use = _file_use_of_change(path, file, after).model_copy(update=kept)
        if file.data is None:
            count = len(shown_lines(after, self._credentials))
            is_private = scope.sandbox and scope.sandbox.view.at(scope.sandbox.view.resolve(path)).is_own
            where = ". It is the sandbox's own, so the user does not see it" if is_private else ""
            return Outcome(output=f"Created {call.path} with {count} line{'s' * (count != 1)}{where}", file=use)
        done = f"Replaced {call.path}"
        if has_final_line_end(given) != has_final_line_end(after):
            done += f". As before, it ends {'with' if has_final_line_end(after) else 'without'} a newline"
        return Outcome(output="\n".join([done, *self._diff(file.data, after)]), file=use)

    def _refusal(self, call: Write, path: Path, error: UnseenFileError, *, lacks_read: bool) -> Outcome:
        """Refuse a Write over a file that the model has not seen.

        The refusal counts as a read if it tells the model everything: that the file is gone or, for a model with no
        Read tool, its whole text.
        """
        use = _file_use(path, error.file.path, error.file.data)
        if error.file.data is None:
            return self._failure(call, str(error), use)
        if not lacks_read:
            return self._failure(call, str(error))
        text, unseen = page(shown_lines(error.file.data, self._credentials))
        if unseen:
            return self._failure(call, f"{error.cause}. Change it with another tool, or write to a new file")
        return self._failure(call, f"{error.cause}. Write it again, with what you need of its text now:\n{text}", use)


def _file_use(path: Path, real_path: Path, data: bytes | None) -> FileUse:
    """The record of this call, from which the session knows what the model has seen. `data` is None for no file."""
    link = None if path.name == real_path.name else path.name
    return FileUse(path=clean(str(real_path)), digest=NO_FILE if data is None else digest_of(data), link=link)


def _file_use_of_change(path: Path, file: FoundFile, after: bytes) -> FileUse:
    before = None if file.data is None else digest_of(file.data)
    return _file_use(path, file.path, after).model_copy(update={"changed": True, "before": before})
