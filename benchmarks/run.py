"""Measure Dawam beside the engine's floor and the peers. See docs/performance.md.

Each measure runs in a process and on a server of its own, so one that fails or hangs costs only its own tables. The
report is saved after each measure. The exit code is 1 if a measure failed, but not if it only missed a target.
"""

import argparse
import asyncio
import compileall
import inspect
import math
import os
import platform
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import checkpoints
import fairness
import feel
import fleet
import hooks
import load
import overlap
import page
import peers
import scale
import streams
import trees
from lab import Lab

import backtests


@dataclass
class Measure:
    function: Callable
    title: str
    minutes: float
    """About how long it takes on two cores. It is stopped after three times that, and a minute."""
    mostly_sleeps: bool = False
    """Such measures run side by side."""
    default_server: bool = False


MEASURES = {
    one.function.__name__: one
    for one in (
        Measure(load.load, "A watched turn", 4.7),
        Measure(fleet.fleet, "Replacing the workers", 2.4, default_server=True),
        Measure(streams.streams, "200 readers over HTTP", 2.2),
        Measure(peers.crowd, "Many instant sessions", 3.9),
        Measure(peers.turn, "An instant turn", 2.7),
        Measure(fleet.pods, "A session whose pod is replaced", 1, mostly_sleeps=True, default_server=True),
        Measure(load.waiting, "Waiting", 2.3, mostly_sleeps=True),
        Measure(overlap.overlap, "Overlap", 2.1, mostly_sleeps=True),
        Measure(feel.feel, "What a user waits for", 1, mostly_sleeps=True),
        Measure(load.surge, "Many streams", 1.6),
        Measure(trees.idle, "Idle and waiting sessions", 1.9),
        Measure(scale.long, "A long session", 2.6),
        Measure(trees.children, "Subagents", 1.4),
        Measure(fairness.fairness, "Sharing the provider", 3),
        Measure(hooks.hooks, "Hooks", 3),
        Measure(backtests.backtests, "Backtests", 12),
        Measure(peers.storage, "Storage", 0.4),
        Measure(scale.start, "Start", 0.3),
        Measure(checkpoints.checkpoints, "Checkpoints", 0.5),
        Measure(page.page, "The page", 1.5),
    )
}
VERDICT = re.compile(r"^(met|MISSED) +(.*): (\S+) \(target: (.*)\)\n", re.MULTILINE)


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="*", metavar="MEASURE", help=f"any of {', '.join(MEASURES)} (default: all)")
    parser.add_argument("--rounds", type=int, default=3, help="where a measure has rounds, their median counts")
    parser.add_argument("--no-peers", action="store_true", help="only Dawam and the floor")
    parser.add_argument("--scale", type=float, default=1, help="a factor for the sizes, such as 0.1 to try a measure")
    parser.add_argument("--fleet-pause", type=float, default=25, help="mean seconds from an answer to the next input")
    parser.add_argument("--report", type=Path, default="benchmark.md")
    parser.add_argument("--plot", default="benchmark.png")
    parser.add_argument("--only", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.measures) - set(MEASURES):
        parser.error(f"no measure {', '.join(unknown)}")
    options.size = lambda full: math.ceil(full * options.scale)
    return options


def measure_here(measure, options):
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # The lab then ends what it has started.
    with Lab(default_server=measure.default_server) as lab:
        if inspect.iscoroutine(work := measure.function(lab, options)):
            asyncio.run(work)


def measure_in_process(name):
    """Returns the measure's section of the report, and whether it failed."""
    measure, start = MEASURES[name], time.monotonic()
    command = [sys.executable, "-u", __file__, "--only", name, *sys.argv[1:]]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            text = process.communicate(timeout=(3 * measure.minutes + 1) * 60)[0]
        except subprocess.TimeoutExpired:
            process.terminate()
            text = process.communicate()[0] + "It took too long, and was stopped.\n"
    ending = f"{'**FAILED** after' if process.returncode else 'It took'} {time.monotonic() - start:.0f} s."
    return f"## {measure.title} (`{name}`)\n\n{text.strip()}\n\n{ending}\n", bool(process.returncode)


def measure_all(names):
    """Yields each measure's name, section and failure as it ends."""
    sleepers = [name for name in names if MEASURES[name].mostly_sleeps]
    for name in names:
        if name not in sleepers:
            yield name, *measure_in_process(name)
        elif name == sleepers[0]:
            with ThreadPoolExecutor(len(sleepers)) as pool:
                running = {}
                for sleeper in sleepers:
                    if running:
                        time.sleep(5)  # Starting is what takes CPU, so each starts alone.
                    running[pool.submit(measure_in_process, sleeper)] = sleeper
                yield from ((running[one], *one.result()) for one in as_completed(running))


def targets(sections):
    rows = [
        f"| {measure} | {target} | {value} | {'met' if word == 'met' else '**missed**'} |\n"
        for word, measure, value, target in VERDICT.findall("".join(sections))
    ]
    return "## Targets\n\n| Measure | Target | Measured | |\n| --- | --- | --- | --- |\n" + "".join(rows)


def main(options):
    # pip compiles what it installs, but not a checkout, which under PYTHONDONTWRITEBYTECODE is compiled at every start.
    root = Path(__file__).resolve().parents[1]
    for package in root.glob("*/__init__.py"):
        compileall.compile_dir(package.parent, quiet=1)
    compileall.compile_dir(root, maxlevels=0, quiet=1)
    names = options.measures or list(MEASURES)
    if not options.no_peers and {"load", "turn", "crowd"} & set(names):
        for requirements, *_ in peers.TEMPORAL_PEERS.values():  # Installing must not use up a measure's time.
            peers.python_of(requirements)

    machine = f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}"
    print(head := f"{machine}, Temporal SDK {version('temporalio')}\n", flush=True)
    sections, failures = [], []
    for name, section, has_failed in measure_all(names):
        print(section, flush=True)
        sections.append(section)
        failures += [name] if has_failed else []
        options.report.write_text("\n".join([head, targets(sections), *(VERDICT.sub("", one) for one in sections)]))
    print(f"{targets(sections)}\nThe report is in {options.report}.")
    if failures:
        sys.exit(f"These measures failed: {', '.join(failures)}")


options = parse()
if options.only:
    measure_here(MEASURES[options.only], options)
else:
    main(options)
