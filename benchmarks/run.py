"""Measure Dawam beside the engine's floor and the peers. See docs/performance.md."""

import argparse
import asyncio
import compileall
import inspect
import os
import platform
import time
from importlib.metadata import version
from pathlib import Path

import checkpoints
import feel
import load
import overlap
import page
import peers
import sandbox
import scale
import streams
import trees
from lab import Lab

MEASURES = {
    one.__name__: one
    for one in (
        *(load.load, load.waiting, load.surge, feel.feel),
        *(peers.turn, peers.crowd, peers.storage, overlap.overlap, scale.start, scale.idle, scale.long),
        *(trees.children, trees.asleep, checkpoints.checkpoints, streams.streams, page.page, sandbox.sandbox),
    )
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("measures", nargs="*", metavar="MEASURE", help=f"any of {', '.join(MEASURES)} (default: all)")
parser.add_argument("--rounds", type=int, default=3, help="of `turn`, `crowd` and `children`; the median counts")
parser.add_argument("--no-peers", action="store_true", help="only Dawam and the floor")
parser.add_argument("--temporal-only", action="store_true", help="skip the peers that do not run on Temporal")
parser.add_argument("--load-calls", type=int, default=3, help="in each session of `load`")
parser.add_argument("--waiting-seconds", type=int, default=120, help="whole minutes give the truest rate")
parser.add_argument("--surge-sessions", type=int, default=500)
parser.add_argument("--long-turns", type=int, default=2000)
parser.add_argument("--plot", default="benchmark.png")
options = parser.parse_args()
if unknown := set(options.measures) - set(MEASURES):
    parser.error(f"no measure {', '.join(unknown)}")

# pip compiles what it installs, but not a checkout, which under PYTHONDONTWRITEBYTECODE is compiled at every start.
root = Path(__file__).resolve().parents[1]
for package in root.glob("*/__init__.py"):
    compileall.compile_dir(package.parent, quiet=1)
compileall.compile_dir(root, maxlevels=0, quiet=1)

print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}, SDK {version('temporalio')}")
for name in options.measures or MEASURES:
    print(f"\n## {name}", flush=True)
    start = time.monotonic()
    with Lab() as lab:
        if inspect.iscoroutine(work := MEASURES[name](lab, options)):
            asyncio.run(work)
    print(f"`{name}` took {time.monotonic() - start:.0f} s.", flush=True)
