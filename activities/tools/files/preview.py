"""The diff that a held Edit or Write would make, for the person who is asked to approve it. Nothing is written."""

from pathlib import Path

from dawam.activities.credentials import Credentials
from dawam.session.calls.operations import EDIT, WRITE, Assignment
from dawam.session.subagents.protocol import Diff
from dawam.session.text import clean
from dawam.translators.tools.files import Edit, Write

from .access import FileScope, OutsideWorkspaceError, UnusableFileError, locate, named_path
from .display import shown_lines, whole_diff
from .executors import apply_change
from .line_ends import line_end_changes
from .saving import find_file

MAX_CHARACTERS = 50_000


def preview(assignment: Assignment, scope: FileScope, credentials: Credentials) -> Diff:
    operation, workspace = assignment.operation, Path(assignment.workspace)
    if operation.type not in (EDIT, WRITE):
        return _partial("this tool does not say what it would write")
    call = Edit.model_validate(operation.input) if operation.type == EDIT else Write.model_validate(operation.input)
    try:
        file = find_file(locate(named_path(call.path, workspace), workspace, scope, to_write=True))
        after, _ = apply_change(file, call, workspace, scope, assignment.files, credentials)
    except UnusableFileError as error:
        # A shared worker limits a preview to the workspace, though the call itself may reach further.
        if isinstance(error, OutsideWorkspaceError) and not assignment.confined:
            return _partial(error.cause)
        refusal = _partial(f"{error.cause}. As the file is now, the call would be refused")
        return refusal.model_copy(update={"refused": True})
    before = file.data or b""
    if (hunks := whole_diff(shown_lines(before, credentials), shown_lines(after, credentials))) is None:
        return _partial("the changes span too many lines")
    name = call.path.replace("\n", "\\n")
    rows = [f"--- {'/dev/null' if file.data is None else name}", f"+++ {name}", *hunks]
    if file.status and file.status.st_nlink > 1:
        rows.append(f"\\ The file has {file.status.st_nlink} hard links, and all of them change")
    if len(text := clean("\n".join(rows + line_end_changes(before, after)))) > MAX_CHARACTERS:
        shown = text[:MAX_CHARACTERS].rpartition("\n")[0]
        return Diff(state="partial", text=f"{shown}\n[The rest of the diff is too long to show]", truncated=True)
    return Diff(state="whole", text=text)


def _partial(cause: str) -> Diff:
    return Diff(state="partial", text=clean(f"[No diff: {cause}]"))
