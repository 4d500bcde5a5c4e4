"""What checkpoints add to an input, in a repository of 10,000 files."""

import os
import random
import subprocess
import time
from statistics import median

from lab import table, verdict
from scale import start_worker

import dawam
from dawam.client import building
from dawam.client.connection import connect
from dawam.config import Config
from dawam.local.checkpoints import undo
from dawam.local.checkpoints.checkpointer import Checkpointer
from dawam.local.checkpoints.timeline import Event
from dawam.local.hosting import Hosting

FILES, EDITED, INPUTS = 10_000, 10, 20
SESSION = "checkpoints"


async def checkpoints(lab, options):
    paths = make_repository(lab.workspace)
    start_worker(lab)
    client, connection = await dawam.Client.connect(), await connect(Config.load())
    hosting = Hosting(session=SESSION, workspace=str(lab.workspace), folder=str(lab.workspace), settings={})
    times = []
    for number in range(INPUTS + 1):
        # Nothing is kept in memory between inputs, as if each were a `dawam run` of its own.
        checkpointer = Checkpointer(connection, SESSION, hosting)
        message = building.external(f"bench:{SESSION}-{number}:1:lookup")
        before = await timed(checkpointer.before_input(message))
        edit(paths, number)
        await client.ask(SESSION, message.payload, input_id=message.id)
        times.append((before, await timed(checkpointer.after_answer())))
    undoing = await timed(undo.undo(connection, SESSION))
    assert not any(f"edit {INPUTS}\n" in path.read_text() for path in paths)
    await checkpointer.before_input(building.external("An input that is never sent"))
    commands = [await timed(call(checkpointer, f"bash-{number}", paths, None)) for number in range(INPUTS)]
    edits = [await timed(call(checkpointer, f"edit-{number}", paths, paths[0].resolve())) for number in range(INPUTS)]

    first, *later = (tuple(map(sum, zip(*pair, strict=True))) for pair in times)
    rows = {
        "The first input": [first],
        "Each later input": later,
        "Of that, before it is sent": [before for before, _ in times[1:]],
        "Each command": commands,
        "Each Edit or Write": edits,
        "An undo, with its fork": [undoing],
    }
    table(("Seconds", "median", "worst", "CPU, median"), *((name, *figures(tries)) for name, tries in rows.items()))
    verdict("Checkpoints of an input after the first, seconds", median(wall for wall, _ in later), 0.3)


async def call(checkpointer, operation, paths, file):
    await checkpointer.record(Event(snapshot="", started=operation), None, file)
    edit(paths, operation)
    await checkpointer.record(Event(snapshot="", ended=operation), None, file)


def edit(paths, number):
    for path in random.sample(paths, EDITED):
        path.write_text(f"{path.read_text()}edit {number}\n")


async def timed(work):
    """The seconds of wall time, and of CPU time in this process and in git."""
    start, cpu = time.monotonic(), sum(os.times()[:4])
    await work
    return time.monotonic() - start, sum(os.times()[:4]) - cpu


def figures(tries):
    walls, cpus = zip(*tries, strict=True)
    return [f"{seconds:.2f}" for seconds in (median(walls), max(walls), median(cpus))]


def make_repository(workspace):
    """Files of 4 KB, twenty to a folder and three folders deep."""
    paths = [workspace / f"p{n // 2000}" / f"m{n // 200}" / f"d{n // 20}" / f"f{n}.py" for n in range(FILES)]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(random.randbytes(2000).hex("\n", 40))
    (workspace / ".gitignore").write_text("__pycache__/\n*.log\n.venv/\nbuild/\n.env\n")
    for arguments in (["init", "-q"], ["add", "."]):
        subprocess.run(["git", *arguments], cwd=workspace, check=True)
    return paths
