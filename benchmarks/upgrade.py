"""A rolling upgrade: the last release and this one serve one queue side by side, under load. See docs/upgrading.md."""

import argparse
import asyncio
import os
import sys
import time
from collections import Counter

import pytest
from lab import Lab, table
from temporalio.api.enums.v1 import EventType

from support.provider import Provider
from support.rig import Rig
from support.upgrade import KINDS, RELEASE, Fleet, tasks_taken, unpack_release

SCENES = {
    "old-first": (True, "another"),
    "old-first-same-home": (True, "home"),
    "new-first": (False, "another"),
    "new-first-same-home": (False, "home"),
}
_TROUBLE = ("WORKFLOW_TASK_FAILED", "WORKFLOW_TASK_TIMED_OUT", "ACTIVITY_TASK_FAILED", "ACTIVITY_TASK_TIMED_OUT")


async def scene(fleet, old_first, second_home, seconds):
    ending = asyncio.Event()

    async def keep_busy(kind, name):
        while not (ending.is_set() or fleet.faults):
            await fleet.ask(kind, name, patience=seconds + 45)
            await asyncio.sleep(1)

    first = await fleet.start("home", old=old_first)
    async with asyncio.TaskGroup() as group:
        for kind in KINDS:
            group.create_task(keep_busy(kind, "-early"))
        await asyncio.sleep(5)
        second = await fleet.start(second_home, old=not old_first)
        both = time.time()
        for kind in KINDS:
            group.create_task(keep_busy(kind, "-late"))
        await asyncio.sleep(seconds)
        old = first if old_first else second
        await fleet.stop(old)
        await asyncio.sleep(3)
        ending.set()

    histories = await fleet.histories()
    events = Counter(EventType.Name(one.event_type)[11:] for history in histories for one in history.events)
    print(", ".join(f"{name}: {events[name]}" for name in _TROUBLE), *fleet.faults, sep="\n", flush=True)
    return (
        len(fleet.asked),
        events["WORKFLOW_EXECUTION_CONTINUED_AS_NEW"],
        len(fleet.wrong_effects()),
        len(fleet.faults),
        tasks_taken(histories, old, both),
        *(f"{max(fleet.seconds[kind], default=0):.1f} s" for kind in KINDS),
    )


async def main(lab, names, seconds):
    release = unpack_release(lab.folder / "release") or sys.exit(f"This checkout lacks the commit {RELEASE}")
    address, rows = os.environ["TEMPORAL_ADDRESS"], []
    for name in names:
        (folder := lab.folder / name).mkdir()
        with Provider() as provider, pytest.MonkeyPatch.context() as patch:
            async with Rig(address, provider, folder, patch) as rig:
                rows.append((name, *await scene(Fleet(rig, release), *SCENES[name], seconds)))
    counts = ("Inputs", "Rollovers", "Lost or doubled", "Wrong or stuck", "Tasks of the old worker")
    table(("Scene", *counts, *(f"Slowest {kind}" for kind in KINDS)), *rows)
    return any(row[3] or row[4] for row in rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scene", action="append", choices=SCENES, help="all of them by default")
    parser.add_argument("--seconds", type=float, default=60, help="how long both releases serve")
    options = parser.parse_args()
    with Lab() as lab:
        sys.exit(asyncio.run(main(lab, options.scene or SCENES, options.seconds)))
