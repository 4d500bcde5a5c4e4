"""Record what the installed Dawam stores, for later releases to open, replay and go on with.

Install the release in a virtual environment, and run this with its Python. RELEASE is a checkout of it, whose
test support is needed:

    export PYTHONPATH=RELEASE/tests
    python tests/stored/generate.py basics tests/stored/NAME
    python tests/stored/generate.py paths tests/stored/NAME-paths [SCENE...]

`basics` keeps a few plain sessions and an export. `paths` plays the scenes in `recording/`, which take the workflow
down each of its paths, and keeps one archive for each. That takes up to half an hour, ten minutes of it in the scene
`heartbeat`. Each scene has a server of its own, so several commands can run at once. Two scenes need bubblewrap.

What is committed is never made again: it stands for what users have on their disks. So a scene whose archive exists
is skipped. For a new path, add a scene, and a line to `test_paths.py`.
"""

import asyncio
import sys
import tarfile
from pathlib import Path

from recording import (
    background,
    basics,
    controls,
    hosts,
    inputs,
    left_open,
    left_waiting,
    local,
    overrides,
    remedies,
    runs,
    schedules,
    subagents,
    timers,
    updates,
    waits,
)
from recording.stage import new_stage

MODULES = (
    *(controls, inputs, runs, hosts, left_open, timers),
    *(background, left_waiting, local, overrides, remedies, schedules, subagents, updates, waits),
)
SCENES = {scene.__name__.replace("_", "-"): scene for module in MODULES for scene in module.SCENES}


async def record_basics(target):
    target.mkdir()
    async with new_stage() as stage:
        await basics.record(stage, target)


async def record_paths(target, *names):
    for name in names or SCENES:
        if any(target.glob(f"{name}.*")):
            continue
        async with new_stage() as stage:
            stage.session = name
            await SCENES[name](stage)
            await stage.keep_histories()
            write_archive(stage.kept, target / f"{name}.tar.xz")
            print(name)


def write_archive(folder, path):
    """Histories repeat each other, so this takes under half the room of the first release's zip files."""

    def without_owner(member):
        member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
        return member

    path.parent.mkdir(exist_ok=True)
    with tarfile.open(path, "w:xz") as archive:
        for entry in sorted(folder.iterdir()):
            archive.add(entry, entry.name, filter=without_owner)


if __name__ == "__main__":
    kind, folder, *scenes = sys.argv[1:]
    asyncio.run({"basics": record_basics, "paths": record_paths}[kind](Path(folder).absolute(), *scenes))
