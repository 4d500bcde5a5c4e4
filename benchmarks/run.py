"""Measure Dawam beside the engine's floor and the peers. See docs/performance.md."""

import argparse
import asyncio
import inspect
import os
import platform
from importlib.metadata import version

import overlap
import peers
import scale
from lab import Lab

MEASURES = {
    one.__name__: one
    for one in (peers.turn, peers.crowd, peers.storage, overlap.overlap, scale.start, scale.idle, scale.long)
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("measures", nargs="*", metavar="MEASURE", help=f"any of {', '.join(MEASURES)} (default: all)")
parser.add_argument("--rounds", type=int, default=3, help="of `turn`; the median counts")
parser.add_argument("--no-peers", action="store_true", help="only Dawam and the floor")
parser.add_argument("--long-turns", type=int, default=10_000)
parser.add_argument("--plot", default="benchmark.png")
options = parser.parse_args()
if unknown := set(options.measures) - set(MEASURES):
    parser.error(f"no measure {', '.join(unknown)}")

print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}, SDK {version('temporalio')}")
for name in options.measures or MEASURES:
    print(f"\n## {name}", flush=True)
    with Lab() as lab:
        if inspect.iscoroutine(work := MEASURES[name](lab, options)):
            asyncio.run(work)
