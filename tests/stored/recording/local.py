"""The scene of sessions that `dawam run` served, with what it keeps in DAWAM_HOME."""

import shutil


async def served_locally(stage):
    """`hosted` has chosen its tools, a rule and the sandbox. `checkpoints` had three inputs, the last undone."""
    stage.use_fixed_workspace()
    (stage.workspace / "notes").write_text("one\n")

    async def dawam(*arguments):
        process = await stage.dawam(*arguments)
        assert process.code == 0, process.err

    await dawam("run", "--session", "hosted", "--sandbox", "--expose", "Bash*,Sleep", "--deny", "Bash(rm *)", "First")
    for command in ("echo two > notes", "echo three > notes; echo new > made", "echo four > notes"):
        await dawam("run", "--session", "checkpoints", "--checkpoints", f"$ {command}")
    await dawam("undo", "checkpoints")

    stage.keep_server()
    shutil.copytree(stage.home / "snapshots", stage.kept / "snapshots")
    # A worker's log names the folder in which Dawam is installed.
    shutil.copytree(stage.home / "sessions", stage.kept / "sessions", ignore=shutil.ignore_patterns("*.log"))


SCENES = [served_locally]
