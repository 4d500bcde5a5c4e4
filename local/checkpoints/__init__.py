"""Checkpoints of a workspace, on which `diff`, `undo` and `redo` work.

A *snapshot* is the workspace's files at one moment. A *checkpoint* is what a user can go back to: the snapshot from
just before one input, stored with the snapshots that were taken during that input's work. A *task* is a prompt and all
the work up to its answer, including any inputs that steered it. An undo takes back whole tasks.

**When snapshots are taken.** The process that sends an input takes one just before sending, which opens a checkpoint.
The local worker takes one before and one after each call that may write. For an `Edit` or `Write`, these hold only the
one file. The checkpoint is closed when the work is done, or when the next input comes. If a snapshot fails, the input
is still sent and the call still runs.

**How changes are attributed.** A person or another session may change the workspace while the agent works, so an undo
cannot simply restore the first snapshot. It compares each snapshot with the next, and judges each path that differs. A
file tool's result says exactly what it changed, so those changes are certain. A command says nothing, so whatever
changed while one ran is probably the task's, and the user is asked about it. All other changes are someone else's, and
stay.

**Undo** interrupts the session, saves the files that it is about to replace, reverses the task's changes, and forks the
conversation at the item before the task. Unless it is forced, it refuses if someone has changed one of those files
again, or if git has moved to another branch or commit. **Redo** writes the saved files back. It also returns to the
abandoned branch of the conversation, unless an input has come since.

**Storage.** A snapshot lists each file, link and folder with its mode and the id of its content. A bare git repository
in `DAWAM_HOME` keeps the content. Git is never asked to add or check out a file, because it would convert line ends,
lose modes and empty folders, and stop at nested repositories. This package reads and writes the files itself, and never
follows a link.

Start with `checkpointer.py` or `undo.py`:

- `checkpointer.py` takes each snapshot at the right moment, and `interceptor.py` calls it from the worker.
- `undo.py` has `diff`, `undo` and `redo`.
- `task_changes.py` gathers what a task changed. It uses `fork_points.py` for where the task begins, `call_history.py`
  for the calls that ran, and `attribution.py` for who made each change.
- `scan.py` reads a workspace into a `Snapshot` (`snapshot.py`), and `restore.py` writes files back.
- `gitignore.py` and `git_state.py` read the user's own repositories: what they ignore, and where HEAD is.
- `store.py` keeps a session's snapshots. `timeline.py` is the stored list of its checkpoints, and `git.py` is the bare
  repository.
"""
