"""What a task changed in a workspace, and what an undo put back."""

from collections.abc import Sequence

from dawam.frontends.cli.text import Line, safe
from dawam.local.checkpoints.undo import Diff, Question, Restored
from dawam.session.text import one_line

ANSWERS = "Type y for all, n for none, the numbers of those to keep, or c to cancel."
_NAMED = 20
_STYLES = {"+": "green", "-": "red", "@": "cyan"}


def diff_lines(patch: bytes) -> list[Line]:
    lines, is_heading = [], False
    for text in patch.decode(errors="backslashreplace").replace("\r\n", "\n").split("\n")[:-1]:
        is_heading = text.startswith("diff --git ") or (is_heading and not text.startswith("@@"))
        lines.append(Line(text, "bold" if is_heading else _STYLES.get(text[:1], "")))
    return lines


def diff_remarks(diff: Diff, *, everything: bool) -> list[Line]:
    lines = []
    if diff.is_partial:
        lines.append(
            Line("The earliest tasks are left out, since they have no checkpoint in this workspace.", "yellow")
        )
    if not diff.patch:
        lines.append(Line(f"{'The session' if everything else 'The last task'} changed no file's content.", "dim"))
    return lines


def question_lines(question: Question) -> list[Line]:
    remarks = {
        " (changed after the answer)": question.late,
        " (also holds an edit of the agent's, which goes or stays with the rest)": question.edited,
    }
    rows = [
        Line(f"{number:>4}  {_name(path)}" + "".join(remark for remark, paths in remarks.items() if path in paths))
        for number, path in enumerate(question.paths, 1)
    ]
    heading = Line("These changed while a command ran, so some may be your own work:", "yellow")
    return [heading, *rows, Line(f"Take them back too? {ANSWERS}", "bold yellow")]


def restored_lines(restored: Restored, verb: str) -> list[Line]:
    """The report of an undo or redo. It opens with `verb`, such as "Took back"."""
    if restored.files_only:
        heading = f"{verb} only the files of the last undo, since the conversation has gone on."
    elif restored.prompt:
        heading = f"{verb}: {one_line(restored.prompt, 60)}"
    else:
        heading = f"{verb}."
    lines = [Line(heading)]
    copies = [f"{path} (as {copy.rpartition('/')[2]})" for path, copy in restored.copies.items()]
    for label, paths, style in (
        ("Restored", restored.written, "dim"),
        ("Deleted", restored.deleted, "dim"),
        ("Changed while a command ran, and so taken for the agent's work", restored.uncertain, "yellow"),
        ("Both the agent's edit and what changed while a command ran were taken back in", restored.mixed, "yellow"),
        ("Kept, with both the agent's edit and what changed while a command ran", restored.kept_mixed, "yellow"),
        ("Left as they are, since they changed after the answer", restored.kept_late, "yellow"),
        ("Later changes were overwritten in", restored.overwritten, "yellow"),
        ("Changed since the undo, so the other version lies beside", copies, "yellow"),
        ("Left as they are, since they are not the agent's work or are ignored", restored.kept, "yellow"),
        ("This stays as it is in git", restored.moves, "yellow"),
        ("Could not put back", [f"{path} ({why})" for path, why in restored.failures.items()], "red"),
    ):
        if paths:
            lines.append(Line(f"{label}: {names(paths)}", style))
    if restored.left_sandbox:
        lines.append(Line("Commands or tools ran outside the sandbox. What they did elsewhere may stay.", "yellow"))
    return lines


def names(paths: Sequence[str]) -> str:
    more = f" and {len(paths) - _NAMED} more" if len(paths) > _NAMED else ""
    return ", ".join(map(_name, paths[:_NAMED])) + more


def _name(path: str) -> str:
    return safe(path.replace("\n", "\\n"))
