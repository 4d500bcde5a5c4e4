"""What a held Edit or Write would do to its file, for the person who is to approve it. Nothing is changed."""

import os
from pathlib import Path

from ...session.operations import Operation
from ...session.text import clean
from ...session.tree import Diff
from ...translators.files import EDIT, WRITE, Edit, Write
from .editing import replaced, whole_difference
from .files import Bounds, UnusableFileError, locate, named_path, open_file, whole_text

MAX_CHARACTERS = 50_000


def preview(operation: Operation, workspace: Path, bounds: Bounds) -> Diff:
    if operation.type not in (EDIT, WRITE):
        return _partial("this tool does not say what it would write")
    call = Edit.model_validate(operation.input) if operation.type == EDIT else Write.model_validate(operation.input)
    path = named_path(call.path, workspace)
    try:
        before = None
        if isinstance(call, Edit) or os.path.lexists(locate(path, workspace, bounds, to_write=True)):
            with open_file(path, workspace, bounds) as file:
                before = whole_text(file)
        if isinstance(call, Edit):
            after = replaced(before or b"", call.old, call.new, every=bool(call.all))[0]
        else:
            after = call.content.encode()
    except UnusableFileError as error:
        return _partial(str(error).partition(". ")[0])
    if (hunks := whole_difference(before or b"", after)) is None:
        return _partial("the changes span too many lines")
    name = call.path.replace("\n", "\\n")
    rows = [f"--- {'/dev/null' if before is None else name}", f"+++ {name}", *hunks]
    if before and b"\r\n" in before and b"\r\n" not in after:
        rows.append("\\ The line ends change from CRLF to LF")
    if len(text := clean("\n".join(rows))) > MAX_CHARACTERS:
        shown = text[:MAX_CHARACTERS].rpartition("\n")[0]
        return Diff(state="partial", text=f"{shown}\n[The rest of the diff is too long to show]", truncated=True)
    return Diff(state="whole", text=text)


def _partial(cause: str) -> Diff:
    return Diff(state="partial", text=clean(f"[No diff: {cause}]"))
